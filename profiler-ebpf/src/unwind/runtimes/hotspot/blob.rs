//! Finds the `CodeBlob` that holds an address of the code cache, and reads its header.

use super::super::Block;
use super::super::reading::mix;
use super::{Layout, MAX_HEAPS, Offsets, frame_kind};
use crate::abi::{RuntimeFrame, RuntimeInstance};
use crate::barrier;
use crate::unwind::Memory;

/// Each hop through a segment map goes back by up to 254 segments, and by fewer where free blocks were joined.
const MAX_HOPS: usize = 32;
const FREE_SEGMENT: u8 = 0xff;

/// A blob whose header is in a [`Block`], which each method is given again.
#[derive(Clone, Copy)]
pub struct Blob {
    /// The address of its heap block.
    pub start: u64,
}

impl Blob {
    /// Returns `None` if the block is free.
    #[inline(always)]
    pub fn load(
        at: &Offsets,
        start: u64,
        block: &mut Block,
        memory: &mut impl Memory,
    ) -> Option<Self> {
        block.load(memory, start, at.blob_bytes).ok()?;
        (block.at(at.block_used) as u8 == 1).then_some(Self { start })
    }

    #[inline(always)]
    pub(super) fn find(
        instance: &RuntimeInstance,
        address: u64,
        block: &mut Block,
        memory: &mut impl Memory,
    ) -> Option<Self> {
        let at = &instance.layout::<Layout>().at;
        let blob = Self::load(at, block_start(instance, address, memory)?, block, memory)?;
        (address < blob.end(at, block)).then_some(blob)
    }

    #[inline(always)]
    pub fn is_method(self, at: &Offsets, block: &Block) -> bool {
        block.at(at.header_size) as u16 == at.nmethod_bytes
    }

    /// No two compilations of one process have the same compile id.
    #[inline(always)]
    pub fn check(self, at: &Offsets, block: &Block) -> u64 {
        let own = match self.is_method(at, block) {
            true => u64::from(block.at(at.compile_id) as u32),
            false => block.word(at.blob_name),
        };
        mix(mix(self.start, own), (block.at(at.blob_size) as u32).into())
    }

    #[inline(always)]
    pub(super) fn frame(self, at: &Offsets, block: &Block, address: u64) -> RuntimeFrame {
        RuntimeFrame {
            id: self.start,
            owner: if self.is_method(at, block) { frame_kind::COMPILED } else { frame_kind::STUB },
            check: self.check(at, block),
            position: address.wrapping_sub(self.start) as u32,
            ..RuntimeFrame::default()
        }
    }

    /// Returns the address to which a member leads that is an offset from the `CodeBlob`.
    #[inline(always)]
    pub fn by_offset(self, at: &Offsets, block: &Block, member: u16) -> u64 {
        self.start.wrapping_add(at.blob.into()).wrapping_add((block.at(member) as u32).into())
    }

    /// Like [`Self::by_offset`], for a member that is a pointer from JDK 9 to 22.
    #[inline(always)]
    pub fn address(self, at: &Offsets, block: &Block, member: u16) -> u64 {
        if at.has_pointers != 0 { block.word(member) } else { self.by_offset(at, block, member) }
    }

    #[inline(always)]
    pub fn end(self, at: &Offsets, block: &Block) -> u64 {
        self.by_offset(at, block, at.blob_size)
    }

    /// The size of the blob's frame with its return address, or 0 if it has no fixed size.
    #[inline(always)]
    pub(super) fn frame_bytes(self, at: &Offsets, block: &Block) -> u64 {
        8 * (block.at(at.frame_size) as i32).max(0) as u64
    }
}

#[inline(always)]
fn block_start(instance: &RuntimeInstance, address: u64, memory: &mut impl Memory) -> Option<u64> {
    let layout: &Layout = instance.layout();
    let (mut heap_start, mut map) = (0, 0);
    for heap in 0..MAX_HEAPS {
        if instance.range_holds(heap + 1, address) {
            heap_start = instance.load_bias.wrapping_add(instance.ranges[heap + 1][0]);
            map = layout.segment_maps[heap];
        }
    }
    let shift = layout.at.segment_shift % 64;
    let mut segment = address.wrapping_sub(heap_start) >> shift;
    for _ in 0..barrier(MAX_HOPS) {
        match memory.read_value(map.wrapping_add(segment))? {
            0 => return Some(heap_start.wrapping_add(segment << shift)),
            FREE_SEGMENT => return None,
            back => segment = segment.checked_sub(back.into())?,
        }
    }
    None
}
