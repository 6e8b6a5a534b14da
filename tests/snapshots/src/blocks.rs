//! The parts of a file or of an address space that a snapshot keeps.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// Bytes are kept or dropped in aligned blocks of this size. With whole pages, the few symbols and
/// unwind entries that a stack needs would bring along several times as many that it does not.
pub const BLOCK_BYTES: u64 = 1024;

/// Blocks by their position, which is a file offset or an address. Only a file's last block is short.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Blocks(
    pub BTreeMap<u64, Vec<u8>>,
    /// The positions of the blocks that [`Self::read`] has been asked for.
    #[serde(skip)]
    pub RefCell<BTreeSet<u64>>,
    /// How many times it has been called.
    #[serde(skip)]
    pub Cell<u64>,
);

impl Blocks {
    /// Adds `bytes` at `start`, which must be a multiple of [`BLOCK_BYTES`].
    pub fn insert(&mut self, start: u64, bytes: &[u8]) {
        for (index, block) in (0..).zip(bytes.chunks(BLOCK_BYTES as usize)) {
            self.0.insert(start + index * BLOCK_BYTES, block.to_vec());
        }
    }

    /// Fills `buffer` from `start` on. Returns `None` if any of those bytes is not kept.
    pub fn read(&self, start: u64, buffer: &mut [u8]) -> Option<()> {
        self.2.update(|reads| reads + 1);
        let mut filled = 0;
        while filled < buffer.len() {
            let position = start.checked_add(filled as u64)?;
            let within = position % BLOCK_BYTES;
            self.1.borrow_mut().insert(position - within);
            let length = (buffer.len() - filled).min((BLOCK_BYTES - within) as usize);
            let bytes = self.0.get(&(position - within))?.get(within as usize..)?.get(..length)?;
            buffer[filled..][..length].copy_from_slice(bytes);
            filled += length;
        }
        Some(())
    }

    /// Returns the start and the bytes of each run of adjacent blocks, in order.
    pub fn runs(&self) -> Vec<(u64, Vec<u8>)> {
        let mut runs: Vec<(u64, Vec<u8>)> = Vec::new();
        for (&position, block) in &self.0 {
            match runs.last_mut() {
                Some((start, bytes)) if *start + bytes.len() as u64 == position => {
                    bytes.extend_from_slice(block)
                }
                _ => runs.push((position, block.clone())),
            }
        }
        runs
    }
}

#[test]
fn a_read_may_cross_blocks_but_not_a_gap() {
    let mut blocks = Blocks::default();
    blocks.insert(0, &[7; 3 * BLOCK_BYTES as usize + 2]);
    blocks.0.remove(&(2 * BLOCK_BYTES));
    let mut word = [0; 4];
    assert_eq!((blocks.read(BLOCK_BYTES - 2, &mut word), word), (Some(()), [7; 4]));
    for start in [2 * BLOCK_BYTES - 2, 3 * BLOCK_BYTES, u64::MAX] {
        assert_eq!(blocks.read(start, &mut word), None);
    }
    let extents = blocks.runs().into_iter().map(|(start, bytes)| (start, bytes.len() as u64));
    assert_eq!(Vec::from_iter(extents), [(0, 2 * BLOCK_BYTES), (3 * BLOCK_BYTES, 2)]);
}
