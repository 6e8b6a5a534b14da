//! CRuby 2.7 and later. The BPF program walks the VM's control frames, which YJIT keeps too.

mod function;
mod inspect;
mod lines;
mod objects;

use bpfprof_profile::RuntimeHint;
use profiler_ebpf::abi::{PAGE_BYTES, RuntimeFrame, RuntimeInstance};
use profiler_ebpf::unwind::runtimes::ruby;
use profiler_ebpf::unwind::{Memory, Rule, RuleRow, base};

use crate::inspect::{MappedBinary, Recognized};
use crate::{Evaluator, JitUnwinding, Runtime, ScriptFunction};

const LAYOUTS: &str = include_str!("layouts.txt");
const EVALUATOR: &str = "rb_vm_exec";
/// On x86-64, YJIT's code is entered by `push %r13; push %r12; push %rbx`, and keeps that frame however
/// many methods it calls.
const YJIT_ENTRY: &[u8] = b"\x41\x55\x41\x54\x53";
const YJIT_FRAME_BYTES: i32 = 32;
/// `push %rbp; mov %rsp, %rbp`, which comes first under `--yjit-perf` and in ZJIT's code.
const FRAME_POINTER_ENTRY: &[u8] = b"\x55\x48\x89\xe5";

pub struct Ruby;

impl Runtime for Ruby {
    fn name(&self) -> &'static str {
        "Ruby"
    }

    fn own_heap(&self) -> &'static str {
        "keeps objects in pages of its own, and only their larger contents come from malloc"
    }

    fn owns_file(&self, file_name: &str) -> bool {
        file_name.trim_start_matches("lib").starts_with("ruby")
    }

    fn walker(&self) -> Option<u32> {
        Some(ruby::ID)
    }

    fn inspect(&self, binary: &mut MappedBinary) -> Option<Recognized> {
        inspect::recognize(binary)
    }

    fn function(
        &self,
        instance: &RuntimeInstance,
        frame: &RuntimeFrame,
        memory: &mut dyn Memory,
    ) -> Option<ScriptFunction> {
        function::read(instance, frame, memory)
    }

    fn evaluator(&self) -> Evaluator {
        Evaluator::CallsLoop
    }

    fn jit_unwinding(&self) -> JitUnwinding {
        JitUnwinding::Arenas { bytes: PAGE_BYTES }
    }

    fn arena_rules(&self, arena: &[u8]) -> Option<Vec<Vec<RuleRow>>> {
        let has = |code| memchr::memmem::find(arena, code).is_some();
        let rule =
            Rule { cfa: YJIT_FRAME_BYTES, extra: -YJIT_FRAME_BYTES, ..Rule::from_base(base::SP) };
        (has(YJIT_ENTRY) && !has(FRAME_POINTER_ENTRY))
            .then(|| vec![vec![RuleRow::whole_page(rule)]])
    }

    fn hints(&self) -> &'static [RuntimeHint] {
        &[RuntimeHint::InterpreterLoop {
            function: EVALUATOR,
            advice: "Ruby's methods are symbolized under --unwind auto, in versions 2.7 to 4.0",
        }]
    }
}
