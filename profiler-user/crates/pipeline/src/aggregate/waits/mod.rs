//! Turns the samples of waits and of their wakers into rows.
//!
//! They arrive in any order, and are put back into that of their times. Each sleep then gets its waker, `timeouts`
//! joins the parts of a wait for a lock, `table` keeps the waits within a budget, and `holders` finds who held each lock.

mod holders;
mod table;
#[cfg(test)]
mod tests;
mod timeouts;

use std::ops::Range;

use bpfprof_profile::rows::MergedDetail;
use bpfprof_profile::{Blocked, Id, Profile, SingleWait, Stack, Task, Waker};
use profiler_ebpf::abi::{LONG_WAIT, wait_choice, wait_flag};
use rustc_hash::FxHashMap;

use crate::SampledWait;
use table::WaitTable;
use timeouts::TimedOutWaits;

/// A waker is forgotten if the thread that it woke has not run within this time, since its sample was then lost.
const WAKER_TIMEOUT_NANOSECONDS: u64 = 10_000_000_000;

#[derive(Clone, Debug)]
struct Wait {
    /// This has the state.
    stack: Id<Stack>,
    task: Id<Task>,
    /// The pid and the tid.
    ids: [u32; 2],
    cpu: u32,
    /// From when the wait began to when it ended, as far as the recording knows, on the clock of the samples.
    span: Range<u64>,
    /// The start of the part of `span` that no other sample has had, and the time that this one stands for.
    counted_from: u64,
    value: u64,
    is_sampled: bool,
    extent: SingleWait,
    /// The word that the thread slept on, or 0. A condition variable has two futexes in one word.
    futex_word: u64,
    /// The thread's time on the CPU before the wait.
    time_on_cpu: u64,
    woken_by: Option<WakerThread>,
    /// This is `woken_by`, unless that thread only handed a lock on.
    cause: Option<Waker>,
}

#[derive(Clone, Copy, Debug)]
struct WakerThread {
    waker: Waker,
    tid: u32,
}

impl Wait {
    fn length(&self) -> u64 {
        self.span.end - self.span.start
    }

    fn tasks(&mut self) -> impl Iterator<Item = &mut Id<Task>> {
        let wakers =
            self.woken_by.iter_mut().map(|thread| &mut thread.waker).chain(&mut self.cause);
        wakers.flat_map(|waker| &mut waker.task).chain([&mut self.task])
    }
}

enum Arrival {
    /// A sleep, and when it was woken.
    Sleep(Wait, u64),
    /// The tid that was woken, and by whom.
    Waker(u32, WakerThread),
}

pub struct WaitAggregator {
    arrivals: Vec<(u64, Arrival)>,
    /// For each tid, when it was last woken and by whom, until its sleep has arrived.
    wakers: FxHashMap<u32, (u64, WakerThread)>,
    timed_out: TimedOutWaits,
    table: WaitTable,
}

impl WaitAggregator {
    pub fn new(max_rows: usize) -> Self {
        let (arrivals, wakers, timed_out) = Default::default();
        Self { arrivals, wakers, timed_out, table: WaitTable::new(max_rows) }
    }

    pub fn add_waker(&mut self, wait: &SampledWait, waker: Waker, tid: u32) {
        self.arrivals
            .push((wait.record.woken, Arrival::Waker(wait.record.tid, WakerThread { waker, tid })));
    }

