//! Adds samples up into rows, and gives up detail when there are too many rows.

use super::{Id, Row, SampleType, Slice, Stack, Task, Values};

pub const FIRST_SLICE_NANOSECONDS: u64 = 100_000_000;
/// Time slices are not merged below this number, because a comparison estimates its noise from the
/// variation between slices.
pub const MIN_SLICES: u64 = 32;
pub const MAX_ROWS: usize = 200_000;
/// Samples are appended as they come, and equal ones are added up after at least this many.
const BATCH: usize = 4096;
const ALL_CPUS: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct RowKey {
    pub stack: Id<Stack>,
    pub task: Id<Task>,
    pub cpu: Option<u32>,
}

/// A row in half the memory that an entry of a hash map would take. These rows are most of a long
/// recording's memory.
#[derive(Clone, Copy)]
struct PackedRow {
    slice: u32,
    stack: Id<Stack>,
    task: Id<Task>,
    cpu: u32,
    samples: u64,
    value: u64,
}

impl PackedRow {
    /// Is by slice, stack, task and CPU. One number compares without branches, as a tuple does not.
    fn order(&self) -> u128 {
        let parts = [self.slice, self.stack.index() as u32, self.task.index() as u32, self.cpu];
        parts.into_iter().fold(0, |order, part| order << 32 | u128::from(part))
    }
}

/// The kinds of detail that a table has given up to stay within its limit.
#[derive(Clone, Copy, Default)]
pub struct MergedDetail {
    pub slices: bool,
    pub cpus: bool,
    pub threads: bool,
    pub waits: bool,
}

impl MergedDetail {
    /// Names what any of the tables has given up.
    pub fn names(tables: &[Self]) -> Vec<String> {
        let flags = |table: &Self| [table.slices, table.cpus, table.threads, table.waits];
        let names = ["time slices", "CPUs", "threads", "the shorter waits"].into_iter().enumerate();
        names
            .filter(|(index, _)| tables.iter().any(|table| flags(table)[*index]))
            .map(|(_, what)| what.to_owned())
            .collect()
    }
}

pub struct Rows {
    sample_type: SampleType,
    entries: Vec<PackedRow>,
    /// The first this many entries are distinct and sorted. The rest have been added since.
    sorted_length: usize,
    slice_length: u64,
    last_slice: u64,
    limit: usize,
    cpus_merged: bool,
    threads_merged: bool,
}

impl Rows {
    /// Starts an empty table for values of `sample_type`, which aims to stay within `limit` rows.
    pub fn of(sample_type: SampleType, limit: usize) -> Self {
        Self {
            sample_type,
            entries: Vec::new(),
            sorted_length: 0,
            slice_length: FIRST_SLICE_NANOSECONDS,
            last_slice: 0,
            limit,
            cpus_merged: false,
            threads_merged: false,
        }
    }

    /// Adds a sample. `time` counts from the start of the recording.
    pub fn add(&mut self, key: RowKey, time: u64, period: u64) {
        self.add_counted(key, time, 1, period);
    }

    /// Adds a sample that stands for `count` things, of the table's [`SampleType::count_type`].
    pub fn add_counted(
        &mut self,
        RowKey { stack, task, cpu }: RowKey,
        time: u64,
        count: u64,
        value: u64,
    ) {
        let cpu = cpu.filter(|_| !self.cpus_merged).unwrap_or(ALL_CPUS);
        let slice = u32::try_from(time / self.slice_length).unwrap_or(u32::MAX);
        self.last_slice = self.last_slice.max(slice.into());
        self.entries.push(PackedRow { slice, stack, task, cpu, samples: count, value });
        if self.entries.len() - self.sorted_length
            > BATCH.max(self.sorted_length / 8).min(self.limit / 8)
        {
            self.sum();
        }
    }

    /// Adds up equal entries. Only the time slices that the new entries fall in are sorted again.
    fn sum(&mut self) {
        let (old, new) = self.entries.split_at(self.sorted_length);
        let Some(earliest) = new.iter().map(|entry| entry.slice).min() else { return };
        let first = old.partition_point(|entry| entry.slice < earliest);
        // Unlike the unstable sort, this one only merges what is in order already.
        self.entries[first..].sort_by_key(PackedRow::order);
        self.add_up_sorted(first);
    }

    /// Joins equal neighbours, from the entry at `first` on.
    fn add_up_sorted(&mut self, first: usize) {
        let mut last = first;
        for index in last + 1..self.entries.len() {
            let (entry, sum) = (self.entries[index], &mut self.entries[last]);
            if entry.order() == sum.order() {
                (sum.samples, sum.value) = (sum.samples + entry.samples, sum.value + entry.value);
            } else {
                last += 1;
                self.entries[last] = entry;
            }
        }
        self.entries.truncate(last + 1);
        self.sorted_length = self.entries.len();
    }

