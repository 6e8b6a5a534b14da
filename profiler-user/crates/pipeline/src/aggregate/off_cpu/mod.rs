//! Joins the stack from which a thread left the CPU to the time for which it stayed off.
//!
//! The BPF program times every context switch, and walks the stacks of only some. While a thread
//! lives, its rows are estimates from the switches that were walked. When it exits, they are scaled
//! to its exact totals, and nothing else of the thread is kept.

use bpfprof_profile::rows::{RowKey, Rows};
use bpfprof_profile::{Id, Row, SampleType, Slice, Stack, Task, Values};
use profiler_ebpf::abi::{OffCpuRecord, blocking_site, record_kind};
use rustc_hash::FxHashMap;

/// The estimates of the blocking sites that share the overflow slot are scaled up by at most this
/// factor. A larger gap is some long switch that was not walked, which may belong to none of them.
const MAX_OVERFLOW_SCALE: f64 = 1.25;
/// Threads that have exited are settled in batches of this many, or of a sixteenth of all threads.
const BATCH_THREADS: usize = 256;
/// Less unexplained time than this is an error of rounding.
const MIN_UNEXPLAINED_NANOSECONDS: u64 = 1000;

/// The keys of two rows: one for time asleep, and one for time waiting for a CPU.
type StateKeys = [RowKey; 2];

/// Identifies one of the exact totals that the BPF program keeps.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct TotalKey {
    tid: u32,
    site: usize,
    /// An index into [`StateKeys`].
    state: usize,
}

/// The times of one context switch whose stack was walked.
struct Switch {
    /// When the thread left the CPU, became runnable, and ran again.
    times: [u64; 3],
    weight: u32,
    site: u32,
}

/// The part of a context switch that has arrived first.
enum Unmatched {
    Stack(StateKeys),
    Times(Switch),
}

/// One thread's exact time off the CPU. A tid can be reused, so `tracked_since` tells its threads apart.
struct ThreadTotals {
    tracked_since: u64,
    totals: [[u64; 2]; blocking_site::COUNT],
    last_switched_out: u64,
    /// When we learned that the thread had exited.
    exited: Option<u64>,
}

/// All that is kept for one tid.
#[derive(Default)]
struct TidState {
    threads: Vec<ThreadTotals>,
    /// The key is the time at which the thread left the CPU.
    unmatched: FxHashMap<u64, Unmatched>,
    /// The rows for time that no walked stack accounts for.
    unexplained: Option<StateKeys>,
}

impl TidState {
    fn last_switched_out(&self) -> Option<u64> {
        self.threads.iter().map(|thread| thread.last_switched_out).max()
    }

    /// Every stack from before `complete_until` has arrived.
    fn has_exited(&self, complete_until: u64) -> bool {
        self.threads.iter().all(|thread| thread.exited.is_some_and(|time| time < complete_until))
            // A later stack is that of a new thread with the same tid.
            && self.last_switched_out().is_some_and(|last| self.unmatched.keys().all(|time| *time <= last))
    }

    /// Drops the stacks and times whose other part was lost. Only the thread's last switch can still
    /// be waiting for its times.
    fn drop_unmatched(&mut self, complete_until: u64) {
        let last = self.unmatched.keys().copied().filter(|time| *time < complete_until).max();
        self.unmatched.retain(|time, part| {
            *time >= complete_until || Some(*time) == last && matches!(part, Unmatched::Stack(_))
        });
    }
}

pub struct OffCpuJoiner {
    tids: FxHashMap<u32, TidState>,
    /// The total that the estimates of each stack and task are scaled to.
    total_keys: FxHashMap<(Id<Stack>, Id<Task>), TotalKey>,
    /// The rows of the threads that have not been settled.
    pub estimates: Rows,
    exited_since_settling: usize,
    /// How many tids were left after the last call of [`Self::find_exited`].
    tids_at_last_search: usize,
}

impl OffCpuJoiner {
    pub fn new(max_rows: usize) -> Self {
        let (tids, total_keys) = Default::default();
        let estimates = Rows::of(SampleType::OffCpu, max_rows);
        Self { tids, total_keys, estimates, exited_since_settling: 0, tids_at_last_search: 0 }
    }

