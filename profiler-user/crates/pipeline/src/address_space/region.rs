//! One executable mapping of a process.

use crate::{FileId, MappedFile};

#[derive(Clone, Debug)]
pub struct Region<F> {
    pub start: u64,
    pub end: u64,
    pub file_offset: u64,
    /// The file is `None` for anonymous memory.
    pub file: Option<F>,
    /// The sequence number of the change that made this mapping.
    pub sequence: u64,
}

/// An instruction's position in a file, which is the same in every process that maps the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileAddress {
    pub file: FileId,
    pub offset: u64,
}

impl<F> Region<F> {
    /// Whether the region may hold JIT code. All anonymous memory may, except the kernel's vsyscall
    /// page, which lies in the upper half of the address space.
    pub fn may_hold_jit_code(&self) -> bool {
        self.file.is_none() && (self.start as i64) >= 0
    }
}

impl<F: MappedFile> Region<F> {
    /// `address` must lie in the region. Returns `None` for anonymous memory.
    pub fn file_address(&self, address: u64) -> Option<FileAddress> {
        Some(FileAddress { file: self.file.as_ref()?.id(), offset: self.offset_of(address) })
    }

    /// `address` must lie in the region, or at its end.
    pub fn offset_of(&self, address: u64) -> u64 {
        self.file_offset.wrapping_add(address - self.start)
    }
}
