//! Reads the name and the file of one of PHP's functions.

use bpfprof_profile::text::until_nul;
use profiler_ebpf::abi::{RuntimeFrame, RuntimeInstance};
use profiler_ebpf::unwind::Memory;
use profiler_ebpf::unwind::runtimes::php::Php;
use profiler_ebpf::unwind::runtimes::php::function::span;

use crate::script::{self, ScriptFunction};

pub fn read(
    instance: &RuntimeInstance,
    frame: &RuntimeFrame,
    memory: &mut dyn Memory,
) -> Option<ScriptFunction> {
    script::read::<Php>(instance, frame, memory, |_, spans, memory| {
        // The name of an anonymous class goes on after a NUL, with its position.
        let [name, class, file] = [span::NAME, span::CLASS, span::FILE]
            .map(|index| Some(until_nul(&script::text_bytes(spans[index], memory)?)));
        Some(ScriptFunction::by_line(script::qualified(&class?, &name?, file?)))
    })
}
