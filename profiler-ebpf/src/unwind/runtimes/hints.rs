//! Remembers what a step has found out about a return address in JIT code, so that the next walk need not search
//! for it again. The code may have been freed since, so a step either confirms a hint before it uses it, or stores none
//! for code that can be freed.

use bytemuck::{Pod, Zeroable};

use crate::abi::{RuntimeFrame, RuntimeInstance, frame_flag};

const BITS: u32 = 10;

/// A direct-mapped cache, which lasts from one walk to the next.
#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub struct CodeHints([Entry; 1 << BITS]);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Hint {
    /// The frame's check value and its position.
    pub check: u64,
    pub position: u32,
    /// Each step says what these two hold.
    pub small: u32,
    pub large: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Entry {
    pub key: u64,
    pub hint: Hint,
}

impl Hint {
    /// Returns the id of the frame whose return address is `pc`.
    #[inline(always)]
    pub fn id(&self, pc: u64) -> u64 {
        pc.wrapping_sub(1).wrapping_sub(self.position.into())
    }

    /// Returns that frame, for a step that keeps its owner in `large`.
    #[inline(always)]
    pub fn frame(&self, pc: u64) -> RuntimeFrame {
        let Self { check, position, large: owner, .. } = *self;
        RuntimeFrame {
            id: self.id(pc),
            owner,
            check,
            position,
            flags: frame_flag::SEEN_BEFORE,
            ..RuntimeFrame::default()
        }
    }
}

impl CodeHints {
    /// Returns the key of an address in one process, and the one place where its hint can be.
    #[inline(always)]
    pub(super) fn entry(&mut self, instance: &RuntimeInstance, address: u64) -> (u64, &mut Entry) {
        let key = address ^ instance.sequence.rotate_right(17);
        (key, &mut self.0[(key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - BITS)) as usize])
    }

    #[inline(always)]
    pub(super) fn get(&mut self, instance: &RuntimeInstance, pc: u64) -> Option<Hint> {
        let (key, entry) = self.entry(instance, pc);
        (entry.key == key).then_some(entry.hint)
    }

    #[inline(always)]
    pub(super) fn set(&mut self, instance: &RuntimeInstance, pc: u64, hint: Hint) {
        let (key, entry) = self.entry(instance, pc);
        *entry = Entry { key, hint };
    }
}
