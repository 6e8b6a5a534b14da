//! Adds samples up into rows, and gives up detail when there are too many rows.

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use super::{Id, Row, Slice, Stack, Task};

const FIRST_SLICE_NANOSECONDS: u64 = 100_000_000;
/// Comparing two profiles takes its noise from the variation between this many slices.
const MIN_SLICES: u64 = 32;
pub const MAX_ROWS: usize = 200_000;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    pub stack: Id<Stack>,
    pub task: Id<Task>,
    pub cpu: Option<u32>,
}

pub struct Rows {
    /// By key and slice number: samples and events.
    totals: IndexMap<(Key, u64), (u64, u64), FxBuildHasher>,
    slice_length: u64,
    last_slice: u64,
    limit: usize,
    cpus_merged: bool,
    threads_merged: bool,
}

impl Rows {
    pub fn new(limit: usize) -> Self {
        Self {
            totals: IndexMap::default(),
            slice_length: FIRST_SLICE_NANOSECONDS,
            last_slice: 0,
            limit,
            cpus_merged: false,
            threads_merged: false,
        }
    }

    /// `time` counts from the start of the recording.
    pub fn add(&mut self, mut key: Key, time: u64, period: u64) {
        key.cpu = key.cpu.filter(|_| !self.cpus_merged);
        let slice = time / self.slice_length;
        self.last_slice = self.last_slice.max(slice);
        let (samples, events) = self.totals.entry((key, slice)).or_default();
        *samples += 1;
        *events += period;
    }

    /// Adds each nanosecond of a stretch of time, `weight` times, to its own slice.
    pub fn add_stretch(&mut self, key: Key, mut stretch: std::ops::Range<u64>, weight: u64) {
        while !stretch.is_empty() {
            let end = (stretch.start + 1).next_multiple_of(self.slice_length).min(stretch.end);
            self.add(key, stretch.start, (end - stretch.start).saturating_mul(weight));
            stretch.start = end;
        }
    }

    /// Keeps the rows within their limit by merging slices, then CPUs, then threads.
    /// `merged_task` gives the task that a thread which has ended may be folded into.
    pub fn shed(&mut self, merged_task: impl FnMut(Id<Task>) -> Id<Task>) {
        if self.totals.len() <= self.limit {
            return;
        }
        let low = self.limit * 3 / 4;
        while self.totals.len() > low && self.last_slice >= 2 * MIN_SLICES {
            self.slice_length *= 2;
            self.last_slice /= 2;
            self.rekey(|key, slice| (key, slice / 2));
        }
        if self.totals.len() > low && !self.cpus_merged {
            self.cpus_merged = true;
            self.rekey(|key, slice| (Key { cpu: None, ..key }, slice));
        }
        if self.totals.len() > low {
            let (before, mut merged_task) = (self.totals.len(), merged_task);
            self.rekey(|key, slice| (Key { task: merged_task(key.task), ..key }, slice));
            self.threads_merged |= self.totals.len() < before;
        }
        // What is left are distinct stacks, which are never merged.
        self.limit = self.limit.max(self.totals.len() * 4 / 3);
    }

    fn rekey(&mut self, mut change: impl FnMut(Key, u64) -> (Key, u64)) {
        for ((key, slice), (samples, events)) in std::mem::take(&mut self.totals) {
            let total = self.totals.entry(change(key, slice)).or_default();
            *total = (total.0 + samples, total.1 + events);
        }
    }

    /// The detail that was given up.
    pub fn merged(&self) -> Vec<String> {
        let slices = self.slice_length > FIRST_SLICE_NANOSECONDS;
        [(slices, "time slices"), (self.cpus_merged, "CPUs"), (self.threads_merged, "threads")]
            .into_iter()
            .filter(|(merged, _)| *merged)
            .map(|(_, what)| what.to_owned())
            .collect()
    }

    /// `duration` ends the last slice.
    pub fn finish(self, duration: u64) -> Vec<Row> {
        let row = |((key, slice), (samples, events)): ((Key, u64), (u64, u64))| {
            let start = slice * self.slice_length;
            let length = self.slice_length.min(duration.saturating_sub(start).max(1));
            let Key { stack, task, cpu } = key;
            Row { stack, task, cpu, slice: Slice { start, length }, samples, events, off_cpu: 0 }
        };
        self.totals.iter().map(|(key, total)| row((*key, *total))).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::profile::example::seeded;

    fn key(stack: usize, task: usize, cpu: u32) -> Key {
        Key { stack: Id::at(stack), task: Id::at(task), cpu: Some(cpu) }
    }

    #[test]
    fn a_long_recording_gives_up_time_before_anything_else() {
        let mut rows = Rows::new(400);
        for tick in 0..100_000 {
            rows.add(key(0, 0, tick as u32 % 2), tick * 10_000_000, 7);
            rows.shed(|task| task);
        }
        assert_eq!(rows.merged(), ["time slices"]);
        let rows = rows.finish(1_000_000_000_000);
        assert!((64..=400).contains(&rows.len()), "{}", rows.len());
        assert_eq!(
            rows.iter().map(|row| row.slice.start + row.slice.length).max(),
            Some(1_000_000_000_000)
        );
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn shedding_keeps_each_stacks_total(
            samples in prop::collection::vec((0..3usize, 0..9usize, 0..4u32, 1..99u64), 0..300),
        ) {
            let (mut rows, mut expected) = (Rows::new(8), [0; 3]);
            for (tick, (stack, task, cpu, period)) in samples.into_iter().enumerate() {
                rows.add(key(stack, task, cpu), tick as u64 * 50_000_000, period);
                rows.shed(|_| Id::at(0));
                expected[stack] += period;
            }
            let mut totals = [0; 3];
            rows.finish(u64::MAX).iter().for_each(|row| totals[row.stack.index()] += row.events);
            prop_assert_eq!(totals, expected);
        }
    }
}
