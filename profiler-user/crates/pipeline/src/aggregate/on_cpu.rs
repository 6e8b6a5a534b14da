//! Scales each thread's samples of the clock to the time for which it had a CPU. Without this, its time on and off the
//! CPU would add up to the recording's length only as nearly as a few hundred samples can tell.

use bpfprof_profile::{Id, Profile, Row, SampleType, Slice, Stack, Values};
use rustc_hash::FxHashMap;

const MAX_THREADS: usize = 65_536;
/// A thread without samples gets a row for its time if that is more than this part of the interval.
const MIN_PART_WITHOUT_SAMPLES: u64 = 1000;

/// The nanoseconds of each tid.
#[derive(Default)]
pub struct TimesOnCpu(FxHashMap<u32, u64>);

impl TimesOnCpu {
    pub fn add(&mut self, tid: u32, nanoseconds: u64) {
        if self.0.len() < MAX_THREADS {
            *self.0.entry(tid).or_default() += nanoseconds;
        }
    }

    /// `unknown_stack` makes the stack for a thread that has no samples. It returns `None` if those may have been merged.
    pub fn scale(
        self,
        profile: &mut Profile,
        mut unknown_stack: impl FnMut() -> Option<Id<Stack>>,
    ) {
        let (mut sampled, duration) =
            (FxHashMap::<u32, u64>::default(), profile.recording.duration_nanoseconds);
        for row in profile.rows.iter().filter(|_| !self.0.is_empty()) {
            *sampled.entry(profile.tasks[row.task].tid).or_default() += row.events();
        }
        let (mut exact, mut unsampled) = (self.0, Vec::new());
        for row in &mut profile.rows {
            let tid = profile.tasks[row.task].tid;
            let Some(time) = exact.get(&tid).map(|time| duration.min(*time)) else { continue };
            if sampled[&tid] > 0 {
                let scaled = row.events() as f64 * time as f64 / sampled[&tid] as f64;
                row.values[SampleType::Cpu] = (scaled as u64).max(row.samples);
            } else if time > duration / MIN_PART_WITHOUT_SAMPLES
                && let Some(stack) = unknown_stack()
            {
                let (slice, values) =
                    (Slice { start: 0, length: duration }, Values::of(SampleType::Cpu, time));
                unsampled.push(Row { stack, slice, values, waits: None, ..*row });
                exact.remove(&tid);
            }
        }
        profile.rows.extend(unsampled);
    }
}
