//! Finds the call frame information for a range of addresses, in `.eh_frame` or `.debug_frame`.

use std::ops::Range;

use gimli::{BaseAddresses, CieOrFde, DebugFrame, EhFrame, UnwindContext, UnwindSection};
use object::{Object, ObjectSection};
use profiler_ebpf::unwind::{Rule, base};

use super::{NATIVE, cfi};
use crate::{Image, Section};

/// `.eh_frame_hdr` as linkers write it: version 1, and a table of 4-byte offsets from its start.
const USUAL_HEADER: [u8; 4] = [1, 0x1b, 0x03, 0x3b];
/// arm64 has an instruction of its own, for signed return addresses. x86-64 has none to clash with it.
const VENDOR: gimli::Vendor = gimli::Vendor::AArch64;
const MAX_DEBUG_FRAME_BYTES: u64 = 256 << 20;

/// Each function's start and the offset of its entry, in order.
enum Index {
    /// The linker's, which spares us reading all of a huge binary's entries.
    Linked {
        table: Section,
        table_address: u64,
        entries_address: u64,
    },
    Scanned(Vec<(u64, usize)>),
}

impl Index {
    fn get(&self, index: usize) -> Option<(u64, usize)> {
        match self {
            Self::Scanned(entries) => entries.get(index).copied(),
            Self::Linked { table, table_address, entries_address } => {
                let pair = table.bytes().as_chunks::<4>().0.get(3 + 2 * index..)?.first_chunk()?;
                let [start, entry] =
                    pair.map(|it| table_address.wrapping_add_signed(i32::from_le_bytes(it).into()));
                Some((start, entry.wrapping_sub(*entries_address) as usize))
            }
        }
    }

    /// The index of the last function that starts at or before `address`, or else 0.
    fn search(&self, address: u64) -> usize {
        let begun = |index| self.get(index).is_some_and(|(start, _)| start <= address);
        (0..32).rev().fold(
            0,
            |found, bit| if begun(found + (1 << bit)) { found + (1 << bit) } else { found },
        )
    }
}

pub struct Frames<S> {
    section: S,
    bases: BaseAddresses,
    index: Index,
}

impl Frames<EhFrame<Section>> {
    pub fn eh_frame(image: &Image) -> Option<Self> {
        let elf = image.elf()?;
        let address = |name| elf.section_by_name(name).map(|section| section.address());
        let entries_address = address(".eh_frame")?;
        let mut section = EhFrame::from(image.section(".eh_frame")?);
        section.set_vendor(VENDOR);
        let bases = BaseAddresses::default().set_eh_frame(entries_address);
        let table =
            image.section(".eh_frame_hdr").filter(|it| it.bytes().starts_with(&USUAL_HEADER));
        Some(match table.zip(address(".eh_frame_hdr")) {
            Some((table, table_address)) => Self {
                section,
                bases,
                index: Index::Linked { table, table_address, entries_address },
            },
            None => Self::scanned(section, bases),
        })
    }
}

impl Frames<DebugFrame<Section>> {
    pub fn debug_frame(image: &Image) -> Option<Self> {
        (image.unpacked_size(".debug_frame") <= MAX_DEBUG_FRAME_BYTES).then_some(())?;
        let mut section = DebugFrame::from(image.section(".debug_frame")?);
        section.set_vendor(VENDOR);
        Some(Self::scanned(section, BaseAddresses::default()))
    }
}

impl<S: UnwindSection<Section>> Frames<S> {
    fn scanned(section: S, bases: BaseAddresses) -> Self {
        let (mut entries, mut starts) = (section.entries(&bases), Vec::new());
        while let Ok(Some(entry)) = entries.next() {
            if let CieOrFde::Fde(partial) = entry {
                starts.extend(
                    partial.parse(S::cie_from_offset).map(|it| (it.initial_address(), it.offset())),
                );
            }
        }
        starts.sort_unstable();
        Self { section, bases, index: Index::Scanned(starts) }
    }

    /// Calls `add` with the rule for each stretch of the functions that reach into `addresses`.
    pub fn each_rule(&self, addresses: &Range<u64>, mut add: impl FnMut(Range<u64>, Rule)) {
        let mut context = UnwindContext::new();
        let entries =
            (self.index.search(addresses.start)..).map_while(|index| self.index.get(index));
        for (_, offset) in entries.take_while(|(start, _)| *start < addresses.end).take(1 << 16) {
            let Ok(function) =
                self.section.fde_from_offset(&self.bases, offset.into(), S::cie_from_offset)
            else {
                continue;
            };
            let whole = function.initial_address()..function.end_address();
            // What cannot be read of it stays unknown: this code is known to have no frame pointer.
            add(
                whole.clone(),
                Rule::plain(if function.is_signal_trampoline() {
                    base::SIGNAL
                } else {
                    base::UNKNOWN
                }),
            );
            let Ok(mut rows) = function.rows(&self.section, &self.bases, &mut context) else {
                continue;
            };
            while let Ok(Some(row)) = rows.next_row()
                && row.start_address() < addresses.end
                && !function.is_signal_trampoline()
            {
                let expression = |it: &gimli::UnwindExpression<usize>| {
                    Some(it.get(&self.section).ok()?.0.bytes().to_vec())
                };
                let rule = cfi::rule(NATIVE, row, expression).unwrap_or(Rule::plain(base::UNKNOWN));
                add(row.start_address()..row.end_address().min(whole.end), rule);
            }
        }
    }
}
