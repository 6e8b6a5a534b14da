//! Erlang and Elixir, on the BEAM's JIT compiler.

use crate::environment::Variable;
use crate::jit::names::ShortName;
use crate::{JitUnwinding, Runtime};

pub struct Erlang;

impl Runtime for Erlang {
    fn name(&self) -> &'static str {
        "Erlang"
    }

    fn owns_file(&self, file_name: &str) -> bool {
        file_name.starts_with("beam.")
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

    fn environment(&self, _can_write: &dyn Fn(&str) -> bool) -> &'static [Variable] {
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
