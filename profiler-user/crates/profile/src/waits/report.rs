//! Adds waits up by the place at which they block, and finds the longest.

use std::cmp::Reverse;
use std::rc::Rc;

use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::call_chain::call_chain;
use super::{Blocked, SingleWait, Waker};
use crate::view::{Group, ViewOptions};
use crate::{Id, Profile, Row, SampleType, Stack, Task};

/// The kernel functions that end a sleep when its timeout is reached.
const TIMER_FUNCTIONS: [&str; 2] = ["hrtimer_wakeup", "process_timeout"];
/// Two intervals of a recording agree on when a wait began to within this many nanoseconds.
const CLOCK_TOLERANCE: u64 = 10_000_000;

/// The names of a stack's frames, from the call that blocked or woke outwards.
pub type CallChain = Rc<[String]>;

/// The waits that have one stack and one state.
pub struct Place {
    /// The process, or whatever else the view groups by.
    pub group: String,
    pub state: Blocked,
    pub stack: CallChain,
    /// The times are in nanoseconds.
    pub total: u64,
    pub count: u64,
    pub median: u64,
    pub percentile_99: u64,
    pub longest: u64,
    /// The name and the stack of each waker, with the time of the waits that it ended, the most first.
    pub wakers: Vec<((String, CallChain), u64)>,
}

pub struct ListedWait<'a> {
    /// An index into [`WaitReport::places`], or `None` for a thread that was blocked throughout.
    pub place: Option<usize>,
    /// In nanoseconds from the start of the profile, which an earlier interval's wait comes before.
    pub began: i64,
    pub length: u64,
    pub extent: SingleWait,
    pub task: &'a Task,
    pub state: Blocked,
    pub stack: CallChain,
    pub waker: Option<(Waker, CallChain)>,
}

pub struct WaitReport<'a> {
    /// The time of all waits, and of those that lasted from before the recording until after it. The latter have no places.
    pub total: u64,
    pub throughout: u64,
    /// The place with the most time comes first, and so does the longest wait. [Timed](Place::is_timed) places come last.
    pub places: Vec<Place>,
    pub waits: Vec<ListedWait<'a>>,
}

#[derive(Default)]
struct PlaceSums {
    total: u64,
    longest: u64,
    /// Each length, with the number of waits that had it.
    lengths: Vec<(u64, u64)>,
    wakers: IndexMap<(String, CallChain), u64, FxBuildHasher>,
}

impl<'a> WaitReport<'a> {
    pub fn of(profile: &'a Profile, options: &ViewOptions) -> Self {
        let (mut chains, mut sums) =
            (FxHashMap::default(), IndexMap::<_, PlaceSums, FxBuildHasher>::default());
        let mut chain = |id: Id<Stack>| -> CallChain {
            chains
                .entry(id)
                .or_insert_with(|| call_chain(profile, &profile.stacks[id], options))
                .clone()
        };
        let mut report = Self { total: 0, throughout: 0, places: Vec::new(), waits: Vec::new() };
        for (row, goes_on) in profile.rows.iter().zip(continued_rows(profile)) {
            let Some((state, waits)) = profile.stacks[row.stack].blocked.zip(profile.waits_of(row))
            else {
                continue;
            };
            let (value, task, stack) =
                (row.values[SampleType::OffCpu], &profile.tasks[row.task], chain(row.stack));
            let waker = waits.waker.map(|waker| (waker, chain(waker.stack)));
            let extent = goes_on.or(waits.single);
            report.total += value;
            let place = if extent.is_some_and(|extent| extent.began_earlier && extent.is_unfinished)
            {
                report.throughout += value;
                None
            } else {
                let groups = options.group_by.iter().filter(|group| **group != Group::Cpu);
                let group =
                    Vec::from_iter(groups.filter_map(|group| group.name(task, None))).join(" ");
                let entry = sums.entry((group, state, stack.clone()));
                let (index, sums) = (entry.index(), entry.or_default());
                (sums.total, sums.longest) = (sums.total + value, sums.longest.max(waits.longest));
                let length = if waits.single.is_some() {
                    waits.longest
                } else {
                    waits.longest.min(value / waits.count.max(1))
                };
                sums.lengths.extend(goes_on.is_none().then_some((length, waits.count)));
                if let Some((waker, stack)) = waker.clone() {
                    let name = match waker.task.map(|id| &profile.tasks[id]) {
                        Some(other) if ![0, task.pid].contains(&other.pid) => {
                            format!("{} of pid {}", other.thread, other.pid)
                        }
                        _ => waker.name(profile).to_owned(),
                    };
                    *sums.wakers.entry((name, stack)).or_default() += value;
                }
                Some(index)
            };
            if let Some(extent) = waits.single.filter(|_| goes_on.is_none()) {
                let (began, length) = (began(row, extent), waits.longest);
                report.waits.push(ListedWait {
                    place,
                    began,
                    length,
                    extent,
                    task,
                    state,
                    stack,
                    waker,
                });
            }
        }
        let mut places = Vec::from_iter(sums.into_iter().map(Place::of).enumerate());
        places.sort_by_key(|(_, place)| (place.is_timed(), Reverse(place.total)));
        let ranks = FxHashMap::from_iter(places.iter().map(|(index, _)| *index).zip(0..));
        report.waits.iter_mut().for_each(|wait| wait.place = wait.place.map(|index| ranks[&index]));
        report.waits.sort_by_key(|wait| Reverse(wait.length));
        Self { places: places.into_iter().map(|(_, place)| place).collect(), ..report }
    }
}

