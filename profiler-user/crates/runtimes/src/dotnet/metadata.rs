//! Reads the tables and the heaps of ECMA-335 metadata, which both a DLL and a portable PDB have. Only the rows that
//! are asked for are read, since a DLL's metadata stays in its process.

use bpfprof_profile::text::until_nul;
use profiler_ebpf::abi::Span;
use profiler_ebpf::unwind::Memory;

use crate::script::{member, table_bytes};
use Column::{Fixed, Heap, Index};

pub const TYPE_DEF: usize = 0x02;
pub const METHOD_DEF: usize = 0x06;
pub const NESTED_CLASS: usize = 0x29;
pub const GENERIC_PARAM: usize = 0x2a;
pub const DOCUMENT: usize = 0x30;
pub const METHOD_DEBUG_INFORMATION: usize = 0x31;

const MAX_STREAMS: u16 = 16;
/// A longer name is cut short.
const MAX_NAME_BYTES: u32 = 1024;

#[derive(Clone, Copy)]
enum Column {
    Fixed(u8),
    /// An offset in the heap that has this bit in the header's sizes.
    Heap(u8),
    /// This many bits that choose one of the tables, below the number of a row.
    Index(u32, &'static [usize]),
}

const U16: Column = Fixed(2);
const U32: Column = Fixed(4);
const STRING: Column = Heap(1);
const GUID: Column = Heap(2);
const BLOB: Column = Heap(4);
const TYPE: Column = Index(0, &[TYPE_DEF]);
const FIELD: Column = Index(0, &[0x04]);
const METHOD: Column = Index(0, &[METHOD_DEF]);
const PARAM: Column = Index(0, &[0x08]);
const EVENT: Column = Index(0, &[0x14]);
const PROPERTY: Column = Index(0, &[0x17]);
const ASSEMBLY_REF: Column = Index(0, &[0x23]);
const TYPE_DEF_OR_REF: Column = Index(2, &[0x02, 0x01, 0x1b]);
const METHOD_DEF_OR_REF: Column = Index(1, &[0x06, 0x0a]);
const IMPLEMENTATION: Column = Index(2, &[0x26, 0x23, 0x27]);
#[rustfmt::skip]
const HAS_ATTRIBUTE: Column = Index(5, &[
    0x00, 0x01, 0x02, 0x04, 0x06, 0x08, 0x09, 0x0a, 0x0e, 0x11, 0x14, 0x17, 0x1a, 0x1b, 0x20, 0x23, 0x26, 0x27, 0x28,
    0x2a, 0x2b, 0x2c,
]);

/// The columns of the tables up to the last that we read, as section II.22 of the standard has them. A table's place
/// depends on the sizes of all that are before it.
fn columns(table: usize) -> &'static [Column] {
    match table {
        0x00 => &[U16, STRING, GUID, GUID, GUID],
        0x01 => &[Index(2, &[0x00, 0x1a, 0x23, 0x01]), STRING, STRING],
        TYPE_DEF => &[U32, STRING, STRING, TYPE_DEF_OR_REF, FIELD, METHOD],
        0x03 => &[FIELD],
        0x04 | 0x17 => &[U16, STRING, BLOB],
        0x05 => &[METHOD],
        METHOD_DEF => &[U32, U16, U16, STRING, BLOB, PARAM],
        0x07 => &[PARAM],
        0x08 => &[U16, U16, STRING],
        0x09 => &[TYPE, TYPE_DEF_OR_REF],
        0x0a => &[Index(3, &[0x02, 0x01, 0x1a, 0x06, 0x1b]), STRING, BLOB],
        0x0b => &[U16, Index(2, &[0x04, 0x08, 0x17]), BLOB],
        0x0c => &[HAS_ATTRIBUTE, Index(3, &[0x06, 0x0a]), BLOB],
        0x0d => &[Index(1, &[0x04, 0x08]), BLOB],
        0x0e => &[U16, Index(2, &[0x02, 0x06, 0x20]), BLOB],
        0x0f => &[U16, U32, TYPE],
        0x10 | 0x1d => &[U32, FIELD],
        0x11 | 0x1b => &[BLOB],
        0x12 => &[TYPE, EVENT],
        0x13 => &[EVENT],
        0x14 => &[U16, STRING, TYPE_DEF_OR_REF],
        0x15 => &[TYPE, PROPERTY],
        0x16 => &[PROPERTY],
        0x18 => &[U16, METHOD, Index(1, &[0x14, 0x17])],
        0x19 => &[TYPE, METHOD_DEF_OR_REF, METHOD_DEF_OR_REF],
        0x1a => &[STRING],
        0x1c => &[U16, Index(1, &[0x04, 0x06]), STRING, Index(0, &[0x1a])],
        0x1e => &[U32, U32],
        0x1f | 0x21 => &[U32],
        0x20 => &[U32, U32, U32, U32, BLOB, STRING, STRING],
        0x22 => &[U32, U32, U32],
        0x23 => &[U32, U32, U32, BLOB, STRING, STRING, BLOB],
        0x24 => &[U32, ASSEMBLY_REF],
        0x25 => &[U32, U32, U32, ASSEMBLY_REF],
        0x26 => &[U32, STRING, BLOB],
        0x27 => &[U32, U32, STRING, STRING, IMPLEMENTATION],
        0x28 => &[U32, U32, STRING, IMPLEMENTATION],
        NESTED_CLASS => &[TYPE, TYPE],
        GENERIC_PARAM => &[U16, U16, Index(1, &[TYPE_DEF, METHOD_DEF]), STRING],
        DOCUMENT => &[BLOB, GUID, BLOB, GUID],
        METHOD_DEBUG_INFORMATION => &[Index(0, &[DOCUMENT]), BLOB],
        _ => &[],
    }
}

