//! Reads the name and the file of one of PHP's functions.

use bpfprof_profile::Function;
use bpfprof_profile::text::until_nul;
use profiler_ebpf::abi::{RuntimeFrame, Spans};
use profiler_ebpf::unwind::Memory;
use profiler_ebpf::unwind::runtimes::php::Layout;
use profiler_ebpf::unwind::runtimes::php::function::{STRING_TEXT, UNREAD_STRINGS, identify, span};

use crate::jit::names::base_name;

/// A longer name or path is cut short.
const MAX_TEXT_BYTES: u64 = 4096;

/// Returns `None` if the function cannot be read, or another has taken its place.
pub fn read(
    layout: &Layout,
    frame: &RuntimeFrame,
    mut memory: &mut dyn Memory,
) -> Option<Function> {
    let spans = spans_if_same(layout, frame, memory)?;
    let [name, class, file] = [span::NAME, span::CLASS, span::FILE].map(|index| {
        let [start, length] = spans[index];
        let mut bytes = vec![0; length.saturating_sub(STRING_TEXT).min(MAX_TEXT_BYTES) as usize];
        if length != 0 {
            // The header is read too, since a string whose header is unreadable has no known length.
            (&mut memory).read_value::<u64>(start)?;
            memory.read(start.wrapping_add(STRING_TEXT), &mut bytes)?;
        }
        // The name of an anonymous class goes on after a NUL, with its position.
        Some(until_nul(&bytes))
    });
    let (name, class, file) = (name?, class?, file?);
    // A live process may have freed the function while it was being read.
    if spans_if_same(layout, frame, memory)? != spans {
        return None;
    }
    Some(match (name.as_str(), class.as_str()) {
        // Code outside any function goes by its script's path, of which a graph shows the last part.
        ("", _) => Function { name: base_name(&file).into(), full_name: file.clone(), file },
        (_, "") => Function { file, ..Function::named(&name) },
        _ => Function { file, ..Function::named(&format!("{class}::{name}")) },
    })
}

fn spans_if_same(
    layout: &Layout,
    frame: &RuntimeFrame,
    mut memory: &mut dyn Memory,
) -> Option<Spans> {
    let (head, mut spans) = ((&mut memory).read_value(frame.id)?, Spans::default());
    let check =
        identify(layout, frame.id, &head, frame.check & UNREAD_STRINGS, &mut spans, &mut memory)?;
    (check == frame.check).then_some(spans)
}
