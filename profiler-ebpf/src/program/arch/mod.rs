//! Where each architecture keeps a task's registers. The two files mirror each other.

#[cfg_attr(bpf_target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(bpf_target_arch = "aarch64", path = "aarch64.rs")]
mod native;

pub use native::*;
use profiler_ebpf::abi::PT_REGS_WORDS;

/// A copy of the start of the kernel's `struct pt_regs`.
pub type SavedRegisters = [u64; PT_REGS_WORDS];

trait Words {
    /// Returns the word at this offset in bytes.
    fn word(&self, offset: u32) -> u64;
}

impl Words for SavedRegisters {
    #[inline(always)]
    fn word(&self, offset: u32) -> u64 {
        self[offset as usize / 8]
    }
}
