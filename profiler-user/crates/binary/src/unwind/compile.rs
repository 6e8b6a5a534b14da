//! Compiles the unwind rules of one page of a file, from its CFI, Go's pclntab, known code patterns and inference.

use std::cell::OnceCell;
use std::ops::Range;

use bpfprof_profile::Segment;
use gimli::{DebugFrame, EhFrame};
use profiler_ebpf::abi::PAGE_BYTES;
use profiler_ebpf::unwind::{Isa, Rule, RuleRow, base, call_site};

use super::fde::FdeTable;
use super::gaps::{self, Gaps};
use super::range_map::RangeMap;
use super::{clone, fibers, go, isa_of, known_code};
use crate::symbols::GoTables;
use crate::{Image, Section};

/// The CFI of the dynamic linker's entry code does not mark it as the outermost frame. That code is
/// at most this long.
pub const MAX_ENTRY_CODE_BYTES: u64 = 128;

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
        let segments = image.segments();
        Ok(Self {
            isa,
            gaps: Gaps::new(isa, &elf, &segments),
            default_rules: known_code::default_rules(isa, &image, &elf),
            entry_point: known_code::entry_point(isa, &image, &elf, &segments),
            segments,
            eh_frame: FdeTable::eh_frame(&image),
            debug_frame: OnceCell::new(),
            go: GoTables::open(&image),
            image,
        })
    }

    pub fn image(&self) -> &Image {
        &self.image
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