impl Place {
    /// Whether the threads' own timers end nearly all of these waits, which are then most likely meant.
    pub fn is_timed(&self) -> bool {
        let is_timer = |stack: &CallChain| {
            stack
                .first()
                .is_some_and(|name| TIMER_FUNCTIONS.iter().any(|timer| name.starts_with(timer)))
        };
        let others = self
            .wakers
            .iter()
            .filter(|((_, stack), _)| !is_timer(stack))
            .map(|(_, time)| time)
            .sum::<u64>();
        self.wakers.first().is_some_and(|((_, stack), _)| is_timer(stack))
            && others < self.total / 10
    }

    fn of(((group, state, stack), mut sums): ((String, Blocked, CallChain), PlaceSums)) -> Self {
        sums.lengths.sort_unstable();
        let count = sums.lengths.iter().fold(0u64, |sum, (_, count)| sum.saturating_add(*count));
        let [median, percentile_99] = [0.5, 0.99].map(|share| {
            let mut left = (count as f64 * share).ceil();
            let found = sums.lengths.iter().find(|(_, count)| {
                left -= *count as f64;
                left <= 0.0
            });
            found.map_or(sums.longest, |(length, _)| *length)
        });
        let mut wakers = Vec::from_iter(sums.wakers);
        wakers.sort_by_key(|(_, time)| Reverse(*time));
        Self {
            group,
            state,
            stack,
            total: sums.total,
            count,
            median,
            percentile_99,
            longest: sums.longest,
            wakers,
        }
    }
}

fn began(row: &Row, extent: SingleWait) -> i64 {
    (row.slice.start as i64).saturating_sub_unsigned(extent.before_slice)
}

/// A wait that spans merged intervals has a row in each. For every such row but the last, returns the last row's extent.
fn continued_rows(profile: &Profile) -> Vec<Option<SingleWait>> {
    let singles = profile.rows.iter().enumerate().filter_map(|(index, row)| {
        Some((profile.tasks[row.task].tid, row.slice.start, index, profile.waits_of(row)?.single?))
    });
    let (mut singles, mut continued) = (Vec::from_iter(singles), vec![None; profile.rows.len()]);
    singles.sort_unstable_by_key(|(tid, start, ..)| (*tid, *start));
    for pair in singles.windows(2).rev() {
        let [(tid, _, index, extent), (next_tid, _, next, next_extent)] = [pair[0], pair[1]];
        let apart =
            began(&profile.rows[index], extent).abs_diff(began(&profile.rows[next], next_extent));
        if tid == next_tid
            && extent.is_unfinished
            && next_extent.before_slice > 0
            && apart < CLOCK_TOLERANCE
        {
            continued[index] = continued[next].or(Some(next_extent));
        }
    }
    continued
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{example, merge};

    const LOCK: &str = "p;main;take;pthread_mutex_lock@libc;futex_wait@libc;__schedule_[k]";

    #[test]
    fn a_place_has_its_quantiles_and_its_wakers() {
        let wait = |length: u64| {
            (
                LOCK,
                Blocked::Sleeping,
                0..length,
                Some(if length > 10 { "p;slow" } else { "p;quick" }),
            )
        };
        let profile = example::waits(&Vec::from_iter((1..=200).map(wait)));
        let report = WaitReport::of(&profile, &Default::default());
        let [place] = &report.places[..] else { panic!() };
        assert_eq!(*place.stack, ["pthread_mutex_lock", "take", "main"]);
        assert_eq!(
            (
                place.count,
                [place.median, place.percentile_99, place.longest].map(|time| time / 1_000_000)
            ),
            (200, [100, 198, 200])
        );
        assert_eq!(
            Vec::from_iter(
                place.wakers.iter().map(|((_, stack), time)| (&*stack[0], time / 1_000_000))
            ),
            [("slow", 20_045), ("quick", 55)]
        );
        assert_eq!(report.waits[0].length, 200_000_000);
    }

    #[test]
    fn a_standard_library_does_not_hide_the_programs_function() {
        let stack =
            "p;main;take;std::lock_guard::lock_guard;std::mutex::lock;pthread_mutex_lock@libc";
        let profile = example::waits(&[(stack, Blocked::Sleeping, 0..9, None)]);
        let report = WaitReport::of(&profile, &Default::default());
        assert_eq!(*report.places[0].stack, ["pthread_mutex_lock", "…", "take", "main"]);
    }

    #[test]
    fn a_wait_that_spans_two_intervals_counts_once() {
        let [mut first, mut second] = [1500..2000, 0..300]
            .map(|span| example::waits(&[(LOCK, Blocked::Sleeping, span, None)]));
        first.waits[Id::at(0)].single.as_mut().unwrap().is_unfinished = true;
        second.recording.start_unix_nanoseconds = 2_000_001_000;
        second.waits[Id::at(0)].longest = 800_000_000;
        second.waits[Id::at(0)].single.as_mut().unwrap().before_slice = 500_000_000;
        let profile = merge::merge(vec![first, second]).unwrap();
        let report = WaitReport::of(&profile, &Default::default());
        assert_eq!(
            (report.waits.len(), report.places[0].count, report.places[0].median, report.total),
            (1, 1, 800_000_000, 800_000_000)
        );
    }
}
