//! Reads a process's memory a block at a time. The structs and the names of one function lie close together, and each
//! read of a live process is a system call.

use profiler_ebpf::unwind::Memory;
use rustc_hash::FxHashMap;

const BLOCK_BYTES: u64 = 1024;
const MAX_BLOCKS: usize = 1024;

pub struct CachedBlocks<'a> {
    process: &'a mut dyn Memory,
    blocks: FxHashMap<u64, Vec<u8>>,
}

impl<'a> CachedBlocks<'a> {
    pub fn new(process: &'a mut dyn Memory) -> Self {
        Self { process, blocks: FxHashMap::default() }
    }

    /// Has the next reads look at the process again.
    pub fn forget(&mut self) {
        self.blocks.clear();
    }
}

impl Memory for CachedBlocks<'_> {
    fn read(&mut self, address: u64, into: &mut [u8]) -> Option<()> {
        let (start, offset) = (address & !(BLOCK_BYTES - 1), (address % BLOCK_BYTES) as usize);
        if offset + into.len() > BLOCK_BYTES as usize || self.blocks.len() >= MAX_BLOCKS {
            return self.process.read(address, into);
        }
        if !self.blocks.contains_key(&start) {
            let mut block = vec![0; BLOCK_BYTES as usize];
            self.process.read(start, &mut block)?;
            self.blocks.insert(start, block);
        }
        into.copy_from_slice(&self.blocks[&start][offset..][..into.len()]);
        Some(())
    }
}
