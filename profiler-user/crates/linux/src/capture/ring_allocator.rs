//! Allocates slots for unwind tables. The room of a table that is no longer needed is used again first. Otherwise the
//! slots are taken in a ring, so that a new table replaces the oldest ones.

use std::collections::{BTreeMap, BTreeSet};

use profiler_ebpf::abi::{CHUNK_SLOTS, MAX_CHUNKS, MAX_PAGES};

const SLOTS: u32 = MAX_CHUNKS * CHUNK_SLOTS;
/// Tables this far ahead are taken out of use early, so that a BPF program that is still reading
/// them has long finished by the time they are overwritten.
const CLEAR_AHEAD: u32 = 2 * CHUNK_SLOTS;

#[derive(Clone, Copy)]
struct Span {
    size: u32,
    /// The key of the table, or `None` for a hole that a freed table has left.
    key: Option<u64>,
}

#[derive(Default)]
pub struct RingAllocator {
    /// Whether the room of freed tables is left alone for now, because a BPF program may still be reading it.
    pub spares_holes: bool,
    next: u32,
    /// The tables and the holes, by their first slots.
    spans: BTreeMap<u32, Span>,
    /// The size and the first slot of each hole.
    holes: BTreeSet<(u32, u32)>,
}

impl RingAllocator {
    /// Returns the first of `size` slots within one chunk. `evict` is called with the key of each
    /// table that has to be removed.
    pub fn allocate(&mut self, key: u64, size: u32, mut evict: impl FnMut(u64)) -> u32 {
        while let Some((&start, _)) =
            self.spans.range(self.next..).next().or(self.spans.first_key_value())
            && ((start + SLOTS - self.next) % SLOTS <= CLEAR_AHEAD
                || self.spans.len() - self.holes.len() >= MAX_PAGES as usize)
        {
            self.remove(start).and_then(|span| span.key).into_iter().for_each(&mut evict);
        }
        let start = self.take_from_hole(size).unwrap_or_else(|| self.take_from_ring(size));
        self.spans.insert(start, Span { size, key: Some(key) });
        start
    }

    fn take_from_hole(&mut self, size: u32) -> Option<u32> {
        let &(room, start) = self.holes.range((size, 0)..).next().filter(|_| !self.spares_holes)?;
        self.remove(start);
        if room > size {
            self.add_hole(start + size, room - size);
        }
        Some(start)
    }

    fn take_from_ring(&mut self, size: u32) -> u32 {
        let fits = self.next % CHUNK_SLOTS + size <= CHUNK_SLOTS;
        let start = if fits { self.next } else { self.next.next_multiple_of(CHUNK_SLOTS) % SLOTS };
        self.next = (start + size) % SLOTS;
        start
    }

    /// Frees the table that has `slot`. Unless [`Self::spares_holes`] is set, it may be overwritten at once.
    pub fn free(&mut self, slot: u32) {
        let Some((&(mut start), &Span { size, .. })) = self.spans.range(..=slot).next_back() else {
            return;
        };
        let mut end = start + size;
        self.remove(start);
        if let Some((&before, &Span { size, key: None })) = self.spans.range(..start).next_back()
            && before + size == start
            && !start.is_multiple_of(CHUNK_SLOTS)
        {
            self.remove(before);
            start = before;
        }
        if let Some(&Span { size, key: None }) =
            self.spans.get(&end).filter(|_| !end.is_multiple_of(CHUNK_SLOTS))
        {
            self.remove(end);
            end += size;
        }
        self.add_hole(start, end - start);
    }

    fn add_hole(&mut self, start: u32, size: u32) {
        self.spans.insert(start, Span { size, key: None });
        self.holes.insert((size, start));
    }

    fn remove(&mut self, start: u32) -> Option<Span> {
        let span = self.spans.remove(&start)?;
        self.holes.remove(&(span.size, start));
        Some(span)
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
        assert!((100..=MAX_PAGES as usize).contains(&allocator.spans.len()) && evicted > 0);
    }
}

#[test]
fn freed_tables_give_their_room_to_later_ones() {
    // With few tables that stay, the ring hardly moves. With many, it goes round among the holes.
    for (one_stays_in, most_slots) in [(1000, 4 * CHUNK_SLOTS), (3, SLOTS)] {
        let (mut allocator, mut state, mut highest) = (RingAllocator::default(), 1u32, 0);
        let (mut live, mut brief) =
            (BTreeMap::<u32, (u32, u64)>::new(), std::collections::VecDeque::new());
        for key in 0..10_000 {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            let size = 2 + (state >> 8) % 1500;
            let start =
                allocator.allocate(key, size, |evicted| live.retain(|_, (_, key)| *key != evicted));
            assert!(
                live.range(..start + size).next_back().is_none_or(|(_, (end, _))| *end <= start)
            );
            assert_eq!(start / CHUNK_SLOTS, (start + size - 1) / CHUNK_SLOTS);
            live.insert(start, (start + size, key));
            highest = highest.max(start + size);
            brief.extend((key % one_stays_in != 0).then_some((start, key)));
            if brief.len() > 20
                && let Some((start, key)) = brief.pop_front()
                && live.get(&start).is_some_and(|(_, own)| *own == key)
            {
                live.remove(&start);
                allocator.free(start + 1);
            }
        }
        assert!((most_slots / 8..=most_slots).contains(&highest), "{highest}");
    }
}

#[test]
fn a_hole_is_used_only_when_it_is_not_spared() {
    let mut allocator = RingAllocator::default();
    let first = allocator.allocate(1, 8, drop);
    allocator.allocate(2, 8, drop);
    allocator.free(first);
    let starts = [true, false].map(|spares_holes| {
        allocator.spares_holes = spares_holes;
        allocator.allocate(3, 8, drop)
    });
    assert_eq!(starts, [16, first]);
}
