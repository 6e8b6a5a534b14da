//! Reads the name, the file and the lines of one of Ruby's methods or blocks.

use bpfprof_profile::Function;
use profiler_ebpf::abi::{RuntimeFrame, RuntimeInstance};
use profiler_ebpf::unwind::Memory;
use profiler_ebpf::unwind::runtimes::ruby::iseq::span;
use profiler_ebpf::unwind::runtimes::ruby::{C_METHOD, GARBAGE_COLLECTION, Ruby};

use super::lines;
use super::objects::Objects;
use crate::script::{self, ScriptFunction};

pub fn read(
    instance: &RuntimeInstance,
    frame: &RuntimeFrame,
    memory: &mut dyn Memory,
) -> Option<ScriptFunction> {
    if frame.id == GARBAGE_COLLECTION {
        return Some(ScriptFunction::by_line(Function::named("[garbage collection]")));
    }
    let mut objects = Objects::new(instance.layout(), memory)?;
    let prefix =
        if frame.owner == 0 { Some(String::new()) } else { objects.method_prefix(frame.owner) };
    if frame.id & C_METHOD != 0 {
        let name = prefix? + &objects.symbol(frame.id >> 1)?;
        return Some(ScriptFunction::by_line(Function::named(&name)));
    }
    script::read::<Ruby>(instance, frame, memory, |_, spans, memory| {
        let [label, base_label, file] = [span::LABEL, span::BASE_LABEL, span::FILE]
            .map(|index| script::text(spans[index], memory));
        let [table, index] =
            [span::LINES, span::LINE_INDEX].map(|index| script::table_bytes(spans[index], memory));
        let entry_bytes = spans[span::LINES].width as usize;
        let lines =
            table.zip(index).and_then(|(table, index)| lines::decode(&table, entry_bytes, &index));
        let name = qualified(&label?, &base_label?, prefix.as_deref().unwrap_or_default());
        Some(ScriptFunction {
            function: Function::in_file(&name, file?),
            is_partial: prefix.is_none() || lines.is_none(),
            lines: Some(lines.unwrap_or_default()),
            compiled: None,
        })
    })
}

/// Puts the class into a label as Ruby's own backtraces do: `block in Shop#report`.
fn qualified(label: &str, base_label: &str, prefix: &str) -> String {
    match label.strip_suffix(base_label) {
        Some(before) if !base_label.starts_with('<') => format!("{before}{prefix}{base_label}"),
        _ => label.into(),
    }
}
