//! Leads from an address to its method, through the runtime's own maps. Both the step and userspace use this.

use bytemuck::{Pod, Zeroable};

use super::super::Block;
use super::super::reading::{mix, read, search};
use super::{Layout, Offsets};
use crate::barrier;
use crate::unwind::Memory;

/// The size of a `RUNTIME_FUNCTION`: the offsets of a function's start, its end and its unwind info in its section.
pub const FUNCTION_BYTES: u64 = 12;
/// The map has five levels, each of which takes one byte of an address. The last takes the bits from this one on.
const LOWEST_MAP_BIT: u64 = 17;
const MAP_LEVELS: u64 = 5;
/// An entry of the map's last level covers 128 KiB, which this many sections can share.
const MAX_FRAGMENTS: usize = 8;
const CAN_BE_FREED: u32 = 1;
const IS_CODE_HEAP: u32 = 2;
/// This is not one of the runtime's flags.
const IS_READY_TO_RUN: u32 = 1 << 31;
/// A word of the nibble map has eight nibbles, each for this much code.
const BYTES_PER_NIBBLE: u64 = 32;
const WORDS_PER_STEP: usize = 16;
/// A method of more than a megabyte is not found.
const MAX_EMPTY_WORDS: u32 = 4096;
/// A block of stubs has a small number where a method has the address of its header.
const LAST_STUB_KIND: u64 = 15;
const DYNAMIC_METHOD: u64 = 7;
/// The offsets of a PE file's header within its first bytes, and of members in that header.
pub const PE_HEADER: u64 = 0x3c;
const PE_TIME_STAMP: u64 = 8;
const PE_EXCEPTION_DIRECTORY: u64 = 160;

/// A `RangeSection`, which is a heap of JIT code, a DLL with ReadyToRun code, or a list of stubs.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Section {
    pub address: u64,
    pub begin: u64,
    bytes: u32,
    flags: u32,
    /// For a DLL, its `RUNTIME_FUNCTION`s and their number. For a heap, the address that its nibble map counts
    /// from, and that map.
    pub tables: [u64; 2],
}

pub enum MethodStart {
    At(u64),
    FurtherBack,
    Nowhere,
}

impl Section {
    #[inline(always)]
    pub fn find(
        layout: &Layout,
        address: u64,
        block: &mut Block,
        memory: &mut impl Memory,
    ) -> Option<Self> {
        // The lowest bit of a pointer in the map says whether its target can be freed.
        let (at, mut next) = (&layout.at, layout.code_map);
        for level in (0..MAP_LEVELS).rev() {
            let index = address >> (LOWEST_MAP_BIT + 8 * level) & 0xff;
            next = read::<u64>(memory, next, 8 * index).ok()? & !1;
            if next == 0 {
                return None;
            }
        }
        let mut found = 0;
        for _ in 0..barrier(MAX_FRAGMENTS) {
            block.load(memory, next, 32u64).ok()?;
            let [begin, end] =
                [0, 8].map(|offset| block.word(at.fragment_begin.wrapping_add(offset)));
            if (begin..end).contains(&address) {
                found = block.word(at.fragment_section);
                break;
            }
            next = block.word(0) & !1;
        }
        Self::read(at, found, block, memory)
    }

    #[inline(always)]
    pub fn read(
        at: &Offsets,
        address: u64,
        block: &mut Block,
        memory: &mut impl Memory,
    ) -> Option<Self> {
        block.load(memory, address, 48u64).ok()?;
        let (begin, mut flags) =
            (block.word(0), block.at(at.section_flags) as u32 & !IS_READY_TO_RUN);
        let (bytes, mut tables) = (block.word(8).wrapping_sub(begin) as u32, [0; 2]);
        if block.word(at.section_module) != 0 {
            let header: u32 = read(memory, begin, PE_HEADER).ok()?;
            let [offset, size]: [u32; 2] =
                read(memory, begin, u64::from(header) + PE_EXCEPTION_DIRECTORY).ok()?;
            tables = [begin.wrapping_add(offset.into()), u64::from(size) / FUNCTION_BYTES];
            flags |= IS_READY_TO_RUN;
        } else if flags & IS_CODE_HEAP != 0 {
            let heap = block.word(at.section_heap);
            tables = [
                read(memory, heap, at.heap_map_base).ok()?,
                read(memory, heap, at.heap_nibbles).ok()?,
            ];
        }
        Some(Self { address, begin, bytes, flags, tables })
    }

