//! The layout of the unwind tables in the kernel. A process's [`ProcessMappings`] lead from an
//! address to a page of a file, and the `PAGES` map leads from that page to its rules.

use bytemuck::{Pod, Zeroable};

/// One unwind table covers this much of a file, so that only code that runs needs a table.
pub const PAGE_BYTES: u64 = 16 << 10;
/// Tables are stored in chunks of 256 KiB, which are allocated as they are needed. Each slot of a
/// chunk holds one rule or four [`TableRow`]s.
pub const CHUNK_SLOTS: u32 = 16 << 10;
/// All tables together may take this many chunks, which is 8 MiB.
pub const MAX_CHUNKS: u32 = 32;
/// The capacity of the `PAGES` map.
pub const MAX_PAGES: u32 = 8192;
/// The capacity of the `MAPPINGS` map, in which most processes take one entry.
pub const MAX_PROCESSES: u32 = 512;
/// How many executable mappings fit in one entry of the `MAPPINGS` map.
pub const MAX_REGIONS: usize = 64;

/// A key of the `MAPPINGS` map. A process with up to [`MAX_REGIONS`] mappings has only part 0. In a
/// larger one, each region of part 0 has the file id [`DIRECTORY`] and spans one further part.
#[inline(always)]
pub fn mappings_key(pid: u32, part: u64) -> u64 {
    part << 32 | u64::from(pid)
}

/// The file id of a region whose `file_offset` is the number of the part that has its mappings.
pub const DIRECTORY: u64 = (1 << FILE_BITS) - 2;

/// A key of the `PAGES` map has the file's id in this many bits, which is more ids than an agent can
/// use in its lifetime. The other bits are enough to number the pages of a 256 GiB file.
pub const FILE_BITS: u32 = 40;

/// The key in the `PAGES` map of the table that covers `file_offset`.
#[inline(always)]
pub fn page_key(file: u64, file_offset: u64) -> u64 {
    file << (64 - FILE_BITS) | (file_offset / PAGE_BYTES) & (u64::MAX >> FILE_BITS)
}

/// One row of an unwind table: the offset within the page from which a rule applies, and how many
/// slots before the table's first row that rule is stored.
pub type TableRow = [u16; 2];

/// A value of the `PAGES` map: the slot of a table's first row, counted across all chunks, and its
/// number of rows. The rows are sorted, lie in one chunk, and start at offset 0 of the page.
pub type TableLocation = [u32; 2];

/// One executable mapping of a process.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct CodeRegion {
    pub start: u64,
    pub end: u64,
    pub file_offset: u64,
    /// The id of the file whose tables apply, or one of [`jit_code`].
    pub file: u64,
}

/// The file ids for code that a JIT compiler made, if it has no tables and is walked by frame
/// pointers.
pub mod jit_code {
    pub const PLAIN: u64 = 0;
    /// The code runs on a different stack from the native code that it calls, as Erlang's does.
    pub const ON_OWN_STACK: u64 = (1 << super::FILE_BITS) - 1;
}

/// What the BPF program can tell about a process's mappings at the time of a sample.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct Generation {
    /// A hash of the process's start time and its count of execs. It is never 0.
    pub process_key: u64,
    /// The amount of executable memory. Userspace sets it to 0 in mappings that it knows to be
    /// outdated.
    pub code_pages: u64,
}

/// A value of the `MAPPINGS` map: the executable mappings of a process, as userspace last knew them.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ProcessMappings {
    pub generation: Generation,
    /// The sequence number of the last mapping that userspace had seen. A mapping that replaces one
    /// of the same size leaves the generation as it was, so each sample carries this number, and
    /// userspace catches a walk that used stale mappings.
    pub sequence: u64,
    /// Nonzero if `regions` has every executable mapping of the process.
    pub is_complete: u64,
    /// Sorted by address, and padded with empty regions that start at `i64::MAX`.
    pub regions: [CodeRegion; MAX_REGIONS],
}
