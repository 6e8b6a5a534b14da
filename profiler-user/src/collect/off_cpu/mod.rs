//! Joins the stacks of threads that left the CPU to how long they stayed off it.
//!
//! While a thread lives, its rows are estimates from the switches that were walked. Once it has
//! ended, they are scaled to its exact totals and nothing else of it is kept.

use bpfprof_profile::rows::{Key, Rows};
use bpfprof_profile::{Id, Row, SampleType, Slice, Stack, Task, Values};
use profiler_ebpf::wire::{self, kind, place};
use rustc_hash::FxHashMap;

/// Where a thread's other places share one total, their estimates are stretched by at most this much
/// to reach it. A larger gap is some long switch that was not walked, and may belong to none of them.
const MAX_STRETCH: f64 = 1.25;
/// Ended threads are settled in batches of this many, or of a sixteenth of all threads.
const BATCH: usize = 256;

/// A thread, a place, and 0 for sleeping or 1 for waiting.
type Origin = (u32, usize, usize);

/// One switch whose stack was walked.
struct Switch {
    /// When the thread left the CPU, could run again, and came back.
    times: [u64; 3],
    weight: u32,
    place: u32,
}

enum Half {
    /// For sleeping, and for waiting.
    Stack([Key; 2]),
    Times(Switch),
}

/// One of the threads that have had an id.
struct Life {
    serial: u64,
    totals: [[u64; 2]; place::COUNT],
    /// When it last left the CPU.
    left: u64,
    /// When we learned that it had ended.
    ended: Option<u64>,
}

#[derive(Default)]
struct Thread {
    lives: Vec<Life>,
    /// By the time that it left. Either half may come first.
    unmatched: FxHashMap<u64, Half>,
    /// Its keys for time that no stack accounts for.
    unknown: Option<[Key; 2]>,
}

pub struct OffCpu {
    threads: FxHashMap<u32, Thread>,
    origins: FxHashMap<(Id<Stack>, Id<Task>), Origin>,
    pub estimates: Rows,
    /// The rows of the threads that have ended, in nanoseconds.
    pub settled: Rows,
    /// How many threads have ended since the last batch.
    ended: usize,
    /// How many threads were left after the last search for those that ended unreported.
    threads_at_search: usize,
}

impl Thread {
    /// `counted_until` is the time before which every stack has come.
    fn has_ended(&self, counted_until: u64) -> bool {
        let left = self.lives.iter().map(|life| life.left).max();
        self.lives.iter().all(|life| life.ended.is_some_and(|time| time < counted_until))
            // A later stack is that of a new thread with the same id.
            && left.is_some_and(|left| self.unmatched.keys().all(|time| *time <= left))
    }

    /// Drops the halves whose other half was lost. Only its last switch can still be under way.
    fn drop_unmatched(&mut self, counted_until: u64) {
        let last = self.unmatched.keys().copied().filter(|time| *time < counted_until).max();
        self.unmatched.retain(|time, half| {
            *time >= counted_until || Some(*time) == last && matches!(half, Half::Stack(_))
        });
    }
}

impl OffCpu {
    pub fn new(max_rows: usize) -> Self {
        let (threads, origins) = Default::default();
        let [estimates, settled] = [(); 2].map(|()| Rows::of(SampleType::OffCpu, max_rows));
        Self { threads, origins, estimates, settled, ended: 0, threads_at_search: 0 }
    }

    /// `start` is the recording's.
    pub fn add_stack(
        &mut self,
        tid: u32,
        time: u64,
        keys: [Key; 2],
        unknown: [Key; 2],
        start: u64,
    ) {
        let thread = self.threads.entry(tid).or_default();
        thread.unknown = Some(unknown);
        match thread.unmatched.remove(&time) {
            Some(Half::Times(switch)) => self.add(tid, keys, &switch, start),
            _ => drop(thread.unmatched.insert(time, Half::Stack(keys))),
        }
    }

    pub fn add_times(&mut self, blocked: &wire::Blocked, start: u64, now: impl Fn() -> u64) {
        let &wire::Blocked { tid, serial, times, weight, place, totals, .. } = blocked;
        let thread = self.threads.entry(tid).or_default();
        let index =
            thread.lives.iter().position(|life| life.serial == serial).unwrap_or_else(|| {
                thread.lives.reserve_exact(1);
                thread.lives.push(Life { serial, totals, left: 0, ended: None });
                thread.lives.len() - 1
            });
        let life = &mut thread.lives[index];
        (life.totals, life.left) = (life.totals.max(totals), life.left.max(times[0]));
        if blocked.kind == u32::from(kind::THREAD_EXIT) {
            life.ended = Some(now());
            self.ended += 1;
        }
        if weight != 0 {
            let switch = Switch { times, weight, place };
            match thread.unmatched.remove(&times[0]) {
                Some(Half::Stack(keys)) => self.add(tid, keys, &switch, start),
                _ => drop(thread.unmatched.insert(times[0], Half::Times(switch))),
            }
        }
    }

    fn add(&mut self, tid: u32, [sleeping, waiting]: [Key; 2], switch: &Switch, start: u64) {
        let [left, woken, back] = switch.times.map(|time| time.saturating_sub(start));
        for (why, key) in [sleeping, waiting].iter().enumerate() {
            self.origins.insert((key.stack, key.task), (tid, switch.place as usize, why));
        }
        self.estimates.add_stretch(sleeping, left..woken, switch.weight.into());
        self.estimates.add_stretch(waiting, woken..back, switch.weight.into());
        self.estimates.shed(|task| task);
    }