    #[inline(always)]
    pub fn holds(&self, address: u64) -> bool {
        address.wrapping_sub(self.begin) < self.bytes.into()
    }

    #[inline(always)]
    pub fn is_ready_to_run(&self) -> bool {
        self.flags & IS_READY_TO_RUN != 0
    }

    #[inline(always)]
    pub fn can_be_freed(&self) -> bool {
        self.flags & CAN_BE_FREED != 0
    }

    /// Returns the last `RUNTIME_FUNCTION` of a table that starts at or before `address`.
    #[inline(always)]
    pub fn function_at(
        &self,
        [first, count]: [u64; 2],
        address: u64,
        memory: &mut impl Memory,
    ) -> Option<u64> {
        search::<u32>(memory, [first, count, FUNCTION_BYTES], address.wrapping_sub(self.begin))
    }

    /// Takes one step of the search backwards through the nibble map, past the `empty_words` of earlier steps.
    ///
    /// A nibble is 0, or one more than the number of four-byte units before a method's start. The first nibble of a
    /// word is its highest. From .NET 10, a word that a method covers has that method's offset instead.
    #[inline(always)]
    pub(super) fn method_start(
        &self,
        address: u64,
        empty_words: &mut u32,
        block: &mut Block,
        memory: &mut impl Memory,
    ) -> MethodStart {
        let [base, map] = self.tables;
        let offset = address.wrapping_sub(base);
        let own_word = offset / (8 * BYTES_PER_NIBBLE);
        let Some(last) = own_word.checked_sub((*empty_words).into()).filter(|_| map != 0) else {
            return MethodStart::Nowhere;
        };
        let first = last.saturating_sub(WORDS_PER_STEP as u64 - 1);
        if *empty_words > MAX_EMPTY_WORDS
            || block.load(memory, map.wrapping_add(4 * first), 4 * (last - first + 1)).is_err()
        {
            return MethodStart::Nowhere;
        }
        let places = (0..barrier(WORDS_PER_STEP) as u64).rev();
        let mut used =
            places.filter(|place| first + place <= last && block.at(4 * *place as u16) as u32 != 0);
        let Some(place) = used.next() else {
            *empty_words += WORDS_PER_STEP as u32;
            return MethodStart::FurtherBack;
        };
        let (index, mut word) = (first + place, u64::from(block.at(4 * place as u16) as u32));
        if word % 16 > 8 {
            return MethodStart::At(base.wrapping_add((word & !15) + 4 * (word % 16 - 9)));
        } else if index == own_word {
            // The starts after the address are dropped, of which one may be in its own nibble.
            let shift = 28 - 4 * (offset / BYTES_PER_NIBBLE % 8);
            let is_after = (word >> shift) % 16 > offset % BYTES_PER_NIBBLE / 4 + 1;
            word &= u64::MAX << (shift + 4 * u64::from(is_after));
        }
        if word == 0 {
            *empty_words = 1;
            return MethodStart::FurtherBack;
        }
        let shift = u64::from(word.trailing_zeros()) & 28;
        let nibble = 8 * index + 7 - shift / 4;
        MethodStart::At(
            base.wrapping_add(nibble * BYTES_PER_NIBBLE + 4 * ((word >> shift) % 16))
                .wrapping_sub(4),
        )
    }
}

/// A method that the JIT has compiled.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
pub struct Method {
    pub start: u64,
    /// The address of its `RealCodeHeader`.
    pub header: u64,
    pub check: u64,
}

impl Method {
    /// Returns `None` for a block of stubs.
    #[inline(always)]
    pub fn read(
        at: &Offsets,
        section: &Section,
        start: u64,
        block: &mut Block,
        memory: &mut impl Memory,
    ) -> Option<Self> {
        let header =
            memory.read_value(start.wrapping_sub(8)).filter(|header| *header > LAST_STUB_KIND)?;
        let mut check = mix(start, header);
        if section.can_be_freed() {
            let description = read(memory, header, at.header_method).ok()?;
            check = mix(check, identity(at, description, block, memory)?);
        }
        Some(Self { start, header, check })
    }

