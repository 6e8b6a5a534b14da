//! A number for each byte of an area, of which only a few functions are explored at a time.

use std::ops::Range;

const BLOCK_BYTES: usize = 512;

/// Every number starts as 0, and takes no memory until one near it is set.
pub struct ByteTable(Vec<Option<Box<[u32; BLOCK_BYTES]>>>);

impl ByteTable {
    pub fn new(bytes: usize) -> Self {
        Self(vec![None; bytes.div_ceil(BLOCK_BYTES)])
    }

    pub fn get(&self, offset: usize) -> u32 {
        self.0[offset / BLOCK_BYTES].as_ref().map_or(0, |block| block[offset % BLOCK_BYTES])
    }

    pub fn fill(&mut self, offsets: Range<usize>, number: u32) {
        for offset in offsets {
            let block = self.0[offset / BLOCK_BYTES].get_or_insert_with(|| Box::new([0; _]));
            block[offset % BLOCK_BYTES] = number;
        }
    }
}
