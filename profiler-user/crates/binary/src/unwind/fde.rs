//! Finds the frame description entries (FDEs) for a range of addresses, in `.eh_frame` or
//! `.debug_frame`.

use std::ops::Range;

use gimli::{BaseAddresses, CieOrFde, DebugFrame, EhFrame, UnwindContext, UnwindSection};
use object::{Object, ObjectSection};
use profiler_ebpf::unwind::{Isa, Rule, base};

use super::cfi;
use crate::{Image, Section};

/// The start of `.eh_frame_hdr` as linkers write it: version 1, with a table of 4-byte offsets that
/// are relative to the section.
const STANDARD_HEADER: [u8; 4] = [1, 0x1b, 0x03, 0x3b];
/// arm64 has a vendor-specific CFI instruction for signed return addresses. x86-64 does not use that
/// opcode, so one setting serves both.
const VENDOR: gimli::Vendor = gimli::Vendor::AArch64;
const MAX_DEBUG_FRAME_BYTES: u64 = 256 << 20;

/// The start address of each function and the offset of its FDE, sorted by address.
enum FdeIndex {
    /// The linker's table in `.eh_frame_hdr`, which saves reading every FDE of a huge binary.
    Linked { table: Section, table_address: u64, entries_address: u64 },
    /// A table that was built by reading every FDE.
    Scanned(Vec<(u64, usize)>),
}

impl FdeIndex {
    fn get(&self, index: usize) -> Option<(u64, usize)> {
        match self {
            Self::Scanned(entries) => entries.get(index).copied(),
            Self::Linked { table, table_address, entries_address } => {
                let pair = table.bytes().as_chunks::<4>().0.get(3 + 2 * index..)?.first_chunk()?;
                let [start, entry] = pair.map(|offset| {
                    table_address.wrapping_add_signed(i32::from_le_bytes(offset).into())
                });
                Some((start, entry.wrapping_sub(*entries_address) as usize))
            }
        }
    }

    /// Returns the index of the last function that starts at or before `address`, or else 0.
    fn search(&self, address: u64) -> usize {
        let starts_before = |index| self.get(index).is_some_and(|(start, _)| start <= address);
        (0..32).rev().fold(0, |found, bit| {
            if starts_before(found + (1 << bit)) { found + (1 << bit) } else { found }
        })
    }
}

pub struct FdeTable<S> {
    section: S,
    bases: BaseAddresses,
    index: FdeIndex,
}

impl FdeTable<EhFrame<Section>> {
    pub fn eh_frame(image: &Image) -> Option<Self> {
        let elf = image.elf()?;
        let address = |name| elf.section_by_name(name).map(|section| section.address());
        let entries_address = address(".eh_frame")?;
        let mut section = EhFrame::from(image.section(".eh_frame")?);
        section.set_vendor(VENDOR);
        let bases = BaseAddresses::default().set_eh_frame(entries_address);
        let table = image
            .section(".eh_frame_hdr")
            .filter(|header| header.bytes().starts_with(&STANDARD_HEADER));
        Some(match table.zip(address(".eh_frame_hdr")) {
            Some((table, table_address)) => Self {
                section,
                bases,
                index: FdeIndex::Linked { table, table_address, entries_address },
            },
            None => Self::scanned(section, bases),
        })
    }
}

impl FdeTable<DebugFrame<Section>> {
    pub fn debug_frame(image: &Image) -> Option<Self> {
        if image.decompressed_size(".debug_frame") > MAX_DEBUG_FRAME_BYTES {
            return None;
        }
        let mut section = DebugFrame::from(image.section(".debug_frame")?);
        section.set_vendor(VENDOR);
        Some(Self::scanned(section, BaseAddresses::default()))
    }
}

impl<S: UnwindSection<Section>> FdeTable<S> {
    fn scanned(section: S, bases: BaseAddresses) -> Self {
        let (mut entries, mut starts) = (section.entries(&bases), Vec::new());
        while let Ok(Some(entry)) = entries.next() {
            if let CieOrFde::Fde(partial) = entry {
                starts.extend(
                    partial
                        .parse(S::cie_from_offset)
                        .map(|fde| (fde.initial_address(), fde.offset())),
                );
            }
        }
        starts.sort_unstable();
        Self { section, bases, index: FdeIndex::Scanned(starts) }
    }

    /// Returns the addresses of the function, or the part of one, that holds `address`.
    pub fn extent_at(&self, address: u64) -> Option<Range<u64>> {
        let (_, offset) = self.index.get(self.index.search(address))?;
        let function = self.section.fde_from_offset(&self.bases, offset.into(), S::cie_from_offset);
        // A damaged entry covers nothing.
        let extent = function.ok().map(|found| found.initial_address()..found.end_address());
        extent.filter(|extent| extent.contains(&address))
    }

    /// Narrows `gap`, which has `address`, to the code between two functions of this table.
    pub fn narrow(&self, gap: &mut Range<u64>, address: u64) {
        let index = self.index.search(address);
        for (start, _) in [index, index + 1].into_iter().filter_map(|index| self.index.get(index)) {
            if start > address {
                gap.end = gap.end.min(start);
            } else {
                // A function whose entry is damaged is a gap of its own.
                let end = self.extent_at(start).map_or(start, |extent| extent.end);
                gap.start = gap.start.max(end.min(address));
            }
        }
    }

    /// Calls `add` with each CFI row of the functions that overlap `addresses`. A later call overrides
    /// an earlier one.
    pub fn for_each_rule(
        &self,
        isa: Isa,
        addresses: &Range<u64>,
        mut add: impl FnMut(Range<u64>, Rule),
    ) {
        let mut context = UnwindContext::<_, cfi::RowStorage>::new_in();
        let entries =
            (self.index.search(addresses.start)..).map_while(|index| self.index.get(index));
        for (_, offset) in entries.take_while(|(start, _)| *start < addresses.end).take(1 << 16) {
            let Ok(function) =
                self.section.fde_from_offset(&self.bases, offset.into(), S::cie_from_offset)
            else {
                continue;
            };
            let extent = function.initial_address()..function.end_address();
            // Rows that cannot be read keep this rule, which ends a walk with an unwind error. Code
            // that has CFI may well lack a frame pointer, so falling back to that would be unsafe.
            add(
                extent.clone(),
                Rule::from_base(if function.is_signal_trampoline() {
                    base::SIGNAL
                } else {
                    base::UNSUPPORTED
                }),
            );
            let Ok(mut rows) = function.rows(&self.section, &self.bases, &mut context) else {
                continue;
            };
            while let Ok(Some(row)) = rows.next_row()
                && row.start_address() < addresses.end
                && !function.is_signal_trampoline()
            {
                // A row whose expression cannot be read gets the rule `UNSUPPORTED`.
                let expression = |expression: &gimli::UnwindExpression<usize>| {
                    Some(expression.get(&self.section).ok()?.0.bytes().to_vec())
                };
                let rule =
                    cfi::rule(isa, row, expression).unwrap_or(Rule::from_base(base::UNSUPPORTED));
                add(row.start_address()..row.end_address().min(extent.end), rule);
            }
        }
    }
}
