//! Recognizes CPython in a binary, and finds its layout.

use profiler_ebpf::abi::RuntimeInstance;
use profiler_ebpf::unwind::runtimes::python::{self, Layout};

use super::EVALUATOR;
use crate::inspect::{MappedBinary, Recognized, Walkable};
use crate::layouts::Row;

const LAYOUTS: &str = include_str!("layouts.txt");
/// From 3.13 on, `_PyRuntime` starts with this, the version, whether the build is free-threaded, and
/// then the offsets that it publishes.
const COOKIE: [u8; 8] = *b"xdebugpy";
/// Before 3.11 no symbol has the version, so each series is told by a function that it added.
const FIRST_SYMBOLS: [(&str, &str); 4] = [
    ("3.10.", "Py_NewRef"),
    ("3.9.", "PyCMethod_New"),
    ("3.8.", "PyCode_NewWithPosOnlyArgs"),
    ("3.7.", "PyContext_New"),
];

fn version(binary: &MappedBinary) -> Option<String> {
    if let Some([address, _]) = binary.symbol("Py_Version") {
        let [release, patch, minor, major] = binary.constant::<[u8; 4]>(address)?;
        let stage = match release >> 4 {
            0xa => format!("a{}", release & 0xf),
            0xb => format!("b{}", release & 0xf),
            0xc => format!("rc{}", release & 0xf),
            _ => String::new(),
        };
        let threading = if published(binary, 16) == Some(1) { "t" } else { "" };
        return Some(format!("{major}.{minor}.{patch}{stage}{threading}"));
    }
    let (series, _) = FIRST_SYMBOLS.into_iter().find(|(_, name)| binary.symbol(name).is_some())?;
    let constants = binary.image.section(".rodata")?;
    let patch_after = |start: usize| {
        let text = constants.bytes()[start + series.len()..].split(|byte| b"\0+".contains(byte));
        // Text that is not a number belongs to some other version.
        str::from_utf8(text.into_iter().next()?).ok()?.parse::<u8>().ok()
    };
    let patch = memchr::memmem::find_iter(constants.bytes(), series).find_map(patch_after)?;
    Some(format!("{series}{patch}"))
}

/// Returns the word at a position in `_Py_DebugOffsets`.
fn published(binary: &MappedBinary, position: u16) -> Option<u64> {
    let [start, _] = binary.symbol("_PyRuntime")?;
    binary.constant(start).filter(|cookie: &[u8; 8]| *cookie == COOKIE)?;
    binary.constant(start.wrapping_add(position.into()))
}

/// Returns `None` if the table does not fit this build. An offset that the build publishes stands in
/// the row as `@NAME`, with its position.
fn layout(binary: &MappedBinary, row: Row) -> Option<Layout> {
    let value_of = |name: &str| match row.get(&format!("@{name}")) {
        Some(position) => published(binary, position)?.try_into().ok(),
        None if name.starts_with("word_") || name.ends_with("_bytes") => Some(0),
        None => row.get(name),
    };
    // A build with other object headers, as for debugging, has code objects of another size.
    let size_member = binary.symbol("PyCode_Type")?[0].wrapping_add(row.get("type_size")?.into());
    binary
        .constant(size_member)
        .filter(|size: &u64| Some(*size) == value_of("code_size").map(u64::from))?;

    let mut layout = Layout::from_names(value_of)?;
    let end_of = |offsets: &[u16]| (offsets.iter().max()? & !7).checked_add(8);
    let Layout { frame_previous, frame_code, frame_instruction, frame_mark, frame_copy, .. } =
        layout;
    layout.frame_bytes =
        end_of(&[frame_previous, frame_code, frame_instruction, frame_mark, frame_copy])?;
    let Layout { code_name, code_file, code_first_line, code_lines, code_copies, .. } = layout;
    layout.code_bytes = end_of(&[code_name, code_file, code_first_line, code_lines, code_copies])?;
    Some(layout)
}

pub fn recognize(binary: &mut MappedBinary) -> Option<Recognized> {
    let evaluator = binary.exported(EVALUATOR)?;
    let version = version(binary).unwrap_or_else(|| "3".into());
    let row = Row::of(LAYOUTS, &version);
    let (Some(row), Some(layout), Some(code_type)) =
        (row, row.and_then(|row| layout(binary, row)), binary.global("PyCode_Type"))
    else {
        return Some(Recognized { version, walk: Walkable::Never });
    };
    let words = match row.get("has_thread_local") {
        Some(1) => binary.thread_local_words(),
        _ => binary.first_pthread_keys(),
    };
    let walk = words.map(|words| {
        let layout = Layout { word_stride: words.stride, word_count: words.count, ..layout };
        RuntimeInstance {
            walker: python::ID,
            evaluator_ranges: 2,
            ranges: binary.with_cold_part(evaluator),
            state: words.first,
            other: code_type,
            ..RuntimeInstance::default().with_layout(layout)
        }
    });
    Some(Recognized { version, walk })
}
