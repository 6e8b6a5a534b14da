//! Compiles the unwind rules of one page of a file, from its CFI, Go's pclntab, known code patterns and inference.

use std::cell::OnceCell;
use std::ops::Range;

use bpfprof_profile::Segment;
use gimli::{DebugFrame, EhFrame};
use object::{Object, ObjectKind, ObjectSection, ObjectSymbol};
use profiler_ebpf::abi::PAGE_BYTES;
use profiler_ebpf::unwind::{Isa, Rule, RuleRow, base, call_site};

use super::fde::FdeTable;
use super::gaps::{self, Gaps};
use super::range_map::RangeMap;
use super::{clone, fibers, function_entry_rule, go, isa_of};
use crate::symbols::GoTables;
use crate::{Image, Section};

/// The CFI of the dynamic linker's entry code does not mark it as the outermost frame. That code is
/// at most this long.
pub const MAX_ENTRY_CODE_BYTES: u64 = 128;
/// A larger file is not the dynamic linker, so its exports need not be read.
const MAX_DYNAMIC_LINKER_BYTES: usize = 2 << 20;

/// Why no unwind rules can be compiled for a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CompileError {
    /// The file's ELF headers cannot be parsed.
    Malformed,
    /// The file is for neither x86-64 nor arm64, or not for the one that the caller requires.
    UnsupportedArchitecture,
}

/// Compiles a file's unwind rules on demand, one page at a time.
pub struct Compiler {
    image: Image,
    isa: Isa,
    segments: Vec<Segment>,
    /// Rules for PLT stubs and vDSO functions, which often have no CFI. CFI overrides them.
    default_rules: Vec<(Range<u64>, Rule)>,
    /// The entry point, if the file is an executable or the dynamic linker.
    entry_point: Option<u64>,
    eh_frame: Option<FdeTable<EhFrame<Section>>>,
    debug_frame: OnceCell<Option<FdeTable<DebugFrame<Section>>>>,
    go: Option<GoTables>,
    gaps: Gaps,
}

impl Compiler {
    /// Accepts an x86-64 or an arm64 file, whichever machine this runs on.
    pub fn new(image: Image) -> Result<Self, CompileError> {
        let elf = image.elf().ok_or(CompileError::Malformed)?;
        let isa = isa_of(&elf).ok_or(CompileError::UnsupportedArchitecture)?;
        let mut default_rules = plt_rules(isa, &elf);
        if isa == Isa::Arm64 {
            let leaves = vdso_leaf_functions(&elf, &image.bytes);
            default_rules.extend(leaves.map(|range| (range, function_entry_rule(isa))));
        }
        // An ordinary library's entry point means nothing: it is just the start of its code.
        let segments = image.segments();
        let entry_code = Segment::file_offset(&segments, elf.entry())
            .and_then(|at| image.bytes.get(at as usize..));
        let starts_process = elf.kind() == ObjectKind::Executable
            || entry_code.is_some_and(|code| clears_frame_pointer(isa, code))
            || image.has(".interp")
            || image.bytes.len() < MAX_DYNAMIC_LINKER_BYTES && is_dynamic_linker(&elf);
        Ok(Self {
            isa,
            gaps: Gaps::new(isa, &elf, &segments),
            default_rules,
            entry_point: starts_process.then(|| elf.entry()),
            segments,
            eh_frame: FdeTable::eh_frame(&image),
            debug_frame: OnceCell::new(),
            go: GoTables::open(&image),
            image,
        })
    }

    /// The instruction set with which the unwinder must apply this file's rules.
    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// Returns the rules for the file offsets from `page * PAGE_BYTES` on, sorted by their offset in
    /// the page. The first starts at 0, and each applies up to the next.
    pub fn page(&self, page: u64) -> Vec<RuleRow> {
        let mut rules = RangeMap::new();
        let page_start = page.saturating_mul(PAGE_BYTES);
        let page_end = page_start.saturating_add(PAGE_BYTES);
        for segment in &self.segments {
            let segment_end = segment.file_offset.saturating_add(segment.size);
            let offsets = page_start.max(segment.file_offset)..page_end.min(segment_end);
            // The bound on the address keeps the sums below from overflowing.
            let address = Segment::linked_address(&[*segment], offsets.start)
                .filter(|address| *address < 1 << 62);
            let code = self.image.bytes.get(offsets.start as usize..offsets.end as usize);
            if let (Some(address), Some(code)) = (address, code) {
                let addresses = address..address + code.len() as u64;
                rules.set_segment(addresses.clone(), (offsets.start - page_start) as u32);
                self.add_rules(&mut rules, addresses, code);
                self.add_clone_rules(&mut rules, address, offsets);
            }
        }
        rules.into_rows()
    }

    /// Returns the eight bytes before a file offset, for the check of a return address.
    pub fn code_before(&self, offset: u64) -> Option<u64> {
        Some(u64::from_le_bytes(*self.image.bytes.get(..offset as usize)?.last_chunk()?))
    }

    /// Returns the linked addresses of the function, or the part of one, that has `address`.
    pub fn function_at(&self, address: u64) -> Option<Range<u64>> {
        let in_eh_frame = self.eh_frame.as_ref().and_then(|table| table.extent_at(address));
        if let Some(extent) = in_eh_frame.or_else(|| self.debug_frame()?.extent_at(address)) {
            return Some(extent);
        }
        let (_, inferred) =
            self.gaps.infer(&self.file(), &self.gap_at(address)?, address..address + 1);
        inferred?.function_at(address)
    }

