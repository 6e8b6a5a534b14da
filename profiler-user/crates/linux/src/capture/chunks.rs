//! The memory of the unwind tables, which the kernel reads and we write. It grows a chunk at a time.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use aya::maps::MapData;
use memmap2::{MmapMut, MmapOptions};
use profiler_ebpf::abi::CHUNK_SLOTS;
use profiler_ebpf::unwind::Rule;

use super::syscall;

const BYTES: usize = CHUNK_SLOTS as usize * size_of::<Rule>();

pub struct Chunks {
    kernel: MapData,
    mapped: Vec<MmapMut>,
}

impl Chunks {
    pub fn new(kernel: MapData) -> Self {
        Self { kernel, mapped: Vec::new() }
    }

    /// Splits the chunk that holds `slot` into the slots before it and the slots from it on.
    pub fn split_at_slot(&self, slot: u32) -> Option<(&[Rule], &[Rule])> {
        let chunk = self.mapped.get((slot / CHUNK_SLOTS) as usize)?;
        Some(bytemuck::cast_slice(chunk).split_at((slot % CHUNK_SLOTS) as usize))
    }

    /// Returns the slots from `slot` to the end of its chunk, which is allocated if it is new.
    pub fn starting_at(&mut self, slot: u32) -> &mut [Rule] {
        let index = (slot / CHUNK_SLOTS) as usize;
        while self.mapped.len() <= index {
            // If the chunk cannot be shared, the BPF program goes on deferring the walks that need it.
            // That is slower, and gives the same stacks.
            let chunk = self.allocate_shared().or_else(|_| MmapMut::map_anon(BYTES));
            self.mapped.push(chunk.expect("memory has run out"));
        }
        &mut bytemuck::cast_slice_mut(&mut self.mapped[index])[(slot % CHUNK_SLOTS) as usize..]
    }

    fn allocate_shared(&self) -> io::Result<MmapMut> {
        let (inner, index) = (syscall::new_mappable_array(BYTES as u32)?, self.mapped.len() as u32);
        // SAFETY: the kernel only reads this map.
        let mapped = unsafe { MmapOptions::new().len(BYTES).map_mut(inner.as_raw_fd()) }?;
        let outer = self.kernel.fd().as_fd().try_clone_to_owned()?;
        // Updating a map of maps waits for an RCU grace period after it has taken effect, so another
        // thread does it. Until then, walks are deferred.
        let insert = move || {
            syscall::insert_descriptor(outer.as_fd(), index, inner.as_fd())
                .inspect_err(|error| log::debug!("the kernel lacks some unwind tables: {error}"))
        };
        std::thread::Builder::new().spawn(insert)?;
        Ok(mapped)
    }
}
