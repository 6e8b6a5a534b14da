//! CPython 3.12 and later. Under `-X perf` it calls each function through a small trampoline of its
//! own, and lists the trampolines in a perf map.

mod trampolines;

use bpfprof_profile::RuntimeHint;
use profiler_ebpf::unwind::Rule;

use crate::environment::Variable;
use crate::jit::names::{ShortName, base_name};
use crate::{JitUnwinding, Runtime};

pub struct Python;

impl Runtime for Python {
    fn name(&self) -> &'static str {
        "Python"
    }

    fn owns_file(&self, file_name: &str) -> bool {
        file_name.trim_start_matches("lib").starts_with("python3")
    }

    fn jit_unwinding(&self) -> JitUnwinding {
        JitUnwinding::Arenas { bytes: trampolines::ARENA_BYTES }
    }

    fn arena_rules(&self, arena: &[u8]) -> Option<Vec<Vec<Rule>>> {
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

    fn environment(&self, _can_write: &dyn Fn(&str) -> bool) -> &'static [Variable] {
        &[Variable::Setting("PYTHONPERFSUPPORT", "1")]
    }

    fn jit_symbols_advice(&self) -> &'static str {
        "Python names its functions in a /tmp that it can write to, and not those from before a fork"
    }

    fn hints(&self) -> &'static [RuntimeHint] {
        &[
            RuntimeHint::InterpreterLoop {
                function: "_PyEval_EvalFrameDefault",
                advice: "Python 3.12 and later name their functions when started with -X perf or PYTHONPERFSUPPORT=1, and a /tmp that they can write to",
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
