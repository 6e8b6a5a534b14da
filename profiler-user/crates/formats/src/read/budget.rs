//! Limits the memory that a profile may expand to when it is read. Its parts refer to each other,
//! so a small file can stand for any amount of memory and of drawing.

use anyhow::{Result, ensure};

const FOR_ANY_FILE: u64 = 256 << 20;
/// The bytes of memory that are allowed for each byte of a file. These are generous, since deep
/// recursion compresses very well.
const BYTES_PER_COMPRESSED_BYTE: u64 = 2048;
const BYTES_PER_PLAIN_BYTE: u64 = 256;
/// A profile may take the available memory divided by this, because drawing takes several times the
/// memory of the profile itself.
const SHARE_OF_MEMORY: u64 = 4;

/// The memory that a function, a location, a stack or a row takes, without its text and its frames.
pub const RECORD_BYTES: usize = 64;

pub struct MemoryBudget {
    limit: u64,
    is_set_by_memory: bool,
    spent: u64,
}

impl MemoryBudget {
    /// Returns the budget for a file. `memory` is the most that the process can get.
    pub fn new(file_bytes: usize, is_compressed: bool, memory: u64) -> Self {
        let each = if is_compressed { BYTES_PER_COMPRESSED_BYTE } else { BYTES_PER_PLAIN_BYTE };
        let (by_size, by_memory) =
            (FOR_ANY_FILE + each * file_bytes as u64, memory / SHARE_OF_MEMORY);
        Self { limit: by_size.min(by_memory), is_set_by_memory: by_memory < by_size, spent: 0 }
    }

    pub fn left(&self) -> u64 {
        self.limit.saturating_sub(self.spent)
    }

    pub fn spend(&mut self, bytes: usize) -> Result<()> {
        self.spent = self.spent.saturating_add(bytes as u64);
        let (which, fix) = match self.is_set_by_memory {
            true => (
                "a quarter of the memory that bpfprof can get",
                "raise `ulimit -v`, or use a larger machine",
            ),
            false => (
                "the most for a file of its size",
                "have the tool that wrote it keep fewer frames or shorter names",
            ),
        };
        ensure!(
            self.spent <= self.limit,
            "it expands to more than the limit of {} MiB, {which}\n  {fix}",
            self.limit >> 20
        );
        Ok(())
    }
}

/// Estimates the memory that one frame of a stack takes, including when it is drawn. `name` is the
/// length of its name.
pub fn frame_bytes(name: usize) -> usize {
    16 + name / 16
}
