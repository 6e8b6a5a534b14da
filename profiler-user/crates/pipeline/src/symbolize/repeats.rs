//! Recognizes by its raw addresses a sample whose stack has been seen before, which is quicker than
//! resolving each address.

use bpfprof_profile::{Id, Stack};
use rustc_hash::FxHashMap;

use crate::unwind::PartialSample;

/// An interval with fewer samples than this has too few repeats to be worth the memory.
const MIN_SAMPLES: u64 = 100_000;
/// The cache is emptied when its keys have this many words.
const MAX_WORDS: usize = 2 << 20;

#[derive(Default)]
pub struct RepeatCache {
    stacks: FxHashMap<Box<[u64]>, Id<Stack>>,
    words: usize,
    samples: u64,
    /// All that the last sample's stack depends on, if that sample missed the cache and may be added.
    missed_key: Vec<u64>,
}

impl RepeatCache {
    pub fn find<F>(&mut self, sample: &PartialSample<F>) -> Option<Id<Stack>> {
        let (raw, kernel_frames) = (&*sample.raw, &sample.kernel.stack.frames);
        let (header, key) = (&raw.header, &mut self.missed_key);
        key.clear();
        self.samples += 1;
        // JIT code, a script's frames and an exact address can differ between equal addresses.
        if self.samples <= MIN_SAMPLES
            || sample.jit_process.is_some()
            || raw.runtime_stack.is_some()
            || header.exact_address != 0
            || sample.kernel.is_late
        {
            return None;
        }
        let bytes = [header.flags, header.walk_end, header.softirq, kernel_frames.len() as u8];
        let depths = (raw.walked_in_kernel as u32) << 16 | header.frames_before_fallback;
        key.extend([
            u64::from(depths) << 32 | u64::from(u32::from_ne_bytes(bytes)),
            raw.sample_type as u64 | u64::from(raw.is_waker()) << 32,
            header.mappings_sequence,
            sample.space.as_ref().map_or(0, |space| space.version),
        ]);
        key.extend(kernel_frames.iter().map(|location| location.index() as u64));
        key.extend_from_slice(raw.user_addresses());
        self.stacks.get(&key[..]).copied().inspect(|_| key.clear())
    }

    /// Takes the id that the sink gave to the stack of the sample that was last passed to `find`.
    pub fn remember(&mut self, stack: Option<Id<Stack>>) {
        let Some(stack) = stack.filter(|_| !self.missed_key.is_empty()) else { return };
        self.words += self.missed_key.len();
        if self.words > MAX_WORDS {
            self.stacks.clear();
            self.words = 0;
        }
        self.stacks.insert(self.missed_key[..].into(), stack);
    }
}
