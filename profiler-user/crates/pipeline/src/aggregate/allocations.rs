//! Adds up sampled allocations, and remembers each for as long as its block may not have been freed.

use std::ops::Range;

use bpfprof_profile::rows::{MergedDetail, RowKey, Rows};
use bpfprof_profile::{Id, Location, Profile, Row, SampleType, Stack, Task};
use profiler_ebpf::abi::{AllocationSampling, allocation_id};
use rustc_hash::{FxHashMap, FxHashSet};

/// The freed allocations are worth dropping once the list has doubled and then grown by this many.
const GROWTH_BEFORE_DROPPING: usize = 32_768;
/// The allocations of this last span are kept, because their functions may not have returned, or a pause may need them.
const RECENT_NANOSECONDS: u64 = 2_000_000_000;

/// A time in which no allocation was probed, and the window of time whose samples stand in for it.
#[derive(Clone, Debug, PartialEq)]
pub struct ProbePause {
    pub time: Range<u64>,
    pub window: Range<u64>,
    /// How many times as much work the target did in the pause as in the window.
    pub factor: f64,
}

#[derive(Clone, Copy)]
struct Allocation {
    id: u64,
    time: u64,
    key: RowKey,
    size: u64,
    /// The bytes that the sample stands for.
    weight: u64,
}

impl Allocation {
    fn add_to(self, rows: &mut Rows, start: u64) {
        // The count is rounded up or down by chance, so that its sum has no bias.
        let chance = (self.id.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 16) % self.size;
        rows.add_counted(
            self.key,
            self.time.saturating_sub(start),
            (self.weight + chance) / self.size,
            self.weight,
        );
    }
}

pub struct AllocationAggregator {
    /// When the interval began.
    start: u64,
    interval: u64,
    max_rows: usize,
    allocated: Rows,
    remembered: Vec<Allocation>,
    length_after_dropping: usize,
    /// Whether the remembered allocations are those that were never freed.
    is_settled: bool,
}

impl AllocationAggregator {
    /// `interval` is the mean number of bytes between two samples.
    pub(super) fn new(interval: u64, max_rows: usize) -> Self {
        let allocated = Rows::of(SampleType::AllocatedBytes, max_rows);
        Self {
            start: 0,
            interval,
            max_rows,
            allocated,
            remembered: Vec::new(),
            length_after_dropping: 0,
            is_settled: false,
        }
    }

    pub(super) fn add(&mut self, key: RowKey, (time, tid, value): (u64, u32, u64), start: u64) {
        let (size, weight) = AllocationSampling::size_and_weight(self.interval, value);
        let allocation =
            Allocation { id: allocation_id(time, tid), time, key, size: size.max(1), weight };
        self.start = start;
        allocation.add_to(&mut self.allocated, start);
        self.remembered.push(allocation);
    }

    /// Adds what the target is taken to have allocated in a pause. All the samples of its window must have been added.
    pub fn fill(&mut self, ProbePause { time, window, factor }: &ProbePause) {
        let stretch = (time.end - time.start) as f64 / (window.end - window.start).max(1) as f64;
        for sampled in self.remembered.iter().filter(|allocation| window.contains(&allocation.time))
        {
            let time = time.start + ((sampled.time - window.start) as f64 * stretch) as u64;
            let weight = (sampled.weight as f64 * factor) as u64;
            Allocation { time, weight, ..*sampled }.add_to(&mut self.allocated, self.start);
        }
    }

    /// Whether [`Self::forget_freed`] is worth calling.
    pub fn has_grown(&self) -> bool {
        self.remembered.len() > 2 * self.length_after_dropping + GROWTH_BEFORE_DROPPING
    }

    /// Forgets the allocations that are not `live`, except the newest. Every sample from before `complete_until` has been added.
    pub fn forget_freed(&mut self, live: &FxHashSet<u64>, complete_until: u64) {
        let newest = self.remembered.iter().map(|allocation| allocation.time).max().unwrap_or(0);
        let recent = newest.min(complete_until).saturating_sub(RECENT_NANOSECONDS);
        self.remembered
            .retain(|allocation| allocation.time >= recent || live.contains(&allocation.id));
        self.length_after_dropping = self.remembered.len();
    }