    /// Returns the address and the number of the `RUNTIME_FUNCTION`s of the method and its funclets.
    #[inline(always)]
    pub fn functions(&self, at: &Offsets, memory: &mut impl Memory) -> Option<[u64; 2]> {
        let count = self.header.wrapping_add(at.header_functions.into());
        Some([count.wrapping_add(4), memory.read_value::<u32>(count)?.into()])
    }
}

/// ReadyToRun code is never freed, so its address is enough to tell it apart.
#[inline(always)]
pub fn ready_to_run_check(start: u64) -> u64 {
    mix(start, 0)
}

/// What the first word of a `MethodDesc` says.
pub struct MethodDescription {
    /// The address of its `MethodDescChunk`, which starts with its `MethodTable`.
    pub chunk: u64,
    /// The low bits of its row in the metadata. The chunk has the others.
    pub row_bits: u32,
    /// A dynamic method has a name, and no metadata.
    pub is_dynamic: bool,
}

impl MethodDescription {
    pub const ROW_BITS: u32 = 12;

    #[inline(always)]
    pub fn read(at: &Offsets, address: u64, memory: &mut impl Memory) -> Option<Self> {
        let word: u64 = memory.read_value(address)?;
        Some(Self {
            chunk: address.wrapping_sub(u64::from(at.chunk_bytes) + 8 * (word >> 16 & 0xff)),
            row_bits: word as u32 % (1 << Self::ROW_BITS),
            is_dynamic: word >> (8 * (at.method_flags % 8)) & 7 == DYNAMIC_METHOD,
        })
    }
}

/// Returns the address of a module's DLL, or 0 for a module that the program has emitted.
#[inline(always)]
pub fn image_of(at: &Offsets, module: u64, memory: &mut impl Memory) -> Option<u64> {
    let mut next = read(memory, module, at.module_base).ok()?;
    if at.image_layout != 0 {
        // In version 8 that is a `PEAssembly`, which leads to a `PEImage` and that to a `PEImageLayout`.
        for offset in [8, at.image_layout, 8] {
            next = read(memory, next, offset).unwrap_or(0);
        }
    }
    Some(next)
}

/// Tells apart two methods that may have had the same address: by their names, or by their rows and their DLLs.
#[inline(always)]
fn identity(
    at: &Offsets,
    address: u64,
    block: &mut Block,
    memory: &mut impl Memory,
) -> Option<u64> {
    let description = MethodDescription::read(at, address, memory)?;
    if description.is_dynamic {
        let name = read(memory, address, at.dynamic_name).ok()?;
        return block.hash_c_string(memory, name).ok();
    }
    let table: u64 = memory.read_value(description.chunk)?;
    let module: u64 = read(memory, table, at.table_module).ok()?;
    let image = image_of(at, module, memory)?;
    let header: u32 = read(memory, image, PE_HEADER).unwrap_or(0);
    let stamp: u32 = read(memory, image, u64::from(header) + PE_TIME_STAMP).unwrap_or(0);
    Some(mix(address, u64::from(stamp) << 32 | u64::from(description.row_bits)))
}

#[test]
fn the_nibble_map_leads_to_the_last_start_that_is_not_after_an_address() {
    use crate::unwind::tests::BASE;
    let starts = [0x10, 0x44, 0x100, 0x1fc, 0x2a08];
    let mut words = [0u32; 64];
    for start in starts {
        words[start / 256] |= (start as u32 % 32 / 4 + 1) << (28 - start / 32 % 8 * 4);
    }
    // .NET 10 writes this into the words that the last method covers.
    words[0x2b..].fill(0x2a00 | (9 + 8 / 4));
    let mut memory: Vec<u64> = bytemuck::pod_collect_to_vec(&words);
    let section = Section { tables: [0x10000, BASE], ..Section::zeroed() };
    for offset in 0..0x3000 {
        let (mut empty_words, block) = (0, &mut Block::zeroed());
        let found = loop {
            match section.method_start(
                0x10000 + offset as u64,
                &mut empty_words,
                block,
                &mut memory,
            ) {
                MethodStart::At(start) => break Some(start as usize - 0x10000),
                MethodStart::Nowhere => break None,
                MethodStart::FurtherBack => {}
            }
        };
        assert_eq!(found, starts.into_iter().rfind(|start| *start <= offset), "{offset:#x}");
    }
}
