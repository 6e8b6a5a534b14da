//! Time off the CPU. A wait is a span for which a thread was in one [`Blocked`] state, so a sleep and the time on the run
//! queue that follows it are two waits.

mod blocking_call;
mod call_chain;
pub mod report;

use std::ops::Range;

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

pub use blocking_call::blocking_call;

use crate::rows::FIRST_SLICE_NANOSECONDS;
use crate::{Id, Profile, Row, SampleType, Slice, Stack, Task, Values};

/// [`Profile::rows_by_slice`] cuts a recording into at most about this many slices, and its waits into this many parts.
const MAX_SLICES: u64 = 128;
const MAX_PARTS: u64 = 1 << 20;

/// Why a thread was off the CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Blocked {
    Sleeping,
    /// The thread was asleep and no signal could wake it, as while it waits for a disk.
    Uninterruptible,
    Runnable,
    /// The thread was runnable, and its cgroup had used up its CPU limit.
    Throttled,
}

impl Blocked {
    pub const ALL: [Self; 4] =
        [Self::Sleeping, Self::Uninterruptible, Self::Runnable, Self::Throttled];

    pub fn name(self) -> &'static str {
        ["sleeping", "uninterruptible", "runnable", "throttled"][self as usize]
    }

    pub fn is_asleep(self) -> bool {
        self <= Self::Uninterruptible
    }

    /// Returns the names of the frames that are drawn on top of the blocked thread's stack, outermost first.
    pub fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Sleeping => &["[sleeping]"],
            Self::Uninterruptible => &["[uninterruptible]", "[sleeping]"],
            Self::Runnable => &["[waiting for CPU]"],
            Self::Throttled => &["[throttled]", "[waiting for CPU]"],
        }
    }
}

/// The waits that one row adds up. They are of about one length.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Waits {
    /// This is an estimate for the short waits, which are sampled.
    pub count: u64,
    /// In nanoseconds. A part of that wait may lie outside the row's slice.
    pub longest: u64,
    /// This is present if the row is one wait. Its slice is then the part of that wait that the profile covers.
    pub single: Option<SingleWait>,
    pub waker: Option<Waker>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SingleWait {
    /// For how long the wait is known to have lasted before the row's slice.
    pub before_slice: u64,
    /// Whether it began before the recording.
    pub began_earlier: bool,
    pub is_unfinished: bool,
}

/// The code that ended a sleep. For a lock that was handed from thread to thread, it is the one that held it longest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Waker {
    pub stack: Id<Stack>,
    /// This is `None` for an interrupt, whose stack has only its handler.
    pub task: Option<Id<Task>>,
}

impl Waker {
    pub fn name(self, profile: &Profile) -> &str {
        self.task.map_or("interrupt", |id| &profile.tasks[id].thread)
    }

    /// Returns the name of the frame that the waker's stack follows.
    pub fn marker(self, profile: &Profile) -> String {
        format!("[woken by {}]", self.name(profile))
    }
}

impl Profile {
    /// Returns `None` for a row of another sample type, and in a profile from a release that did not store its waits.
    pub fn waits_of(&self, row: &Row) -> Option<&Waits> {
        row.waits.map(|id| &self.waits[id])
    }

    pub fn waker_of(&self, row: &Row) -> Option<Waker> {
        self.waits_of(row)?.waker
    }

    pub fn is_single_wait(&self, row: &Row) -> bool {
        self.waits_of(row).is_some_and(|waits| waits.single.is_some())
    }

    /// Cuts each single wait down to its part in a range of time.
    pub fn clip_waits(&mut self, range: &Range<u64>) {
        for row in &mut self.rows {
            if let Some(single) = row.waits.and_then(|id| self.waits[id].single.as_mut()) {
                let part = row.part_in(range);
                single.before_slice =
                    single.before_slice.saturating_add(part.slice.start - row.slice.start);
                *row = part;
            }
        }
    }

    /// Returns the rows with the single waits added up by slices of time, as samples are.
    pub fn rows_by_slice(&self) -> Vec<Row> {
        let singles = || self.rows.iter().filter(|row| self.is_single_wait(row));
        let end = singles().map(|row| row.slice.end()).max().unwrap_or(0);
        let all = singles().fold(0u64, |sum, row| sum.saturating_add(row.slice.length));
        let length = FIRST_SLICE_NANOSECONDS
            * ((end / MAX_SLICES).max(all / MAX_PARTS) / FIRST_SLICE_NANOSECONDS)
                .next_power_of_two();
        let mut sums = IndexMap::<_, Row, FxBuildHasher>::default();
        for row in singles() {
            for start in
                (row.slice.start / length * length..row.slice.end()).step_by(length as usize)
            {
                let empty =
                    Row { slice: Slice { start, length }, values: Values::default(), ..*row };
                let sum = sums
                    .entry((row.stack, row.task, row.cpu, self.waker_of(row), start))
                    .or_insert(empty);
                sum.values[SampleType::OffCpu] +=
                    row.part_in(&(start..empty.slice.end())).values[SampleType::OffCpu];
            }
        }
        self.rows
            .iter()
            .filter(|row| !self.is_single_wait(row))
            .copied()
            .chain(sums.into_values())
            .collect()
    }
}

impl Row {
    /// Returns the part of a single wait that lies in a range of time.
    fn part_in(&self, range: &Range<u64>) -> Self {
        let [start, end] =
            [range.start, range.end].map(|time| time.clamp(self.slice.start, self.slice.end()));
        let value = u128::from(self.values[SampleType::OffCpu]);
        let until = |time: u64| {
            (value * u128::from(time - self.slice.start) / u128::from(self.slice.length.max(1)))
                as u64
        };
        let values = Values::of(SampleType::OffCpu, until(end) - until(start));
        Self { slice: Slice { start, length: end - start }, values, ..*self }
    }
}

#[test]
fn a_wait_keeps_its_time_when_it_is_cut_into_slices_and_its_start_when_it_is_clipped() {
    let mut profile = crate::example::waits(&[("p;main;read", Blocked::Sleeping, 50..275, None)]);
    let milliseconds = |rows: &[Row]| {
        Vec::from_iter(rows.iter().map(|row| row.values[SampleType::OffCpu] / 1_000_000))
    };
    assert_eq!(milliseconds(&profile.rows_by_slice()), [50, 100, 75]);
    profile.clip_waits(&(200_000_000..900_000_000));
    assert_eq!(
        (milliseconds(&profile.rows), profile.waits[Id::at(0)].single.unwrap().before_slice),
        (vec![75], 150_000_000)
    );
}