    /// Takes the ids of the allocations that were never freed. Without this call, none counts as retained.
    pub fn settle(&mut self, live: &FxHashSet<u64>) {
        self.remembered.retain(|allocation| live.contains(&allocation.id));
        self.is_settled = true;
    }

    pub(super) fn enforce_limit(&mut self, merged_task: impl FnMut(Id<Task>) -> Id<Task>) {
        self.allocated.enforce_limit(merged_task);
    }

    pub(super) fn renumber_tasks(&mut self, mut renumber: impl FnMut(Id<Task>) -> Id<Task>) {
        self.remembered
            .iter_mut()
            .for_each(|allocation| allocation.key.task = renumber(allocation.key.task));
        self.allocated.renumber_tasks(renumber);
    }

    pub(super) fn finish(self, duration: u64, rows: &mut Vec<Row>) -> MergedDetail {
        let (mut retained, merged) =
            (Rows::of(SampleType::RetainedBytes, self.max_rows), self.allocated.merged());
        for allocation in self.remembered.iter().filter(|_| self.is_settled) {
            allocation.add_to(&mut retained, self.start);
        }
        rows.extend(self.allocated.finish(duration).into_iter().chain(retained.finish(duration)));
        merged
    }
}

/// Has each allocation's stack end in the code that made the request, as a heap profile's does. The frame of the
/// allocator's function is removed, and so are those of `operator new`, which passes a request on to it.
pub(super) fn remove_allocator_frames(profile: &mut Profile) {
    let Profile { rows, stacks, locations, functions, .. } = profile;
    let is_new = |id: &&Id<Location>| {
        locations[**id]
            .lines
            .last()
            .is_some_and(|line| functions[line.function].name.starts_with("operator new"))
    };
    let mut shorter = FxHashMap::default();
    for row in rows
        .iter_mut()
        .filter(|row| SampleType::HEAP.iter().any(|sample_type| row.values[*sample_type] > 0))
    {
        row.stack = *shorter.entry(row.stack).or_insert_with(|| {
            let stack = &stacks[row.stack];
            let removed = 1 + stack.frames.iter().skip(1).take_while(is_new).count();
            let frames = stack.frames[removed.min(stack.frames.len().saturating_sub(1))..].to_vec();
            stacks.push(Stack { frames, ..*stack })
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn totals(allocations: AllocationAggregator) -> [u64; 4] {
        let mut rows = Vec::new();
        allocations.finish(u64::MAX, &mut rows);
        SampleType::HEAP.map(|sample_type| rows.iter().map(|row| row.values[sample_type]).sum())
    }

    /// Returns samples of 400 bytes at an interval of 1,000, at the times from 0 to 999.
    fn thousand_samples() -> AllocationAggregator {
        let (mut allocations, key) = (
            AllocationAggregator::new(1000, 100),
            RowKey { stack: Id::at(0), task: Id::at(0), cpu: None },
        );
        (0..1000).for_each(|time| allocations.add(key, (time, 7, 400), 0));
        allocations
    }

    #[test]
    fn only_what_is_live_at_the_end_is_retained() {
        let live = FxHashSet::from_iter((0..100).map(|time| allocation_id(time, 7)));
        let mut allocations = thousand_samples();
        allocations.remembered[999].time = RECENT_NANOSECONDS + 900;
        allocations.forget_freed(&live, u64::MAX);
        assert_eq!(allocations.remembered.len(), 200);
        allocations.settle(&live);
        let [objects, bytes, retained_objects, retained] = totals(allocations);
        assert_eq!([bytes, retained], [1_000_000, 100_000]);
        assert!(
            objects.abs_diff(2500) < 50 && retained_objects.abs_diff(250) < 15,
            "{objects} {retained_objects}"
        );
    }

    #[test]
    fn a_pause_gets_a_multiple_of_its_window_and_retains_nothing() {
        let mut allocations = thousand_samples();
        allocations.fill(&ProbePause { time: 1000..9000, window: 900..1000, factor: 20.0 });
        let [_, bytes, _, retained] = totals(allocations);
        assert_eq!([bytes, retained], [3_000_000, 0]);
    }
}
