//! Allocates slots for unwind tables in a ring, so that a new table replaces the oldest ones.

use std::collections::VecDeque;

use profiler_ebpf::abi::{CHUNK_SLOTS, MAX_CHUNKS, MAX_PAGES};

const SLOTS: u32 = MAX_CHUNKS * CHUNK_SLOTS;
/// Tables this far ahead are taken out of use early, so that a BPF program that is still reading
/// them has long finished by the time they are overwritten.
const CLEAR_AHEAD: u32 = 2 * CHUNK_SLOTS;

#[derive(Default)]
pub struct RingAllocator {
    next: u32,
    /// The key and the first slot of each table, oldest first.
    tables: VecDeque<(u64, u32)>,
}

impl RingAllocator {
    /// Returns the first of `size` slots within one chunk. `evict` is called with the key of each
    /// table that has to be removed.
    pub fn allocate(&mut self, key: u64, size: u32, mut evict: impl FnMut(u64)) -> u32 {
        while let Some(&(oldest, start)) = self.tables.front()
            && ((start + SLOTS - self.next) % SLOTS <= CLEAR_AHEAD
                || self.tables.len() >= MAX_PAGES as usize)
        {
            evict(oldest);
            self.tables.pop_front();
        }
        let fits = self.next % CHUNK_SLOTS + size <= CHUNK_SLOTS;
        let start = if fits { self.next } else { self.next.next_multiple_of(CHUNK_SLOTS) % SLOTS };
        self.next = (start + size) % SLOTS;
        self.tables.push_back((key, start));
        start
    }
}

#[test]
fn no_table_is_written_over_one_in_use_or_across_chunks() {
    for largest in [20, 6144] {
        let (mut allocator, mut evicted, mut state) = (RingAllocator::default(), 0, 1u32);
        // For each slot, one more than the key of its last table.
        let mut owners = vec![0; SLOTS as usize];
        for key in 0..10_000 {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            let (size, evicted_earlier) = (2 + (state >> 8) % (largest - 1), evicted);
            let start = allocator.allocate(key, size, |oldest| {
                assert_eq!(oldest, evicted);
                evicted += 1;
            });
            let slots = &mut owners[start as usize..][..size as usize];
            assert!(slots.iter().all(|owner| *owner <= evicted_earlier));
            assert_eq!(start / CHUNK_SLOTS, (start + size - 1) / CHUNK_SLOTS);
            slots.fill(key + 1);
        }
        assert!((100..=MAX_PAGES as usize).contains(&allocator.tables.len()) && evicted > 0);
    }
}
