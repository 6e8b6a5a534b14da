//! What the summary says of time off the CPU.

use bpfprof_profile::text::{percent, ratio};
use bpfprof_profile::{Blocked, Profile, SampleType, StackEnd, Warning};
use serde::Serialize;

/// The threads are taken to be mostly idle if this share of the time is in very long sleeps.
const IDLE_SHARE: f64 = 0.5;
/// A sleep is very long if it lasts for the first of these, in milliseconds, that is at most half of the recording.
const VERY_LONG_SLEEPS: [u64; 4] = [1000, 500, 200, 100];

/// The time that threads spent off the CPU, summed over all threads.
#[derive(Debug, Serialize)]
pub struct OffCpu {
    pub sleeping_seconds: f64,
    pub waiting_seconds: f64,
    /// These are parts of the two above.
    pub uninterruptible_seconds: f64,
    pub throttled_seconds: f64,
    /// The share of the time whose stacks are complete.
    pub complete_stacks: Option<f64>,
}

impl OffCpu {
    pub fn of(profile: &Profile) -> Self {
        let (mut times, mut complete) = ([0; Blocked::ALL.len()], 0);
        for row in &profile.rows {
            let (stack, time) = (&profile.stacks[row.stack], row.values[SampleType::OffCpu]);
            let Some(state) = stack.blocked else { continue };
            let is_walked =
                stack.frames.first().is_some_and(|leaf| profile.locations[*leaf].module.is_some());
            times[state as usize] += time;
            complete += if stack.end == StackEnd::Root && is_walked { time } else { 0 };
        }
        let [sleeping, uninterruptible, runnable, throttled] = times;
        let seconds = |nanoseconds: u64| nanoseconds as f64 / 1e9;
        Self {
            sleeping_seconds: seconds(sleeping + uninterruptible),
            waiting_seconds: seconds(runnable + throttled),
            uninterruptible_seconds: seconds(uninterruptible),
            throttled_seconds: seconds(throttled),
            complete_stacks: ratio(complete, times.iter().sum()),
        }
    }
}

pub fn idle_threads_warning(profile: &Profile) -> Option<Warning> {
    let half = profile.recording.duration_nanoseconds / 2;
    let milliseconds = VERY_LONG_SLEEPS.into_iter().find(|length| length * 1_000_000 <= half)?;
    let (mut idle, mut total) = (0, 0);
    for row in &profile.rows {
        let is_very_long =
            profile.waits_of(row).is_some_and(|waits| waits.longest > milliseconds * 1_000_000);
        let time = row.values[SampleType::OffCpu];
        total += time;
        idle += if is_very_long && profile.stacks[row.stack].blocked == Some(Blocked::Sleeping) {
            time
        } else {
            0
        };
    }
    let share = ratio(idle, total).filter(|share| *share >= IDLE_SHARE)?;
    let length = if milliseconds == 1000 { "1s".into() } else { format!("{milliseconds}ms") };
    let message = format!(
        "{} of the time off the CPU is in sleeps of over {length}, as of idle or deadlocked threads; --max-wait {length} leaves them out",
        percent(share)
    );
    Some(Warning::about_share("idle-threads", share, message))
}
