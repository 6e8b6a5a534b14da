//! Finds a global or a thread-local variable of the sampled thread.

use bytemuck::{Pod, Zeroable};

use super::Memory;
use crate::abi::UnwindError;

const MAX_HOPS: usize = 3;
/// glibc keeps the length of a dynamic thread vector (DTV) this far before its first entry.
const DTV_LENGTH: u64 = 16;

/// The way to a variable: a base, and then pointers to follow. This covers static and dynamic
/// thread-local storage and pthread keys, whose layouts in each libc only userspace knows.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct VariablePath {
    /// Nonzero if the base is the thread pointer. Otherwise it is the load bias of the runtime's file.
    is_thread_local: u32,
    /// How many pointers are followed.
    hops: u32,
    /// The offset from the base, and then from each pointer.
    offsets: [u64; MAX_HOPS + 1],
    /// If this is not 0, the first pointer is to glibc's DTV, which must be at least this long. glibc
    /// extends the DTV of a thread only when that thread uses a newly loaded library.
    min_dtv_length: u64,
}

impl VariablePath {
    /// The variable that was linked at this address.
    pub fn global(linked_address: u64) -> Self {
        Self::default().plus(linked_address)
    }

    pub fn thread_pointer() -> Self {
        Self { is_thread_local: 1, ..Self::default() }
    }

    /// Adds an offset, which is negative if it wraps.
    pub fn plus(mut self, offset: u64) -> Self {
        let last = &mut self.offsets[self.hops as usize];
        *last = last.wrapping_add(offset);
        self
    }

    /// What the pointer at the end of this path points to. A path has room for three of these.
    pub fn follow(self) -> Self {
        assert!((self.hops as usize) < MAX_HOPS);
        Self { hops: self.hops + 1, ..self }
    }

    pub fn with_min_dtv_length(self, min_dtv_length: u64) -> Self {
        Self { min_dtv_length, ..self }
    }

    /// Returns the variable's address, or `None` if this thread does not have the variable.
    #[inline(always)]
    pub fn address(
        &self,
        load_bias: u64,
        thread_pointer: u64,
        memory: &mut impl Memory,
    ) -> Result<Option<u64>, UnwindError> {
        let mut read = |address| memory.read_value(address).ok_or(UnwindError::BadRuntimeFrame);
        let base = if self.is_thread_local != 0 { thread_pointer } else { load_bias };
        let mut address = base.wrapping_add(self.offsets[0]);
        for hop in 0..MAX_HOPS {
            if hop as u32 >= self.hops {
                break;
            }
            let pointer: u64 = read(address)?;
            // glibc marks a block that it has not allocated with all ones.
            if pointer == 0 || pointer == u64::MAX {
                return Ok(None);
            }
            if hop == 0
                && self.min_dtv_length != 0
                && read(pointer.wrapping_sub(DTV_LENGTH))? < self.min_dtv_length
            {
                return Ok(None);
            }
            address = pointer.wrapping_add(self.offsets[hop + 1]);
        }
        Ok(Some(address))
    }
}

#[test]
fn a_thread_lacks_a_variable_whose_block_it_has_not_allocated() {
    use super::tests::BASE;
    // Word 0 points to a DTV of two modules at word 4, and only the first has a block.
    let mut memory = vec![BASE + 32, 0, 2, 0, 0, 0, 0x500, 0, u64::MAX, 0, 0x900];
    let found = [1, 2, 3].map(|module| {
        let dtv = VariablePath::thread_pointer().follow().with_min_dtv_length(module);
        dtv.plus(16 * module).follow().plus(8).address(0, BASE, &mut memory)
    });
    assert_eq!(found, [Ok(Some(0x508)), Ok(None), Ok(None)]);
    assert_eq!(VariablePath::global(8).address(0x100, 0, &mut memory), Ok(Some(0x108)));
    assert!(VariablePath::global(8).follow().address(0, 0, &mut memory).is_err());
}
