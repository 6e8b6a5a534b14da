//! Recognizes by its raw addresses a sample whose stack has been seen before, which is quicker than
//! resolving each address.

use std::hash::{BuildHasher, RandomState};

use bpfprof_profile::{Id, Stack};
use rustc_hash::FxHashMap;

use crate::unwind::PartialSample;

/// An interval with fewer samples than this has too few repeats to be worth the hashing.
const MIN_SAMPLES: u64 = 10_000;
/// The cache is emptied when it has this many stacks.
const MAX_STACKS: usize = 200_000;

/// UMAC's hash function, NH. Under a secret seed, two different lists of words have the same hash with a chance of one in
/// 2^64, whoever chose them.
#[derive(Default)]
struct SeededHash {
    random: RandomState,
    seed: Vec<u64>,
}

impl SeededHash {
    /// Takes an even number of words.
    fn of(&mut self, words: &[u64]) -> [u64; 2] {
        self.seed.extend((self.seed.len()..words.len()).map(|index| self.random.hash_one(index)));
        let product = |(pair, seed): (&[u64; 2], &[u64; 2])| {
            u128::from(pair[0].wrapping_add(seed[0])) * u128::from(pair[1].wrapping_add(seed[1]))
        };
        let pairs = words.as_chunks().0.iter().zip(self.seed.as_chunks().0);
        bytemuck::cast(pairs.map(product).fold(0, u128::wrapping_add))
    }
}

#[derive(Default)]
pub struct RepeatCache {
    /// This has only the hashes of the keys, since comparing whole ones would miss the CPU's cache for most samples.
    stacks: FxHashMap<[u64; 2], Id<Stack>>,
    hash: SeededHash,
    samples: u64,
    /// All that the last sample's stack depends on.
    key: Vec<u64>,
    /// Its hash, if that sample missed the cache and may be added.
    missed: Option<[u64; 2]>,
}

impl RepeatCache {
    pub fn find<F>(&mut self, sample: &PartialSample<F>) -> Option<Id<Stack>> {
        let (raw, kernel_frames) = (&*sample.raw, &sample.kernel.stack.frames);
        let (header, key) = (&raw.header, &mut self.key);
        key.clear();
        (self.samples, self.missed) = (self.samples + 1, None);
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
            raw.sample_type as u64
                | u64::from(raw.is_waker()) << 31
                | (raw.addresses.len() as u64) << 32,
            header.mappings_sequence,
            sample.space.as_ref().map_or(0, |space| space.version),
        ]);
        key.extend(kernel_frames.iter().map(|location| location.index() as u64));
        key.extend_from_slice(raw.user_addresses());
        key.resize(key.len().next_multiple_of(2), 0);
        let hash = self.hash.of(key);
        let known = self.stacks.get(&hash).copied();
        self.missed = known.is_none().then_some(hash);
        known
    }

    /// Takes the id that the sink gave to the stack of the sample that was last passed to `find`.
    pub fn remember(&mut self, stack: Option<Id<Stack>>) {
        if self.stacks.len() >= MAX_STACKS {
            self.stacks.clear();
        }
        self.stacks.extend(self.missed.zip(stack));
    }
}
