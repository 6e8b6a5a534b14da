//! Holds waits within a budget. The longest have a row each. The others are added up by their lengths, in slices of time.

use bpfprof_profile::rows::{FIRST_SLICE_NANOSECONDS, MIN_SLICES, MergedDetail};
use bpfprof_profile::{
    Id, Profile, Row, SampleType, SingleWait, Slice, Stack, Task, Values, Waits, Waker,
};
use indexmap::IndexMap;
use profiler_ebpf::abi::LONG_WAIT;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{Wait, holders, timeouts};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct GroupKey {
    stack: Id<Stack>,
    task: Id<Task>,
    cpu: Option<u32>,
    waker: Option<Waker>,
    /// The start of the slice, and the waits' length rounded down.
    start: u64,
    length: u64,
}

#[derive(Clone, Copy, Default)]
struct Group {
    value: u64,
    count: f64,
    longest: u64,
}

pub struct WaitTable {
    /// The waits that have not been added up. Only those of at least `min_single_length` stay here.
    singles: Vec<Wait>,
    min_single_length: u64,
    groups: IndexMap<GroupKey, Group, FxBuildHasher>,
    /// How many groups there may be. There may be a quarter as many single waits.
    limit: usize,
    slice_length: u64,
    /// To how many digits the length of a long wait is kept. A short one has at most one.
    digits: u32,
    merged: MergedDetail,
}

fn round_down(length: u64, digits: u32) -> u64 {
    let magnitude = length.max(1).ilog10();
    match digits.min(if length < LONG_WAIT { 1 } else { 2 }) {
        0 => 10u64.pow(magnitude),
        digits => length - length % 10u64.pow((magnitude + 1).saturating_sub(digits)),
    }
}

impl WaitTable {
    pub fn new(limit: usize) -> Self {
        let (singles, groups, merged) = Default::default();
        Self {
            singles,
            min_single_length: 0,
            groups,
            limit,
            slice_length: FIRST_SLICE_NANOSECONDS,
            digits: 2,
            merged,
        }
    }

    pub fn add(&mut self, wait: Wait) {
        self.singles.push(wait);
    }

    fn add_to_group(&mut self, key: GroupKey, more: Group) {
        let cpu = key.cpu.filter(|_| !self.merged.cpus);
        let (start, length) =
            (key.start - key.start % self.slice_length, round_down(key.length, self.digits));
        let group = self.groups.entry(GroupKey { cpu, start, length, ..key }).or_default();
        *group = Group {
            value: group.value + more.value,
            count: group.count + more.count,
            longest: group.longest.max(more.longest),
        };
    }

    fn regroup(&mut self, mut change: impl FnMut(&mut GroupKey)) {
        for (mut key, group) in std::mem::take(&mut self.groups) {
            change(&mut key);
            self.add_to_group(key, group);
        }
    }

    /// Adds up the waits that get no row of their own. `start` is when the interval began.
    fn group_short_waits(&mut self, start: u64) {
        let max_singles = self.limit / 4;
        let exact = self.singles.iter().filter(|wait| !wait.is_sampled).map(Wait::length);
        let is_long = |length: &u64| *length >= self.min_single_length;
        if exact.clone().filter(is_long).count() > max_singles {
            let mut lengths = Vec::from_iter(exact);
            self.min_single_length =
                1 + *lengths.select_nth_unstable_by(max_singles / 2, |a, b| b.cmp(a)).1;
            self.merged.waits |= self.min_single_length > LONG_WAIT;
        }
        let min_length = self.min_single_length;
        for wait in Vec::from_iter(
            self.singles.extract_if(.., |wait| wait.is_sampled || wait.length() < min_length),
        ) {
            let (length, value) = (wait.length(), wait.value);
            let start = wait.counted_from.midpoint(wait.span.end).saturating_sub(start);
            let key = GroupKey {
                stack: wait.stack,
                task: wait.task,
                cpu: Some(wait.cpu),
                waker: wait.cause,
                start,
                length,
            };
            self.add_to_group(
                key,
                Group {
                    value,
                    count: if wait.is_sampled { value as f64 / length as f64 } else { 1.0 },
                    longest: length,
                },
            );
        }
    }

