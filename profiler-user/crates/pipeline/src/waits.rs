//! Decides which part of a wait each sample stands for, so that no time is counted twice.
//!
//! The BPF program reports a wait when it ends. One that is still open as an interval ends is reported up to there, with
//! a stack that the host reads from outside. So a wait may be in several samples.

use std::ops::Range;

use profiler_ebpf::abi::{LONG_WAIT, WaitRecord, wait_flag};
use rustc_hash::FxHashMap;

use crate::RawSample;

/// The wait that a sample is of, or that the sampled code has ended.
#[derive(Clone, Debug, Default)]
pub struct SampledWait {
    pub record: WaitRecord,
    /// The time that the sample may account for.
    pub range: Range<u64>,
    /// For an open wait, the host's key for the thread, and the thread's pointer to its thread-local storage.
    pub task: u64,
    pub thread_pointer: u64,
}

impl SampledWait {
    pub fn is_waker(&self) -> bool {
        self.record.has(wait_flag::WAKER)
    }

    pub fn is_open(&self) -> bool {
        self.record.has(wait_flag::OPEN)
    }

    fn key(&self) -> (u32, u64) {
        (self.record.tid, self.record.switched_out)
    }
}

/// All threads of the target, as the recording starts or an interval ends. Each is a sample that has a wait.
#[derive(Debug)]
pub struct ThreadListing {
    pub threads: Vec<RawSample>,
    pub is_last: bool,
}

struct OpenWait {
    reported_until: u64,
    listed_at: u64,
    /// The sample that has been read, which serves for as long as the wait lasts.
    sample: Option<RawSample>,
}

pub(crate) struct WaitLedger {
    /// The time of the recording, which is empty until the first listing.
    recording: Range<u64>,
    last_listing: u64,
    open: FxHashMap<(u32, u64), OpenWait>,
    /// Each thread's time on the CPU at the last listing, by its tid and its birth.
    times_on_cpu: FxHashMap<(u32, u64), u64>,
}

impl WaitLedger {
    pub fn new() -> Self {
        let (open, times_on_cpu) = Default::default();
        Self { recording: u64::MAX..u64::MAX, last_listing: u64::MAX, open, times_on_cpu }
    }

    /// Returns a thread's time on the CPU since the last listing, unless that listing missed the thread or ended the recording.
    pub fn time_on_cpu(&self, thread: &WaitRecord, now: u64) -> Option<u64> {
        if self.last_listing == self.recording.end {
            return None;
        }
        let before = self.times_on_cpu.get(&(thread.tid, thread.born)).copied();
        Some(
            thread
                .time_on_cpu_at(now)
                .saturating_sub(before.or((thread.born >= self.last_listing).then_some(0))?),
        )
    }

    /// Takes the listing of `time`, and returns the samples of its open waits. Each thread's tid and its time on the CPU
    /// since the last listing go to `on_cpu`.
    pub fn list(
        &mut self,
        time: u64,
        listing: ThreadListing,
        mut on_cpu: impl FnMut(u32, u64),
    ) -> Vec<RawSample> {
        let (mut times_on_cpu, mut samples) = (FxHashMap::default(), Vec::new());
        // The end of a wait that the last listing had may still be on its way.
        self.open.retain(|_, wait| wait.listed_at == self.last_listing);
        self.recording =
            self.recording.start.min(time)..if listing.is_last { time } else { u64::MAX };
        for mut listed in listing.threads {
            let Some(wait) = listed.wait.take() else { continue };
            let record = &wait.record;
            self.time_on_cpu(record, time)
                .into_iter()
                .for_each(|nanoseconds| on_cpu(record.tid, nanoseconds));
            times_on_cpu.insert((record.tid, record.born), record.time_on_cpu_at(time));
            if wait.is_open()
                && time.saturating_sub(record.switched_out.max(self.recording.start)) >= LONG_WAIT
            {
                let open = self.open.entry(wait.key()).or_insert(OpenWait {
                    reported_until: 0,
                    listed_at: 0,
                    sample: None,
                });
                open.listed_at = time;
                let mut sample = open.sample.clone().unwrap_or(listed);
                (sample.header.time, sample.wait) = (time, Some(wait));
                samples.push(sample);
            }
        }
        (self.last_listing, self.times_on_cpu) = (time, times_on_cpu);
        samples
    }

    /// Gives its range to the sample of a wait that has ended. Returns false if that is outside the recording.
    pub fn claim_ended(&mut self, wait: &mut SampledWait) -> bool {
        if wait.is_waker() {
            return self.recording.contains(&wait.record.woken);
        }
        let reported_until = self.open.remove(&wait.key()).map_or(0, |open| open.reported_until);
        self.set_range(wait, reported_until..wait.record.switched_in)
    }

    /// The same for an open wait whose stack has been read. Returns false too if its end has been reported meanwhile.
    pub fn claim_open(&mut self, sample: &mut RawSample) -> bool {
        let Some(open) = sample.wait.as_ref().and_then(|wait| self.open.get_mut(&wait.key()))
        else {
            return false;
        };
        let range =
            std::mem::replace(&mut open.reported_until, sample.header.time)..sample.header.time;
        open.sample.get_or_insert_with(|| sample.clone());
        sample.wait.as_mut().is_some_and(|wait| self.set_range(wait, range))
    }

    fn set_range(
        &self,
        SampledWait { record, range, .. }: &mut SampledWait,
        unreported: Range<u64>,
    ) -> bool {
        let Range { start, end } = self.recording;
        *range = unreported.start.max(record.switched_out).max(start)..unreported.end.min(end);
        if record.switched_out < start {
            (record.switched_out, record.flags) = (start, record.flags | wait_flag::BEGAN_EARLIER);
        }
        range.start < range.end
    }
}