pub struct Metadata {
    strings: Span,
    blobs: Span,
    /// In a portable PDB, the address of its id.
    pub pdb_id: u64,
    heap_sizes: u8,
    row_counts: [u32; 64],
    table_starts: [u64; 64],
}

impl Metadata {
    /// Returns `None` unless metadata starts at `root`.
    pub fn read(root: u64, memory: &mut dyn Memory) -> Option<Self> {
        member::<[u8; 4]>(memory, root, 0u64).filter(|magic| magic == b"BSJB")?;
        let after_version = root.wrapping_add(16 + u64::from(member::<u32>(memory, root, 12u64)?));
        let (mut next, mut streams) = (after_version.wrapping_add(4), Vec::new());
        for _ in 0..member::<u16>(memory, after_version, 2u64)?.min(MAX_STREAMS) {
            let [offset, bytes]: [u32; 2] = member(memory, next, 0u64)?;
            let name = until_nul(&member::<[u8; 32]>(memory, next, 8u64)?);
            next = next.wrapping_add(8 + (name.len() as u64 / 4 + 1) * 4);
            streams.push((name, Span::new(root.wrapping_add(offset.into()), bytes.into())));
        }
        let stream =
            |wanted: &str| streams.iter().find(|(name, _)| name == wanted).map(|(_, span)| *span);
        let (tables, pdb_id) = (stream("#~")?.start, stream("#Pdb").unwrap_or_default().start);
        let (strings, blobs) =
            (stream("#Strings").unwrap_or_default(), stream("#Blob").unwrap_or_default());
        let (heap_sizes, present): (u8, u64) =
            (member(memory, tables, 6u64)?, member(memory, tables, 8u64)?);
        let mut found =
            Self { strings, blobs, pdb_id, heap_sizes, row_counts: [0; 64], table_starts: [0; 64] };
        let mut next = tables.wrapping_add(24);
        for table in (0..64).filter(|table| present >> table & 1 != 0) {
            found.row_counts[table] = member(memory, next, 0u64)?;
            next = next.wrapping_add(4);
        }
        for table in 0..64 {
            found.table_starts[table] = next;
            next =
                next.wrapping_add(found.width(columns(table)) * u64::from(found.row_counts[table]));
        }
        Some(found)
    }

    fn width(&self, columns: &[Column]) -> u64 {
        let width = |column: &Column| match *column {
            Fixed(bytes) => bytes.into(),
            Heap(bit) if self.heap_sizes & bit == 0 => 2,
            Index(bits, tables)
                if tables.iter().all(|table| self.row_counts[*table] < 1 << (16 - bits)) =>
            {
                2
            }
            _ => 4,
        };
        columns.iter().map(width).sum()
    }