    /// Keeps the groups within their limit by merging slices, then CPUs, then lengths, then threads.
    pub fn enforce_limit(&mut self, start: u64, mut fold: impl FnMut(Id<Task>) -> Id<Task>) {
        if self.singles.len() > self.limit / 4 || self.min_single_length > 0 {
            holders::find(&mut self.singles, |_| false);
        }
        self.group_short_waits(start);
        if self.groups.len() <= self.limit {
            return;
        }
        let (low, last) =
            (self.limit * 3 / 4, self.groups.keys().map(|key| key.start).max().unwrap_or(0));
        while self.groups.len() > low {
            if last / self.slice_length >= 2 * MIN_SLICES {
                (self.slice_length, self.merged.slices) = (2 * self.slice_length, true);
            } else if !self.merged.cpus {
                self.merged.cpus = true;
            } else if self.digits > 0 {
                (self.digits, self.merged.waits) = (self.digits - 1, true);
            } else {
                let before = self.groups.len();
                self.renumber_groups(&mut fold);
                self.merged.threads |= self.groups.len() < before;
                break;
            }
            self.regroup(|_| {});
        }
        // The remaining groups have distinct stacks, which are never merged, so the limit has to grow.
        self.limit = self.limit.max(self.groups.len() * 4 / 3);
    }

    fn renumber_groups(&mut self, mut renumber: impl FnMut(Id<Task>) -> Id<Task>) {
        self.regroup(|GroupKey { task, waker, .. }| {
            waker
                .iter_mut()
                .flat_map(|waker| &mut waker.task)
                .chain([task])
                .for_each(|task| *task = renumber(*task))
        });
    }

    pub fn renumber_tasks(&mut self, mut renumber: impl FnMut(Id<Task>) -> Id<Task>) {
        self.singles.iter_mut().flat_map(Wait::tasks).for_each(|task| *task = renumber(*task));
        self.renumber_groups(renumber);
    }

    pub fn finish<'a>(
        mut self,
        start: u64,
        profile: &mut Profile,
        stack: impl Fn(Id<Stack>) -> &'a Stack,
    ) -> MergedDetail {
        let mut known = FxHashMap::default();
        let is_queued = |id| {
            stack(id).frames.iter().any(|location| holders::is_in_lock_function(profile, *location))
        };
        let mut is_queued = |id| *known.entry(id).or_insert_with(|| is_queued(id));
        holders::find(&mut self.singles, &mut is_queued);
        timeouts::join_in_lock_functions(&mut self.singles, &stack, is_queued);
        self.group_short_waits(start);
        let duration = profile.recording.duration_nanoseconds;
        let mut add = |GroupKey { stack, task, cpu, .. }, slice, value, waits| {
            let (values, waits) =
                (Values::of(SampleType::OffCpu, value), Some(profile.waits.push(waits)));
            profile.rows.push(Row { stack, task, cpu, slice, samples: 0, values, waits });
        };
        for wait in self.singles {
            // A wait that ended while the last interval's open ones were being read comes whole in this one.
            let from = wait.counted_from.max(start).min(wait.span.end);
            let slice = Slice { start: from.saturating_sub(start), length: wait.span.end - from };
            let single = Some(SingleWait { before_slice: from - wait.span.start, ..wait.extent });
            let key = GroupKey {
                stack: wait.stack,
                task: wait.task,
                cpu: Some(wait.cpu),
                waker: None,
                start: 0,
                length: 0,
            };
            add(
                key,
                slice,
                wait.value,
                Waits { count: 1, longest: wait.length(), single, waker: wait.cause },
            );
        }
        for (key, Group { value, count, longest }) in self.groups {
            let slice = Slice {
                start: key.start,
                length: self.slice_length.min(duration.saturating_sub(key.start).max(1)),
            };
            add(
                key,
                slice,
                value,
                Waits { count: count.round() as u64, longest, single: None, waker: key.waker },
            );
        }
        self.merged
    }
}