    fn debug_frame(&self) -> Option<&FdeTable<DebugFrame<Section>>> {
        // Go's own table says the same, and needs no decompression.
        if self.go.is_some() {
            return None;
        }
        self.debug_frame.get_or_init(|| FdeTable::debug_frame(&self.image)).as_ref()
    }

    fn file(&self) -> gaps::File<'_> {
        gaps::File { image: &self.image, segments: &self.segments, entry_point: self.entry_point }
    }

    /// Returns the code around `address` that no table covers. The address itself must have no rule.
    fn gap_at(&self, address: u64) -> Option<Range<u64>> {
        let mut gap =
            self.gaps.sections().iter().find(|section| section.contains(&address))?.clone();
        self.eh_frame.iter().for_each(|table| table.narrow(&mut gap, address));
        self.debug_frame().iter().for_each(|table| table.narrow(&mut gap, address));
        match self.go.as_ref().and_then(go::extent) {
            Some(go) if go.contains(&address) => None,
            Some(go) if go.start > address => Some(gap.start..gap.end.min(go.start)),
            Some(go) => Some(gap.start.max(go.end)..gap.end),
            None => Some(gap),
        }
    }

    /// Fills the holes that the tables have left among `addresses`.
    fn add_inferred_rules(&self, rules: &mut RangeMap, addresses: &Range<u64>) {
        let (file, before_function) = (self.file(), Rule::from_base(base::BEFORE_FUNCTION));
        let is_padding = |range: &Range<u64>| {
            file.code(range).is_some_and(|code| gaps::is_padding(self.isa, code))
        };
        for hole in rules.holes() {
            if hole.start > addresses.start && hole.end < addresses.end && is_padding(&hole) {
                rules.insert(hole, before_function);
                continue;
            }
            for section in self.gaps.sections() {
                let (mut start, end) = (hole.start.max(section.start), hole.end.min(section.end));
                while start < end
                    && let Some(gap) = self.gap_at(start).filter(|gap| gap.contains(&start))
                {
                    if is_padding(&gap) {
                        rules.insert(start..end.min(gap.end), before_function);
                        start = gap.end;
                        continue;
                    }
                    let (wanted, inferred) = self.gaps.infer(&file, &gap, start..end);
                    let add = |range: Range<u64>, rule| {
                        rules.insert(range.start.max(wanted.start)..range.end.min(wanted.end), rule)
                    };
                    inferred.inspect(|inferred| inferred.for_each_rule(&wanted, add));
                    start = wanted.end;
                }
            }
        }
    }

    /// `address` is the linked address of `offsets.start`. A `clone` call may straddle either end of
    /// `offsets`, so a few bytes on both sides are searched too.
    fn add_clone_rules(&self, rules: &mut RangeMap, address: u64, offsets: Range<u64>) {
        let before = clone::MAX_BYTES.min(offsets.start).min(address);
        let end = (offsets.end + clone::MAX_BYTES).min(self.image.bytes.len() as u64);
        let code = &self.image.bytes[(offsets.start - before) as usize..end as usize];
        let calls =
            clone::find(self.isa, code).into_iter().map(|call| (call, clone::rule(self.isa)));
        let children =
            clone::child_code(self.isa, code).map(|child| (child, Rule::from_base(base::ROOT)));
        for (range, rule) in calls.chain(children) {
            let [start, end] = [range.start, range.end].map(|at| address - before + at as u64);
            rules.insert(start..end, rule);
        }
    }

    /// Inserts the rules from each source, the most trusted last.
    fn add_rules(&self, rules: &mut RangeMap, addresses: Range<u64>, code: &[u8]) {
        self.default_rules.iter().for_each(|(range, rule)| rules.insert(range.clone(), *rule));
        if let Some(go) = &self.go {
            go::for_each_rule(self.isa, go, &addresses, |range, rule| rules.insert(range, rule));
        } else if let Some(table) = self.debug_frame() {
            table.for_each_rule(self.isa, &addresses, |range, rule| rules.insert(range, rule));
        }
        if let Some(table) = &self.eh_frame {
            table.for_each_rule(self.isa, &addresses, |range, rule| rules.insert(range, rule));
        }
        // Entry code that has CFI is the outermost frame up to the next change of rule. Inference finds the end of any other.
        if let Some(entry) = self.entry_point.filter(|entry| addresses.contains(entry))
            && !rules.holes().iter().any(|hole| hole.contains(&entry))
            && let Some(end) =
                rules.next_boundary(entry..entry.saturating_add(MAX_ENTRY_CODE_BYTES))
        {
            rules.insert(entry..end, Rule::from_base(base::ROOT));
        }
        self.add_inferred_rules(rules, &addresses);
        for offset in fibers::trampolines(self.isa, code) {
            let start = addresses.start + offset as u64;
            rules.insert(start - 1..start, Rule::from_base(base::BEFORE_FUNCTION));
        }
        // This code has no CFI in musl or on arm64.
        let trampoline = call_site::sigreturn_trampoline(self.isa);
        for offset in memchr::memmem::find_iter(code, trampoline) {
            // The handler returns to the trampoline's first byte, and the unwinder looks up a return
            // address minus one, so the rule starts a byte early.
            let start = addresses.start + offset as u64;
            let range = start.saturating_sub(1)..start + trampoline.len() as u64;
            rules.insert(range, Rule::from_base(base::SIGNAL));
        }
    }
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