    /// Takes the stack of the switch at `time`. `start` is when the recording began.
    pub fn add_stack(
        &mut self,
        tid: u32,
        time: u64,
        keys: StateKeys,
        unexplained: StateKeys,
        start: u64,
    ) {
        let state = self.tids.entry(tid).or_default();
        state.unexplained = Some(unexplained);
        match state.unmatched.remove(&time) {
            Some(Unmatched::Times(switch)) => self.add_switch(tid, keys, &switch, start),
            _ => drop(state.unmatched.insert(time, Unmatched::Stack(keys))),
        }
    }

    pub fn add_times(&mut self, record: &OffCpuRecord, start: u64, now: u64) {
        let &OffCpuRecord { tid, tracked_since, switched_out, weight, site, totals, .. } = record;
        let state = self.tids.entry(tid).or_default();
        let known = state.threads.iter().position(|thread| thread.tracked_since == tracked_since);
        let index = known.unwrap_or_else(|| {
            state.threads.reserve_exact(1);
            state.threads.push(ThreadTotals {
                tracked_since,
                totals,
                last_switched_out: 0,
                exited: None,
            });
            state.threads.len() - 1
        });
        // Records come from several CPUs in any order, and totals only grow.
        let thread = &mut state.threads[index];
        thread.totals = thread.totals.max(totals);
        thread.last_switched_out = thread.last_switched_out.max(switched_out);
        if record.kind == u32::from(record_kind::THREAD_EXIT) {
            thread.exited = Some(now);
            self.exited_since_settling += 1;
        }
        if weight != 0 {
            let switch =
                Switch { times: [switched_out, record.woken, record.switched_in], weight, site };
            match state.unmatched.remove(&switched_out) {
                Some(Unmatched::Stack(keys)) => self.add_switch(tid, keys, &switch, start),
                _ => drop(state.unmatched.insert(switched_out, Unmatched::Times(switch))),
            }
        }
    }

    fn add_switch(&mut self, tid: u32, keys: StateKeys, switch: &Switch, start: u64) {
        let times = switch.times.map(|time| time.saturating_sub(start));
        // A sleep that is over before the thread leaves its CPU is a preemption with the stack of that sleep. It
        // has no time asleep, and must not take the stack away from its blocking site.
        let is_preempted = switch.site as usize == blocking_site::PREEMPTED;
        for (state, key) in keys.into_iter().enumerate().skip(is_preempted.into()) {
            let total_key = TotalKey { tid, site: switch.site as usize, state };
            let known = self.total_keys.entry((key.stack, key.task)).or_insert(total_key);
            if !is_preempted {
                *known = total_key;
            }
            self.estimates.add_span(key, times[state]..times[state + 1], switch.weight.into());
        }
        self.estimates.enforce_limit(|task| task);
    }

    pub fn has_many_exited(&self) -> bool {
        self.exited_since_settling >= BATCH_THREADS.max(self.tids.len() / 16)
    }

    /// A thread's exit record can be lost. So each time that the number of tids has doubled, this
    /// checks whether each of them still exists.
    pub fn find_exited(&mut self, now: u64, exists: impl Fn(u32) -> bool) {
        self.tids_at_last_search = self.tids_at_last_search.min(self.tids.len());
        if self.tids.len() < 2 * self.tids_at_last_search + BATCH_THREADS {
            return;
        }
        self.tids_at_last_search = self.tids.len();
        for (_, state) in self.tids.iter_mut().filter(|(tid, _)| !exists(**tid)) {
            let last_switched_out = state.unmatched.keys().copied().max().unwrap_or(0);
            state.threads.push(ThreadTotals {
                tracked_since: 0,
                totals: Default::default(),
                last_switched_out,
                exited: None,
            });
            state.threads.iter_mut().for_each(|thread| thread.exited = thread.exited.or(Some(now)));
        }
    }

