//! Finds the code of an ELF file whose frames are known without a table: PLT stubs, the vDSO's leaves and the entry point.

use std::ops::Range;

use bpfprof_profile::Segment;
use object::{Object, ObjectKind, ObjectSection, ObjectSymbol};
use profiler_ebpf::unwind::{Isa, Rule, base};

use super::function_entry_rule;
use crate::Image;

/// A larger file is not the dynamic linker, so its exports need not be read.
const MAX_DYNAMIC_LINKER_BYTES: usize = 2 << 20;

pub fn default_rules(isa: Isa, image: &Image, elf: &object::File) -> Vec<(Range<u64>, Rule)> {
    let mut rules = plt_rules(isa, elf);
    if isa == Isa::Arm64 {
        rules.extend(
            vdso_leaf_functions(elf, &image.bytes).map(|range| (range, function_entry_rule(isa))),
        );
    }
    rules
}

/// Returns `None` for an ordinary library, whose entry point is just the start of its code.
pub fn entry_point(
    isa: Isa,
    image: &Image,
    elf: &object::File,
    segments: &[Segment],
) -> Option<u64> {
    let code =
        Segment::file_offset(segments, elf.entry()).and_then(|at| image.bytes.get(at as usize..));
    let starts_process = elf.kind() == ObjectKind::Executable
        || code.is_some_and(|code| clears_frame_pointer(isa, code))
        || image.has(".interp")
        || image.bytes.len() < MAX_DYNAMIC_LINKER_BYTES && is_dynamic_linker(elf);
    starts_process.then(|| elf.entry())
}

/// Returns a rule for the stubs of each PLT section. The header of `.plt` is no stub, and gets none.
fn plt_rules(isa: Isa, elf: &object::File) -> Vec<(Range<u64>, Rule)> {
    let on_entry = function_entry_rule(isa);
    let (header_bytes, lazy_stub) = if isa == Isa::Arm64 {
        (32, on_entry)
    } else {
        // A lazy stub has pushed a word by the time it reaches its byte 11.
        (16, Rule { base: base::PLT, operand: 11, ..on_entry })
    };
    let sections =
        [(".plt", header_bytes, lazy_stub), (".plt.sec", 0, on_entry), (".plt.got", 0, on_entry)];
    let stubs = |(name, header_bytes, rule)| {
        let section = elf.section_by_name(name)?;
        let start = section.address();
        Some((start.saturating_add(header_bytes)..start.saturating_add(section.size()), rule))
    };
    sections.into_iter().filter_map(stubs).collect()
}

/// Whether code starts by marking its frame as the outermost, perhaps after a landing pad for indirect branches.
fn clears_frame_pointer(isa: Isa, code: &[u8]) -> bool {
    // These are `xor %ebp, %ebp`, `xor %rbp, %rbp` and `mov x29, #0`.
    let ways: &[&[u8]] = if isa == Isa::Arm64 {
        &[&[0x1d, 0, 0x80, 0xd2]]
    } else {
        &[&[0x31, 0xed], &[0x48, 0x31, 0xed]]
    };
    [code, code.get(4..).unwrap_or_default()]
        .iter()
        .any(|code| ways.iter().any(|way| code.starts_with(way)))
}

fn is_dynamic_linker(elf: &object::File) -> bool {
    let is_marker =
        |export: &object::Export| matches!(export.name(), b"_rtld_global" | b"_dl_debug_state");
    elf.exports().is_ok_and(|exports| exports.iter().any(is_marker))
}

/// Returns the functions of arm64's vDSO that never move the stack pointer. The vDSO has no CFI, but
/// such a function keeps its return address in the link register throughout.
fn vdso_leaf_functions<'a>(
    elf: &'a object::File,
    bytes: &'a [u8],
) -> impl Iterator<Item = Range<u64>> {
    // These (mask, value) pairs match `sub sp, sp, #n`, and `stp` and `str` to `[sp, #-n]!`.
    const MAKES_FRAME: [(u32, u32); 3] =
        [(0xff80_03ff, 0xd100_03ff), (0x3bc0_03e0, 0x2980_03e0), (0x3be0_0fe0, 0x3800_0fe0)];
    let makes_frame = |word: &[u8; 4]| {
        MAKES_FRAME.iter().any(|(mask, bits)| u32::from_le_bytes(*word) & mask == *bits)
    };
    let functions = elf
        .dynamic_symbols()
        .take(32)
        .filter(|symbol| symbol.name().is_ok_and(|name| name.starts_with("__kernel_")));
    // The vDSO is linked at address 0, so its addresses are also file offsets.
    let extents =
        functions.map(|symbol| symbol.address()..symbol.address().saturating_add(symbol.size()));
    extents.filter(move |extent| {
        bytes
            .get(extent.start as usize..extent.end as usize)
            .is_some_and(|code| !code.as_chunks().0.iter().any(makes_frame))
    })
}
