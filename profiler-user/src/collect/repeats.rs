//! Recognizes a sample whose stack has been seen before by its raw addresses, which is quicker than
//! resolving each of them.

use bpfprof_profile::{Id, Stack};
use rustc_hash::FxHashMap;

use crate::capture::Sample;
use crate::process::AddressSpace;

/// A recording with fewer samples than this has too few repeats to be worth the memory.
pub const FROM_SAMPLES: u64 = 100_000;
const MAX_WORDS: usize = 2 << 20;

#[derive(Default)]
pub struct Repeats {
    known: FxHashMap<Box<[u64]>, Id<Stack>>,
    words: usize,
    /// All that the last sample's stack depends on.
    key: Vec<u64>,
}

impl Repeats {
    /// `kernel_half` has been named already.
    pub fn find(
        &mut self,
        sample: &Sample,
        kernel_half: &Stack,
        space: Option<&AddressSpace>,
    ) -> Option<Id<Stack>> {
        let header = &sample.header;
        let small = u32::from_ne_bytes([
            header.flags,
            header.walk_end,
            header.softirq,
            kernel_half.frames.len() as u8,
        ]);
        let counts = (sample.walked_in_kernel as u64) << 16 | header.sure_frames;
        self.key.clear();
        self.key.extend([
            counts << 32 | u64::from(small),
            header.view,
            space.map_or(0, |it| it.version),
        ]);
        self.key.extend(kernel_half.frames.iter().map(|id| id.index() as u64));
        self.key.extend_from_slice(sample.halves().1);
        self.known.get(&self.key[..]).copied()
    }

    /// Of the sample that was last not found.
    pub fn add(&mut self, stack: Id<Stack>) {
        self.words += self.key.len();
        if self.words > MAX_WORDS {
            self.known.clear();
            self.words = 0;
        }
        self.known.insert(self.key[..].into(), stack);
    }
}