    pub fn has_many_ended(&self) -> bool {
        self.ended >= BATCH.max(self.threads.len() / 16)
    }

    /// A thread's last record can be lost. Once threads have doubled, this asks after each of them.
    pub fn notice_exits(&mut self, now: u64, exists: impl Fn(u32) -> bool) {
        self.threads_at_search = self.threads_at_search.min(self.threads.len());
        if self.threads.len() < 2 * self.threads_at_search + BATCH {
            return;
        }
        self.threads_at_search = self.threads.len();
        for (_, thread) in self.threads.iter_mut().filter(|(tid, _)| !exists(**tid)) {
            let left = thread.unmatched.keys().copied().max().unwrap_or(0);
            thread.lives.push(Life { serial: 0, totals: <_>::default(), left, ended: None });
            thread.lives.iter_mut().for_each(|life| life.ended = life.ended.or(Some(now)));
        }
    }

    /// Settles the threads that have ended. Every stack from before `counted_until` has come.
    pub fn settle(&mut self, counted_until: u64, start: u64) {
        self.ended = 0;
        let ended = self.threads.extract_if(|_, thread| thread.has_ended(counted_until));
        let ended = FxHashMap::from_iter(ended);
        self.threads.values_mut().for_each(|thread| thread.drop_unmatched(counted_until));
        if ended.is_empty() {
            return;
        }
        let origins =
            FxHashMap::from_iter(self.origins.extract_if(|_, it| ended.contains_key(&it.0)));
        let estimates = self.estimates.take(|stack, task| origins.contains_key(&(stack, task)));
        self.settled.merge_as_much_as(&self.estimates);
        let last_switch = |thread: &Thread| {
            let left = thread.lives.iter().map(|life| life.left).max().unwrap_or(0);
            Slice { start: left.saturating_sub(start), length: 0 }
        };
        for Row { stack, task, cpu, slice, values, .. } in
            scale(estimates, &origins, &ended, last_switch)
        {
            self.settled.add(Key { stack, task, cpu }, slice.start, values[SampleType::OffCpu]);
        }
    }

    /// Gives every task that is in use the id that `renumber` returns for it.
    pub fn renumber_tasks(&mut self, mut renumber: impl FnMut(Id<Task>) -> Id<Task>) {
        self.estimates.renumber_tasks(&mut renumber);
        self.settled.renumber_tasks(&mut renumber);
        let origins = std::mem::take(&mut self.origins).into_iter();
        self.origins =
            origins.map(|((stack, task), origin)| ((stack, renumber(task)), origin)).collect();
        for thread in self.threads.values_mut() {
            let stacks = thread.unmatched.values_mut().filter_map(|half| match half {
                Half::Stack(keys) => Some(keys),
                Half::Times(_) => None,
            });
            stacks
                .chain(&mut thread.unknown)
                .flatten()
                .for_each(|key| key.task = renumber(key.task));
        }
    }

    pub fn finish(self, duration: u64) -> Vec<Row> {
        let throughout = |_: &Thread| Slice { start: 0, length: duration };
        let mut rows =
            scale(self.estimates.finish(duration), &self.origins, &self.threads, throughout);
        rows.extend(self.settled.finish(duration));
        rows
    }
}

/// Turns the estimates of `threads` into times that add up to their exact totals. What no stack
/// accounts for goes into the slice that `slice_of_unknown` gives.
fn scale(
    mut rows: Vec<Row>,
    origins: &FxHashMap<(Id<Stack>, Id<Task>), Origin>,
    threads: &FxHashMap<u32, Thread>,
    slice_of_unknown: impl Fn(&Thread) -> Slice,
) -> Vec<Row> {
    let origin = |row: &Row| origins[&(row.stack, row.task)];
    // For each origin: the estimate, the exact total, and what its rows come to.
    let mut sums = FxHashMap::<_, [u64; 3]>::default();
    rows.iter()
        .for_each(|row| sums.entry(origin(row)).or_default()[0] += row.values[SampleType::OffCpu]);
    for (tid, life) in threads.iter().flat_map(|(tid, it)| std::iter::repeat(*tid).zip(&it.lives)) {
        for (index, total) in life.totals.as_flattened().iter().enumerate().filter(|it| *it.1 > 0) {
            sums.entry((tid, index / 2, index % 2)).or_default()[1] += total;
        }
    }
    for row in &mut rows {
        let [estimate, exact, given] = sums.entry(origin(row)).or_default();
        let most = if origin(row).1 == place::OTHERS { MAX_STRETCH } else { f64::MAX };
        let off_cpu = (row.values[SampleType::OffCpu] as f64
            * (*exact as f64 / *estimate as f64).min(most)) as u64;
        (*given, row.values[SampleType::OffCpu]) = (*given + off_cpu, off_cpu);
    }
    for ((tid, _, why), [_, exact, given]) in sums {
        let thread = &threads[&tid];
        // Less than this is rounding.
        if let (Some(keys), off_cpu @ 1000..) = (thread.unknown, exact.saturating_sub(given)) {
            let (Key { stack, task, cpu }, slice) = (keys[why], slice_of_unknown(thread));
            rows.push(Row {
                stack,
                task,
                cpu,
                slice,
                samples: 0,
                values: Values::of(SampleType::OffCpu, off_cpu),
            });
        }
    }
    rows.retain(|row| row.values[SampleType::OffCpu] > 0);
    rows
}

#[cfg(test)]
mod tests;
