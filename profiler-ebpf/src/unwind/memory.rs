//! What a walk may read of the sampled thread.

use bytemuck::Pod;

/// The user memory of the sampled process: the live process in the BPF program, and a snapshot of
/// it in userspace. Only [`Self::read`] is required, and the other methods may be made faster.
pub trait Memory {
    /// Fills `into` from `address`. Returns `None` unless every byte can be read.
    fn read(&mut self, address: u64, into: &mut [u8]) -> Option<()>;

    /// Reads an integer, or an array of them.
    #[inline(always)]
    fn read_value<T: Pod>(&mut self, address: u64) -> Option<T>
    where
        Self: Sized,
    {
        let mut value = T::zeroed();
        self.read(address, bytemuck::bytes_of_mut(&mut value))?;
        Some(value)
    }

    /// Reads a word of the stack, at an address that is a multiple of eight.
    #[inline(always)]
    fn read_stack_word(&mut self, address: u64) -> Option<u64> {
        let mut word = [0; 8];
        self.read(address, &mut word).map(|()| u64::from_le_bytes(word))
    }
}

impl Memory for &mut dyn Memory {
    fn read(&mut self, address: u64, into: &mut [u8]) -> Option<()> {
        (**self).read(address, into)
    }
}

/// All the general registers of the innermost frame. A few unwind rules need one that
/// [`super::Registers`] does not track.
pub trait SampledRegisters {
    /// Whether the thread has run on since they were sampled, as in a deferred walk. Its stack is then a snapshot,
    /// but the rest of its memory may have been freed and used again.
    const IS_LATE: bool = false;

    /// The register at `index` in the kernel's `pt_regs`.
    fn register(&mut self, index: u8) -> Option<u64>;
}