    /// Moves the time of the threads that have exited into `settled`. Every stack from before
    /// `complete_until` has arrived.
    pub fn settle_exited(&mut self, complete_until: u64, start: u64, settled: &mut Rows) {
        self.exited_since_settling = 0;
        let exited =
            FxHashMap::from_iter(self.tids.extract_if(|_, state| state.has_exited(complete_until)));
        self.tids.values_mut().for_each(|state| state.drop_unmatched(complete_until));
        if exited.is_empty() {
            return;
        }
        let total_keys = FxHashMap::from_iter(
            self.total_keys.extract_if(|_, key| exited.contains_key(&key.tid)),
        );
        let estimates = self.estimates.take(|stack, task| total_keys.contains_key(&(stack, task)));
        settled.coarsen_like(&self.estimates);
        let at_last_switch = |state: &TidState| Slice {
            start: state.last_switched_out().unwrap_or(0).saturating_sub(start),
            length: 0,
        };
        for Row { stack, task, cpu, slice, values, .. } in
            scale(estimates, &total_keys, &exited, at_last_switch)
        {
            settled.add(RowKey { stack, task, cpu }, slice.start, values[SampleType::OffCpu]);
        }
    }

    /// Gives every task that is in use the id that `renumber` returns for it.
    pub fn renumber_tasks(&mut self, mut renumber: impl FnMut(Id<Task>) -> Id<Task>) {
        self.estimates.renumber_tasks(&mut renumber);
        let total_keys = std::mem::take(&mut self.total_keys).into_iter();
        self.total_keys =
            total_keys.map(|((stack, task), key)| ((stack, renumber(task)), key)).collect();
        for state in self.tids.values_mut() {
            let stacks = state.unmatched.values_mut().filter_map(|part| match part {
                Unmatched::Stack(keys) => Some(keys),
                Unmatched::Times(_) => None,
            });
            stacks
                .chain(&mut state.unexplained)
                .flatten()
                .for_each(|key| key.task = renumber(key.task));
        }
    }

    /// Returns the rows of the threads that have not been settled.
    pub fn finish(self, duration: u64) -> Vec<Row> {
        let throughout = |_: &TidState| Slice { start: 0, length: duration };
        scale(self.estimates.finish(duration), &self.total_keys, &self.tids, throughout)
    }
}

/// The nanoseconds of one [`TotalKey`].
#[derive(Default)]
struct Sums {
    estimated: u64,
    exact: u64,
    /// What the rows add up to after scaling.
    scaled: u64,
}

/// Scales the estimates of `tids` so that they add up to the exact totals. Time that no stack
/// accounts for goes into a new row, in the slice that `unexplained_slice` gives.
fn scale(
    mut rows: Vec<Row>,
    total_keys: &FxHashMap<(Id<Stack>, Id<Task>), TotalKey>,
    tids: &FxHashMap<u32, TidState>,
    unexplained_slice: impl Fn(&TidState) -> Slice,
) -> Vec<Row> {
    let key_of = |row: &Row| total_keys[&(row.stack, row.task)];
    let mut sums = FxHashMap::<TotalKey, Sums>::default();
    for row in &rows {
        sums.entry(key_of(row)).or_default().estimated += row.values[SampleType::OffCpu];
    }
    for (&tid, thread) in
        tids.iter().flat_map(|(tid, state)| std::iter::repeat(tid).zip(&state.threads))
    {
        for (index, total) in
            thread.totals.as_flattened().iter().enumerate().filter(|(_, total)| **total > 0)
        {
            sums.entry(TotalKey { tid, site: index / 2, state: index % 2 }).or_default().exact +=
                total;
        }
    }
    for row in &mut rows {
        let (key, value) = (key_of(row), &mut row.values[SampleType::OffCpu]);
        let sums = sums.entry(key).or_default();
        let max_scale =
            if key.site == blocking_site::OVERFLOW { MAX_OVERFLOW_SCALE } else { f64::MAX };
        *value =
            (*value as f64 * (sums.exact as f64 / sums.estimated as f64).min(max_scale)) as u64;
        sums.scaled += *value;
    }
    for (key, sums) in sums {
        let (state, unexplained) = (&tids[&key.tid], sums.exact.saturating_sub(sums.scaled));
        if let Some(keys) = state.unexplained.filter(|_| unexplained >= MIN_UNEXPLAINED_NANOSECONDS)
        {
            let (RowKey { stack, task, cpu }, slice) = (keys[key.state], unexplained_slice(state));
            let values = Values::of(SampleType::OffCpu, unexplained);
            rows.push(Row { stack, task, cpu, slice, samples: 0, values });
        }
    }
    rows.retain(|row| row.values[SampleType::OffCpu] > 0);
    rows
}

#[cfg(test)]
mod tests;
