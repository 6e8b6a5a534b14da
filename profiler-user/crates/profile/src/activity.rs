//! How busy a recording was, as a whole and over time.

use std::ops::Range;

use crate::rows::FIRST_SLICE_NANOSECONDS;
use crate::{Profile, Row, SampleType, Value};

/// A recording is steady unless its busiest step is this many times its median one.
const MIN_SPIKE: f64 = 1.3;
/// The busiest range must be this many standard errors above the median step, since a few samples bunch up by chance.
const MIN_STANDARD_ERRORS: f64 = 3.0;

impl Profile {
    /// Returns the sampled time on the CPU over the duration.
    pub fn cpus_used(&self) -> Option<f64> {
        self.cpus_used_by(&self.rows)
    }

    /// Like [`Self::cpus_used`], for some of the profile's rows.
    pub fn cpus_used_by<'a>(&self, rows: impl IntoIterator<Item = &'a Row>) -> Option<f64> {
        let (speed, duration) =
            (self.recording.events_per_nanosecond()?, self.recording.duration_nanoseconds);
        let events: f64 =
            rows.into_iter().filter(|row| self.is_busy(row)).map(|row| row.events() as f64).sum();
        (duration > 0).then(|| (events + 0.0) / speed / duration as f64)
    }

    /// Is false for the idle loop, which `--idle` keeps.
    fn is_busy(&self, row: &Row) -> bool {
        let task = &self.tasks[row.task];
        let is_idle = task.pid == 0 && task.process.starts_with("swapper");
        !is_idle || self.stacks[row.stack].interrupt.is_some()
    }

    /// Returns about how many samples a row's `value` was estimated from, or 0 if it was not sampled.
    fn samples_behind(&self, row: &Row, value: Value) -> u64 {
        let bytes = match value {
            Value::Of(SampleType::RetainedBytes | SampleType::RetainedObjects) => {
                row.values[SampleType::RetainedBytes]
            }
            _ if value.is_of_heap() => row.values[SampleType::AllocatedBytes],
            _ => return row.samples,
        };
        let probes = self.recording.allocation_probes.as_ref();
        probes.and_then(|probes| bytes.checked_div(probes.interval_bytes)).unwrap_or(0)
    }

    /// Returns the time from the start of the recording to its end, or to its last row if that is later.
    pub fn end(&self) -> u64 {
        let ends = self.rows.iter().map(|row| row.slice.end());
        ends.fold(self.recording.duration_nanoseconds, u64::max)
    }
}

/// A value's rate in equal steps of time. Times are in nanoseconds from the start of the recording.
pub struct Activity {
    pub start: u64,
    pub step: u64,
    pub end: u64,
    /// For each step, the value's stored units in a nanosecond. For the clock, that is the CPUs in use.
    pub rates: Vec<f64>,
    /// For each step, the variance that sampling gives its rate. A wait is timed and not sampled, so it adds none.
    variances: Vec<f64>,
}

impl Activity {
    /// Returns `None` if the profile has no times, or too few slices of time to show a course.
    pub fn of(profile: &Profile, value: Value, max_steps: u64) -> Option<Self> {
        let rows =
            || profile.rows.iter().filter(|row| profile.is_busy(row) && value.sum(row.values) > 0);
        let slices = rows().filter(|row| !profile.is_single_wait(row));
        let slice = slices.map(|row| row.slice.length).fold(FIRST_SLICE_NANOSECONDS, u64::max);
        // `--from` shortens the duration, and leaves the rows their times.
        let (first, end) = (rows().map(|row| row.slice.start).min()?, profile.end());
        let start = first.min(end - profile.recording.duration_nanoseconds) / slice * slice;
        let step = (end - start).div_ceil(slice).div_ceil(max_steps).saturating_mul(slice);
        // What is left for a last step is too short to have a rate of its own if it is under half a step.
        let count = (end - start).saturating_add(step / 2).checked_div(step)?;
        if profile.recording.foreign || count < 3 {
            return None;
        }
        let edge = |index: u64| if index < count { start + index * step } else { end };
        let (mut rates, mut variances) = (vec![0.0; count as usize], vec![0.0; count as usize]);
        for row in rows() {
            let (from, to) = (row.slice.start, row.slice.end());
            for index in
                (((from - start) / step).min(count - 1)..count).take_while(|at| edge(*at) < to)
            {
                let overlap = to.min(edge(index + 1)) - from.max(edge(index));
                let part = overlap as f64 / (to - from).max(1) as f64;
                let rate =
                    value.sum(row.values) as f64 * part / (edge(index + 1) - edge(index)) as f64;
                rates[index as usize] += rate;
                if let samples @ 1.. = profile.samples_behind(row, value) {
                    variances[index as usize] += rate * rate / samples as f64;
                }
            }
        }
        Some(Self { start, step, end, rates, variances })
    }

