//! Remembers what a step has found out about a return address in JIT code, so that the next walk need not search
//! for it again. The code may have been freed since, so a step must confirm a hint before it uses it.

use bytemuck::{Pod, Zeroable};

use crate::abi::RuntimeInstance;

const BITS: u32 = 10;

/// A direct-mapped cache, which lasts from one walk to the next.
#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub struct CodeHints([Hint; 1 << BITS]);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Hint {
    pub key: u64,
    /// The frame's check value and its position.
    pub check: u64,
    pub position: u32,
    /// Each step says what these two hold.
    pub small: u32,
    pub large: u64,
}

impl CodeHints {
    /// Returns the key of an address in one process, and the one place where its hint can be.
    #[inline(always)]
    pub(super) fn entry(&mut self, instance: &RuntimeInstance, address: u64) -> (u64, &mut Hint) {
        let key = address ^ instance.sequence.rotate_right(17);
        (key, &mut self.0[(key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - BITS)) as usize])
    }
}
