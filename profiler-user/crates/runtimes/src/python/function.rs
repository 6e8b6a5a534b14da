//! Reads the name, the file and the lines of one of CPython's code objects.

use bpfprof_profile::Function;
use profiler_ebpf::abi::{RuntimeFrame, RuntimeInstance, Span};
use profiler_ebpf::unwind::Memory;
use profiler_ebpf::unwind::runtimes::python::code::span;
use profiler_ebpf::unwind::runtimes::python::{Layout, Python};

use super::{classes, lines};
use crate::script::{self, ScriptFunction, member};

/// A string has one, two or four bytes for each of its code points.
pub(super) fn text(span: Span, memory: &mut dyn Memory) -> Option<String> {
    let code_point =
        |bytes: &[u8]| bytes.iter().rfold(0, |high, byte| high << 8 | u32::from(*byte));
    let character =
        |bytes| char::from_u32(code_point(bytes)).unwrap_or(char::REPLACEMENT_CHARACTER);
    let bytes = script::text_bytes(span, memory)?;
    Some(bytes.chunks(span.width.clamp(1, 4) as usize).map(character).collect())
}

pub fn read(
    instance: &RuntimeInstance,
    frame: &RuntimeFrame,
    memory: &mut dyn Memory,
) -> Option<ScriptFunction> {
    let layout: &Layout = instance.layout();
    script::read::<Python>(instance, frame, memory, |frame, spans, memory| {
        let (name, file) = (text(spans[span::NAME], memory)?, text(spans[span::FILE], memory)?);
        let first_line = member(memory, frame.id, layout.code_first_line)?;
        let table = script::table_bytes(spans[span::LINES], memory);
        let qualified = classes::qualified_name(layout, frame.owner, frame.id, memory)
            .filter(|qualified| qualified.ends_with(&name));
        Some(ScriptFunction {
            is_partial: table.is_none() || frame.owner != 0 && qualified.is_none(),
            function: Function::in_file(&qualified.unwrap_or(name), file),
            lines: Some(table.map_or_else(Vec::new, |table| {
                lines::decode(layout.line_format, &table, first_line)
            })),
            compiled: None,
        })
    })
}