    pub fn peak(&self) -> f64 {
        self.rates.iter().copied().fold(0.0, f64::max)
    }

    /// Returns the run of steps that is furthest above the midpoint of the median and the peak, or `None` if the
    /// recording is steady or has too few samples to tell.
    pub fn busiest(&self) -> Option<Range<u64>> {
        let mut sorted = self.rates.clone();
        sorted.sort_by(f64::total_cmp);
        let median = sorted[(sorted.len() - 1) / 2];
        if self.peak() <= MIN_SPIKE * median {
            return None;
        }
        let (mut best, mut first, mut sum) = ((0.0, 0..0), 0, 0.0);
        for (index, rate) in self.rates.iter().enumerate() {
            if sum <= 0.0 {
                (first, sum) = (index, 0.0);
            }
            sum += rate - median.midpoint(self.peak());
            if sum > best.0 {
                best = (sum, first..index + 1);
            }
        }
        let time = |index: usize| match index < self.rates.len() {
            true => self.start + index as u64 * self.step,
            false => self.end,
        };
        let steps = best.1;
        let excess: f64 = self.rates[steps.clone()].iter().map(|rate| rate - median).sum();
        let variance: f64 = self.variances[steps.clone()].iter().sum();
        (excess > MIN_STANDARD_ERRORS * variance.sqrt()).then(|| time(steps.start)..time(steps.end))
    }
}

#[test]
fn a_spike_is_found_and_a_steady_load_has_none() {
    let with = |samples_at: fn(u64) -> u64| {
        let mut profile = crate::example::profile(&[("p;f", 1)]);
        let (row, length) = (profile.rows[0], FIRST_SLICE_NANOSECONDS);
        let at = |index| Row {
            slice: crate::Slice { start: index * length, length },
            samples: samples_at(index),
            values: crate::Values::of(SampleType::Cpu, samples_at(index) * 10_000_000),
            ..row
        };
        profile.rows = (0..20).map(at).collect();
        (profile.cpus_used(), Activity::of(&profile, Value::CPU, 10).unwrap())
    };
    let (cpus, spiked) = with(|index| if (6..10).contains(&index) { 20 } else { 5 });
    assert_eq!((cpus, spiked.peak(), spiked.rates.len()), (Some(0.8), 2.0, 10));
    assert_eq!(spiked.busiest(), Some(600_000_000..1_000_000_000));
    assert_eq!(with(|index| 10 + index % 3).1.busiest(), None);
    // Six samples where two are usual are chance, and sixty where twenty are usual are not.
    assert_eq!(with(|index| if index / 2 == 4 { 3 } else { 1 }).1.busiest(), None);
    assert!(with(|index| if index / 2 == 4 { 30 } else { 10 }).1.busiest().is_some());
}

#[test]
fn a_spike_of_allocations_needs_enough_samples_too() {
    let busiest = |interval_bytes| {
        let mut profile = crate::example::profile(&[("p;f", 1)]);
        let (row, length) = (profile.rows[0], FIRST_SLICE_NANOSECONDS);
        let at = |index| Row {
            slice: crate::Slice { start: index * length, length },
            samples: 0,
            values: crate::Values::of(
                SampleType::RetainedBytes,
                if index == 7 { 3000 } else { 1000 },
            ),
            ..row
        };
        profile.rows = (0..20).map(at).collect();
        profile.recording.allocation_probes =
            Some(crate::AllocationProbes { interval_bytes, ..Default::default() });
        Activity::of(&profile, Value::Of(SampleType::RetainedBytes), 20).unwrap().busiest()
    };
    assert_eq!([busiest(1000), busiest(10)], [None, Some(700_000_000..800_000_000)]);
}

#[test]
fn cycles_are_turned_into_time_only_if_the_speed_is_known() {
    let mut profile = crate::example::profile(&[("p;main", 100)]);
    let by_clock = profile.cpus_used().unwrap();
    profile.recording.event = "cycles".into();
    assert_eq!(profile.cpus_used(), None);
    profile.recording.cycles_per_nanosecond = Some(4.0);
    assert_eq!(profile.cpus_used(), Some(by_clock / 4.0));
}
