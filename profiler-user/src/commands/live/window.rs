//! The last intervals of a session, for `--keep-last`.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::Result;
use bpfprof_profile::{Profile, merge};

use super::IntervalSchedule;
use super::describe::throttling_warning;

/// A window is made of about this many intervals, unless they would be shorter than the least length.
const INTERVALS: u32 = 30;
const MIN_INTERVAL: Duration = Duration::from_millis(250);

/// Holds the fewest of the latest intervals that together are as long as the window. Intervals are dropped whole,
/// since the counts of their losses and of their broken stacks have no times.
pub struct Window {
    length: Duration,
    intervals: VecDeque<Profile>,
}

impl Window {
    pub fn new(length: Duration) -> Self {
        Self { length, intervals: VecDeque::new() }
    }

    pub fn schedule(&self) -> IntervalSchedule {
        IntervalSchedule::regular((self.length / INTERVALS).max(MIN_INTERVAL), true)
    }

    pub fn extend(&mut self, newest: impl IntoIterator<Item = Profile>) {
        self.intervals.extend(newest);
        let length =
            |profile: &Profile| Duration::from_nanos(profile.recording.duration_nanoseconds);
        while self.intervals.iter().skip(1).map(length).sum::<Duration>() >= self.length {
            self.intervals.pop_front();
        }
    }

    pub fn samples(&self) -> u64 {
        self.intervals.iter().flat_map(|profile| &profile.rows).map(|row| row.samples).sum()
    }

    /// The overhead is that of the whole session, which its last interval has.
    pub fn into_profile(self) -> Result<Profile> {
        let overhead = self.intervals.back().and_then(|last| last.recording.overhead);
        let mut profile = merge_intervals(self.intervals.into())?;
        let recording = &mut profile.recording;
        recording.overhead = overhead;
        recording.warnings.retain(|warning| warning.code != "throttled");
        recording.warnings.extend(throttling_warning(recording.throttled_seconds));
        Ok(profile)
    }
}

/// Merges intervals of one session. Unlike those of different recordings, their throttled times add up.
pub fn merge_intervals(intervals: Vec<Profile>) -> Result<Profile> {
    let throttled =
        intervals.iter().filter_map(|one| one.recording.throttled_seconds).reduce(|a, b| a + b);
    let mut merged = merge::merge(intervals)?;
    merged.recording.throttled_seconds = throttled;
    Ok(merged)
}

#[test]
fn the_fewest_intervals_that_fill_the_window_are_kept() {
    let mut window = Window::new(Duration::from_secs(3));
    for (index, milliseconds) in (0..).zip([1000, 1000, 1000, 1000, 1000, 400]) {
        let mut profile = bpfprof_profile::example::profile(&[("p;f", 1 << index)]);
        let recording = &mut profile.recording;
        recording.start_unix_nanoseconds = index * 1_000_000_000;
        recording.duration_nanoseconds = milliseconds * 1_000_000;
        recording.throttled_seconds = Some(0.25);
        window.extend([profile]);
    }
    assert_eq!(window.samples(), 0b111100);
    let recording = window.into_profile().unwrap().recording;
    assert_eq!(
        (recording.start_unix_nanoseconds, recording.seconds(), recording.throttled_seconds),
        (2_000_000_000, 3.4, Some(1.0))
    );
    assert!(recording.warnings[0].message.contains("1.00 s"));
}