    /// Rows count from 1, and columns from 0.
    pub fn cell(
        &self,
        table: usize,
        row: u32,
        column: usize,
        memory: &mut dyn Memory,
    ) -> Option<u32> {
        let (all, before) =
            (columns(table), row.checked_sub(1).filter(|_| row <= self.row_counts[table])?);
        let offset = u64::from(before) * self.width(all) + self.width(&all[..column]);
        match self.width(&all[column..=column]) {
            2 => member::<u16>(memory, self.table_starts[table], offset).map(u32::from),
            _ => member(memory, self.table_starts[table], offset),
        }
    }

    /// Returns the last row whose cell is at most `wanted`, in a table that is sorted by that column, or else 0.
    pub fn last_row_up_to(
        &self,
        table: usize,
        column: usize,
        wanted: u32,
        memory: &mut dyn Memory,
    ) -> Option<u32> {
        let (mut low, mut high) = (0, self.row_counts[table]);
        while low < high {
            let middle = low + (high - low).div_ceil(2);
            if self.cell(table, middle, column, memory)? <= wanted {
                low = middle
            } else {
                high = middle - 1
            }
        }
        Some(low)
    }

    /// Returns the name that a cell leads to.
    pub fn string(
        &self,
        table: usize,
        row: u32,
        column: usize,
        memory: &mut dyn Memory,
    ) -> Option<String> {
        let offset = self.cell(table, row, column, memory)?;
        let (start, left) = (
            self.strings.start.wrapping_add(offset.into()),
            self.strings.bytes.checked_sub(offset)?,
        );
        // Most names are short, and a short read is likely to be in a block that has been read before.
        let mut up_to = |limit: u32| table_bytes(Span::new(start, left.min(limit).into()), memory);
        let short = up_to(64).filter(|bytes| bytes.contains(&0));
        Some(until_nul(&short.or_else(|| up_to(MAX_NAME_BYTES))?))
    }

    pub fn blob(&self, offset: u32, memory: &mut dyn Memory) -> Option<Vec<u8>> {
        let (start, left) =
            (self.blobs.start.wrapping_add(offset.into()), self.blobs.bytes.checked_sub(offset)?);
        let header = table_bytes(Span::new(start, left.min(4).into()), memory)?;
        let mut numbers = Compressed(&header);
        let length = numbers.unsigned()?;
        let header_bytes = (header.len() - numbers.0.len()) as u64;
        table_bytes(Span::new(start.wrapping_add(header_bytes), length.into()), memory)
    }
}

/// A run of the standard's compressed integers, which have one, two or four bytes.
pub struct Compressed<'a>(pub &'a [u8]);

impl Compressed<'_> {
    fn with_bits(&mut self) -> Option<(u32, u32)> {
        let (length, bits) = match self.0.first()? {
            ..0x80 => (1, 7),
            0x80..0xc0 => (2, 14),
            _ => (4, 29),
        };
        let bytes = self.0.split_off(..length)?;
        Some((
            bytes.iter().fold(0, |value, byte| value << 8 | u32::from(*byte)) % (1 << bits),
            bits,
        ))
    }

    pub fn unsigned(&mut self) -> Option<u32> {
        self.with_bits().map(|(value, _)| value)
    }

    /// The sign is the lowest bit.
    pub fn signed(&mut self) -> Option<i32> {
        self.with_bits()
            .map(|(value, bits)| (value >> 1) as i32 - ((value % 2) << (bits - 1)) as i32)
    }
}

#[test]
fn compressed_integers_are_those_of_the_standard() {
    let mut numbers =
        Compressed(b"\x03\xae\x57\xc0\x00\x40\x00\x7b\x80\x80\x80\x01\xc0\x00\x00\x01\x80");
    assert_eq!([(); 3].map(|()| numbers.unsigned()), [3, 0x2e57, 0x4000].map(Some));
    assert_eq!([(); 4].map(|()| numbers.signed()), [-3, 64, -8192, -(1 << 28)].map(Some));
    assert_eq!(numbers.unsigned(), None);
}