    /// Adds the waits of one time off the CPU. `stack_in` returns the thread's stack with a state.
    pub fn add(
        &mut self,
        sampled: &SampledWait,
        (task, pid): (Id<Task>, u32),
        mut stack_in: impl FnMut(Blocked) -> Id<Stack>,
    ) {
        let SampledWait { record, range, .. } = sampled;
        let (start, end) =
            (record.switched_out, if sampled.is_open() { u64::MAX } else { record.switched_in });
        let woken = if record.woken == 0 { end } else { record.woken.clamp(start, end) };
        // The kernel does not say when the throttling was. An open wait's lasts until now.
        let unthrottled = if sampled.is_open() && record.throttled > 0 {
            end
        } else {
            woken.saturating_add(record.throttled).min(end)
        };
        let asleep = if record.has(wait_flag::UNINTERRUPTIBLE) {
            Blocked::Uninterruptible
        } else {
            Blocked::Sleeping
        };
        let spans = [
            (asleep, start..woken),
            (Blocked::Throttled, woken..unthrottled),
            (Blocked::Runnable, unthrottled..end),
        ];
        for (state, span) in spans {
            let choice = if sampled.is_open() {
                wait_choice::EXACT
            } else {
                record.choices[usize::from(!state.is_asleep())]
            };
            let counted = span.start.max(range.start)..span.end.min(range.end);
            if choice == wait_choice::SKIPPED || counted.is_empty() {
                continue;
            }
            let is_sampled = choice == wait_choice::SAMPLED;
            let began_earlier = span.start == start && record.has(wait_flag::BEGAN_EARLIER);
            let wait = Wait {
                stack: stack_in(state),
                task,
                ids: [pid, record.tid],
                cpu: record.cpu as u32,
                span: span.start..counted.end,
                counted_from: counted.start,
                value: if is_sampled { LONG_WAIT } else { counted.end - counted.start },
                is_sampled,
                extent: SingleWait {
                    before_slice: 0,
                    began_earlier,
                    is_unfinished: counted.end < span.end,
                },
                futex_word: if state.is_asleep() && !sampled.is_open() {
                    record.futex & !7
                } else {
                    0
                },
                time_on_cpu: record.time_on_cpu,
                woken_by: None,
                cause: None,
            };
            match state.is_asleep() {
                true => self.arrivals.push((range.end, Arrival::Sleep(wait, record.woken))),
                false => self.table.add(wait),
            }
        }
    }

    /// Every sample from before `complete_until` has been added.
    fn join(&mut self, complete_until: u64) {
        self.arrivals.sort_by_key(|(time, arrival)| (*time, matches!(arrival, Arrival::Sleep(..))));
        let ready = self.arrivals.partition_point(|(time, _)| *time < complete_until);
        for (time, arrival) in self.arrivals.drain(..ready) {
            match arrival {
                Arrival::Waker(tid, waker) => drop(self.wakers.insert(tid, (time, waker))),
                Arrival::Sleep(mut wait, woken) => {
                    let waker = self
                        .wakers
                        .remove(&wait.ids[1])
                        .filter(|(time, _)| *time == woken && !wait.extent.is_unfinished);
                    wait.woken_by = waker.map(|(_, waker)| waker);
                    wait.cause = wait.woken_by.map(|thread| thread.waker);
                    self.timed_out.pass(wait, |wait| self.table.add(wait));
                }
            }
        }
        self.wakers.retain(|_, (time, _)| {
            complete_until.saturating_sub(*time) < WAKER_TIMEOUT_NANOSECONDS
        });
        self.timed_out.release(complete_until, |wait| self.table.add(wait));
    }

    /// `start` is when the interval began, and `fold` gives the task that a thread which has ended may be folded into.
    pub fn compact(
        &mut self,
        complete_until: u64,
        start: u64,
        fold: impl FnMut(Id<Task>) -> Id<Task>,
    ) {
        self.join(complete_until);
        self.table.enforce_limit(start, fold);
    }

    /// Gives every task that is in use the id that `renumber` returns for it.
    pub fn renumber_tasks(&mut self, mut renumber: impl FnMut(Id<Task>) -> Id<Task>) {
        let mut wakers = Vec::from_iter(self.wakers.values_mut().map(|(_, waker)| waker));
        let mut waits = Vec::from_iter(self.timed_out.waits());
        for (_, arrival) in &mut self.arrivals {
            match arrival {
                Arrival::Sleep(wait, _) => waits.push(wait),
                Arrival::Waker(_, waker) => wakers.push(waker),
            }
        }
        let of_wakers = wakers.into_iter().flat_map(|thread| &mut thread.waker.task);
        waits
            .into_iter()
            .flat_map(Wait::tasks)
            .chain(of_wakers)
            .for_each(|task| *task = renumber(*task));
        self.table.renumber_tasks(renumber);
    }

    /// Adds the rows to a profile that has its locations and its duration. `stack` looks a stack up.
    pub fn finish<'a>(
        mut self,
        start: u64,
        profile: &mut Profile,
        stack: impl Fn(Id<Stack>) -> &'a Stack,
    ) -> MergedDetail {
        self.join(u64::MAX);
        self.table.finish(start, profile, stack)
    }
}
