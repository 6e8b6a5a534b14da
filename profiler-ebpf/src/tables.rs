//! The unwind tables in the kernel: a view of each process leads from an address to a page of a
//! file, and that to the page's rules.

use bytemuck::{Pod, Zeroable};

/// A table covers this much of a file, so only the code that runs is ever compiled.
pub const PAGE_BYTES: u64 = 16 << 10;
/// Tables are kept in chunks of 256 KiB, which are made as they are needed. A slot holds a rule or
/// four [`Row`]s.
pub const CHUNK_SLOTS: u32 = 16 << 10;
/// The budget for all tables: 8 MiB.
pub const MAX_CHUNKS: u32 = 32;
pub const MAX_PAGES: u32 = 8192;
pub const MAX_VIEWS: u32 = 512;
pub const MAX_REGIONS: usize = 64;

/// A key of the `PAGES` map has a file's number in this many bits, which no agent lives to use up.
/// The other bits number the pages of 256 GiB.
pub const FILE_BITS: u32 = 40;

/// A key of the `PAGES` map.
#[inline(always)]
pub fn page_key(file: u64, file_offset: u64) -> u64 {
    file << (64 - FILE_BITS) | (file_offset / PAGE_BYTES) & (u64::MAX >> FILE_BITS)
}

/// Where in its page a rule begins to hold, and how many slots before the page's rows that rule is.
pub type Row = [u16; 2];

/// A value of the `PAGES` map: the slot at which its rows start, counted through all chunks, and how
/// many there are. They are in order and in one chunk, and the first starts with the page.
pub type Page = [u32; 2];

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct Region {
    pub start: u64,
    pub end: u64,
    pub file_offset: u64,
    /// The number of its tables, or one of [`generated`].
    pub file: u64,
}

/// Stand for the file of code that a JIT compiler made, which is walked by frame pointers.
pub mod generated {
    pub const PLAIN: u64 = 0;
    /// It calls native code on another stack than its own, as Erlang's does.
    pub const ON_OWN_STACK: u64 = (1 << super::FILE_BITS) - 1;
}

/// The interpreters whose frames the program can walk.
pub mod language {
    pub const NONE: u32 = 0;
    pub const PHP: u32 = 1;
}

/// An interpreter in a process.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct Interpreter {
    /// One of [`language`].
    pub language: u32,
    /// The offsets that differ between its versions. Each language says which it uses.
    pub offsets: [u32; 3],
    /// Where its walk starts.
    pub state: u64,
    /// The start and end of the native function that runs interpreted code.
    pub evaluator: [u64; 2],
}

/// What userspace knew of a process's executable memory.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct View {
    /// The view holds only while the process's own stamp is this. A new process, an exec, and a
    /// change in the amount of executable memory each change it.
    pub stamp: u64,
    /// When the view was taken, counted in mappings. Samples carry it, since a mapping can also be
    /// replaced by one of the same size.
    pub serial: u64,
    /// Nonzero if the process has no other regions.
    pub is_whole: u64,
    pub interpreter: Interpreter,
    /// In order, and then filled with ones that start at the top of memory.
    pub regions: [Region; MAX_REGIONS],
}
