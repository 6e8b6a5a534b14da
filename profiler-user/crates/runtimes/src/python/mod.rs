//! CPython 3.8 and later. The BPF program walks the interpreter's frames.
//!
//! Under `-X perf`, it also calls each function through a small trampoline of its own, and lists the
//! trampolines in a perf map. Those name the functions where the frames are not walked.

mod classes;
mod function;
mod inspect;
mod lines;
mod trampolines;

use bpfprof_profile::RuntimeHint;
use profiler_ebpf::abi::{RuntimeFrame, RuntimeInstance};
use profiler_ebpf::unwind::runtimes::python;
use profiler_ebpf::unwind::{Memory, RuleRow};

use crate::inspect::{MappedBinary, Recognized};
use crate::jit::names::{ShortName, base_name};
use crate::{Evaluator, JitUnwinding, Runtime, ScriptFunction};

const EVALUATOR: &str = "_PyEval_EvalFrameDefault";

pub struct Python;

impl Runtime for Python {
    fn name(&self) -> &'static str {
        "Python"
    }

    fn own_heap(&self) -> &'static str {
        "keeps objects of up to 512 bytes in pools of its own, unless it is started with PYTHONMALLOC=malloc"
    }

    fn owns_file(&self, file_name: &str) -> bool {
        file_name == "python" || file_name.trim_start_matches("lib").starts_with("python3")
    }

    fn walker(&self) -> Option<u32> {
        Some(python::ID)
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
        Evaluator::AfterTrampoline
    }

    fn jit_unwinding(&self) -> JitUnwinding {
        JitUnwinding::Arenas { bytes: trampolines::ARENA_BYTES }
    }

    fn arena_rules(&self, arena: &[u8]) -> Option<Vec<Vec<RuleRow>>> {
        trampolines::rules(arena)
    }

    /// A function is `py::Class.method:/path/file.py`.
    fn short_name<'a>(&self, full_name: &'a str) -> Option<ShortName<'a>> {
        let (name, file) = full_name.strip_prefix("py::")?.split_once(':')?;
        let name = match name {
            "<module>" => format!("{name} {}", base_name(file)),
            _ => name.into(),
        };
        Some(ShortName { name, file })
    }

    fn tags_names(&self) -> bool {
        true
    }

    fn jit_symbols_advice(&self) -> &'static str {
        "Python names its functions in a /tmp that it can write to, and not those from before a fork"
    }

    fn hints(&self) -> &'static [RuntimeHint] {
        &[
            RuntimeHint::InterpreterLoop {
                function: EVALUATOR,
                advice: "Python's functions are symbolized under --unwind auto, in versions 3.8 to 3.15",
            },
            RuntimeHint::InterpreterTrampolines { prefix: "py::" },
        ]
    }
}

#[test]
fn top_level_code_is_named_after_its_file() {
    let name = |full_name| Python.short_name(full_name).unwrap().name;
    assert_eq!(name("py::Cart.add:/app/cart.py"), "Cart.add");
    assert_eq!(name("py::<module>:/app/cart.py"), "<module> cart.py");
}