    /// Keeps the rows within their limit by merging slices, then CPUs, then threads.
    /// `merged_task` gives the task that a thread which has ended may be folded into.
    pub fn enforce_limit(&mut self, mut merged_task: impl FnMut(Id<Task>) -> Id<Task>) {
        if self.sorted_length <= self.limit {
            return;
        }
        let low = self.limit * 3 / 4;
        while self.sorted_length > low && self.last_slice >= 2 * MIN_SLICES {
            self.merge_slices();
        }
        if self.sorted_length > low && !self.cpus_merged {
            self.merge_cpus();
        }
        if self.sorted_length > low {
            self.sum();
            let before = self.sorted_length;
            self.merge(|entry| entry.task = merged_task(entry.task));
            self.threads_merged |= self.sorted_length < before;
        }
        // The remaining rows are distinct stacks, which are never merged, so the limit has to grow.
        self.limit = self.limit.max(self.sorted_length * 4 / 3);
    }

    fn merge_slices(&mut self) {
        self.slice_length *= 2;
        self.last_slice /= 2;
        self.merge(|entry| entry.slice /= 2);
    }

    fn merge_cpus(&mut self) {
        self.cpus_merged = true;
        self.merge(|entry| entry.cpu = ALL_CPUS);
    }

    /// `change` must keep the slices in their order.
    fn merge(&mut self, change: impl FnMut(&mut PackedRow)) {
        self.sum();
        self.entries.iter_mut().for_each(change);
        for slice in self.entries.chunk_by_mut(|one, next| one.slice == next.slice) {
            slice.sort_by_key(PackedRow::order);
        }
        self.add_up_sorted(0);
    }

    pub fn renumber_tasks(&mut self, mut renumber: impl FnMut(Id<Task>) -> Id<Task>) {
        self.merge(|entry| entry.task = renumber(entry.task));
    }

    pub fn merged(&self) -> MergedDetail {
        MergedDetail {
            slices: self.slice_length > FIRST_SLICE_NANOSECONDS,
            cpus: self.cpus_merged,
            threads: self.threads_merged,
            waits: false,
        }
    }

    /// Returns the rows. The last time slice is cut short at the recording's `duration`.
    pub fn finish(mut self, duration: u64) -> Vec<Row> {
        self.sum();
        self.entries.iter().map(|entry| self.row(entry, duration)).collect()
    }

    fn row(
        &self,
        &PackedRow { slice, stack, task, cpu, samples, value }: &PackedRow,
        duration: u64,
    ) -> Row {
        let start = u64::from(slice) * self.slice_length;
        let length = self.slice_length.min(duration.saturating_sub(start).max(1));
        let cpu = (cpu != ALL_CPUS).then_some(cpu);
        let mut values = Values::of(self.sample_type, value);
        self.sample_type.count_type().into_iter().for_each(|counted| values[counted] = samples);
        let samples = if self.sample_type == SampleType::Cpu { samples } else { 0 };
        Row { stack, task, cpu, slice: Slice { start, length }, samples, values, waits: None }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::example::seeded;

    fn key(stack: usize, task: usize, cpu: u32) -> RowKey {
        RowKey { stack: Id::at(stack), task: Id::at(task), cpu: Some(cpu) }
    }

    #[test]
    fn a_long_recording_gives_up_time_before_anything_else() {
        let mut rows = Rows::of(SampleType::Cpu, 400);
        for tick in 0..100_000 {
            rows.add(key(0, 0, tick as u32 % 2), tick * 10_000_000, 7);
            rows.enforce_limit(|task| task);
        }
        assert_eq!(MergedDetail::names(&[rows.merged()]), ["time slices"]);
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
        fn samples_that_come_late_join_their_rows(
            samples in prop::collection::vec((0..3usize, 0..2u32, 0..5u64), 0..300),
        ) {
            let (mut rows, mut expected) = (Rows::of(SampleType::Cpu, 80), std::collections::BTreeMap::new());
            for (stack, cpu, slice) in samples {
                let time = slice * FIRST_SLICE_NANOSECONDS;
                rows.add(key(stack, 0, cpu), time, 7);
                *expected.entry((time, stack, Some(cpu))).or_insert(0) += 1;
            }
            let key_and_samples = |row: &Row| ((row.slice.start, row.stack.index(), row.cpu), row.samples);
            prop_assert!(rows.finish(u64::MAX).iter().map(key_and_samples).eq(expected));
        }

        #[test]
        fn merging_rows_keeps_each_stacks_total(
            samples in prop::collection::vec((0..3usize, 0..9usize, 0..4u32, 1..99u64), 0..300),
        ) {
            let (mut rows, mut expected) = (Rows::of(SampleType::Cpu, 8), [0; 3]);
            for (tick, (stack, task, cpu, period)) in samples.into_iter().enumerate() {
                rows.add(key(stack, task, cpu), tick as u64 * 50_000_000, period);
                rows.enforce_limit(|_| Id::at(0));
                expected[stack] += period;
            }
            let mut totals = [0; 3];
            rows.finish(u64::MAX).iter().for_each(|row| totals[row.stack.index()] += row.events());
            prop_assert_eq!(totals, expected);
        }
    }
}
