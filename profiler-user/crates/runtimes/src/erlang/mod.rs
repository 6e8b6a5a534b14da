//! Erlang and Elixir, on the BEAM's JIT compiler. The BPF program walks the stack of the running Erlang process. A BEAM
//! whose layout is not known writes a perf map when it is started with a flag.

mod function;
mod inspect;
mod terms;

use profiler_ebpf::abi::{RuntimeFrame, RuntimeInstance};
use profiler_ebpf::unwind::runtimes::beam::{self, owner};

use crate::environment::Variable;
use crate::inspect::{InspectedProcess, MappedBinary, Recognized};
use crate::jit::names::ShortName;
use crate::{Evaluator, JitUnwinding, Runtime, ScriptFunction, SourceCache};

pub struct Erlang;

impl Runtime for Erlang {
    fn name(&self) -> &'static str {
        "Erlang"
    }

    fn owns_file(&self, file_name: &str) -> bool {
        file_name.starts_with("beam.")
    }

    fn is_launcher(&self, file_name: &str) -> bool {
        ["erl", "escript", "elixir", "iex", "mix"].contains(&file_name)
    }

    fn walker(&self) -> Option<u32> {
        Some(beam::ID)
    }

    fn walks_jit_code(&self) -> bool {
        true
    }

    fn inspect(&self, binary: &mut MappedBinary) -> Option<Recognized> {
        inspect::inspect(binary)
    }

    fn live_function(
        &self,
        instance: &RuntimeInstance,
        frame: &RuntimeFrame,
        process: &mut dyn InspectedProcess,
        _: &mut SourceCache,
    ) -> Option<ScriptFunction> {
        match frame.owner {
            owner::STUB => Some(ScriptFunction::named("[stub]")),
            owner::SKIPPED => Some(ScriptFunction::named("[frames not read]")),
            owner::SCHEDULER => Some(ScriptFunction::named("[scheduler]")),
            _ => function::read(instance.layout(), frame, process),
        }
    }

    fn evaluator(&self) -> Evaluator {
        Evaluator::HasOwnStack
    }

    fn jit_unwinding(&self) -> JitUnwinding {
        JitUnwinding::OwnStack
    }

    fn jit_memory_file(&self) -> Option<&'static str> {
        Some("/memfd:vmem")
    }

    fn start_functions(&self) -> &'static [&'static str] {
        &["erts_beamasm:normal_exit/0"]
    }

    /// A function is `$module:function/2`, and its prologue has a symbol of its own.
    fn short_name<'a>(&self, full_name: &'a str) -> Option<ShortName<'a>> {
        let name = full_name.trim_start_matches('$').trim_end_matches("-CodeInfoPrologue");
        Some(ShortName { name: name.into(), file: "" })
    }

    fn environment(&self) -> &'static [Variable] {
        &[Variable::Options("ERL_FLAGS", "+JPperf true")]
    }

    fn jit_symbols_advice(&self) -> &'static str {
        "start Erlang with +JPperf true, and a /tmp that it can write to"
    }
}

#[test]
fn a_prologue_counts_as_its_function() {
    let short = Erlang.short_name("$'Elixir.Shop':add/2-CodeInfoPrologue").unwrap();
    assert_eq!(short.name, "'Elixir.Shop':add/2");
}
