//! Cuts the stream of samples into profiles. A recording is one interval; `top` and the agent have
//! many, with no gap between them.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bpfprof_profile::{Profile, Recording, Warning};
use rustix::thread::CapabilitySet;

use super::Collector;
use super::deferred::Deferred;
use super::locations::Tables;
use super::samples::Samples;
use crate::capture::{self, Capture, host};
use crate::os::signals;
use crate::worker::Stopping;

/// How long the end of an interval waits for runtimes' names, and that of a recording.
const WAIT_FOR_RUNTIMES_NANOSECONDS: u64 = 2_000_000_000;
const LAST_WAIT_FOR_RUNTIMES: Duration = Duration::from_secs(20);
/// A container that has just started again gets its name, and so its verdict, a moment later.
const WAIT_FOR_VERDICTS: Duration = Duration::from_secs(2);
const SWEEP_EVERY: Duration = Duration::from_secs(10);
/// Learning a cgroup again takes reading the runtimes' state, so they are swept less often.
const SWEEPS_FOR_CGROUPS: u32 = 6;

#[derive(Clone, Copy)]
pub struct Cut {
    pub time: u64,
    asks_runtimes: bool,
}

/// An interval that lacks only the names from files.
struct Closed {
    recording: Recording,
    tables: Tables,
    samples: Samples,
    /// How many jobs of naming must have been answered.
    jobs: usize,
    at: Instant,
}

#[derive(Default)]
pub struct Intervals {
    /// What happened after this waits until the samples from before it are all in.
    pub cut: Option<Cut>,
    closed: VecDeque<Closed>,
    last_sweep: Option<Instant>,
    sweeps: u32,
}

impl Collector {
    /// Ends the interval now, unless the last one has yet to end. With `asks_runtimes`, the JVMs that
    /// may be asked list their code for it.
    pub fn cut(&mut self, asks_runtimes: bool) {
        self.intervals.cut.get_or_insert(Cut { time: capture::now(), asks_runtimes });
        // Limits are reported for a whole recording only.
        self.throttling = None;
    }

    /// Whether a profile is on its way.
    pub fn is_cutting(&self) -> bool {
        self.intervals.cut.is_some() || !self.intervals.closed.is_empty()
    }

    pub(super) fn close_interval(&mut self) {
        let Some(Cut { time, asks_runtimes }) = self.intervals.cut else { return };
        let has_names =
            self.unread.is_empty() && (!asks_runtimes || self.locations.jit.work(Some(time)));
        if self.deferred.as_ref().is_none_or(Deferred::is_idle)
            && (has_names || capture::now() > time + WAIT_FOR_RUNTIMES_NANOSECONDS)
        {
            self.add_read(u64::MAX);
            self.close(time);
        }
    }

    fn close(&mut self, time: u64) {
        let (tables, samples) = (self.locations.take(), self.samples.take(time));
        let ago = (capture::now() - samples.start) as i64;
        let recording = Recording {
            start_unix_nanoseconds: jiff::Timestamp::now().as_nanosecond() as i64 - ago,
            duration_nanoseconds: time - samples.start,
            attached: self.locations.jit.take_attached(),
            warnings: self.take_warnings(),
            ..Recording::default()
        };
        self.intervals.cut = None;
        self.intervals.closed.push_back(Closed {
            recording,
            tables,
            samples,
            jobs: self.locations.names.sent,
            at: Instant::now(),
        });
    }

    fn take_warnings(&mut self) -> Vec<Warning> {
        let [was_blind, saw_unread, saw_outsider] =
            [&mut self.was_blind, &mut self.saw_unread, &mut self.saw_outsider].map(std::mem::take);
        let blind = "records of mappings came faster than they were read, so some user stacks are [unknown]; give bpfprof more CPU, as with nice -n -10";
        let warnings = [
            was_blind.then(|| Warning::new("lost-mappings", blind)),
            (saw_unread && !host::has(CapabilitySet::SYS_PTRACE))
                .then(|| host::without_ptrace().as_warning("no-ptrace")),
            saw_outsider
                .then(host::outside_pid_namespace)
                .flatten()
                .map(|it| it.as_warning("own-pid-namespace")),
        ];
        warnings.into_iter().flatten().collect()
    }

    /// The intervals that are complete. Their recordings say only what the collector knows.
    pub fn take_profiles(&mut self, capture: &mut Capture) -> Vec<Profile> {
        self.locations.names.receive();
        let profiles = self.complete(WAIT_FOR_VERDICTS);
        let is_due = self.intervals.last_sweep.is_none_or(|last| last.elapsed() >= SWEEP_EVERY);
        if is_due && !profiles.is_empty() && !self.is_cutting() {
            self.sweep(capture);
        }
        profiles
    }

    fn complete(&mut self, wait_for_verdicts: Duration) -> Vec<Profile> {
        let mut profiles = Vec::new();
        let is_ready = |it: &mut Closed| {
            it.jobs <= self.locations.names.answered
                && (it.at.elapsed() >= wait_for_verdicts
                    || !self.cgroups.lacks_verdicts_from(it.at))
        };
        while let Some(closed) = self.intervals.closed.pop_front_if(is_ready) {
            let mut profile = Profile { recording: closed.recording, ..Profile::default() };
            closed.tables.finish(&self.locations.names, &mut profile);
            closed.samples.finish(&self.cgroups, &mut profile);
            profiles.push(profile);
        }
        profiles
    }

    /// Lets go of what belonged to processes and containers that have ended.
    fn sweep(&mut self, capture: &mut Capture) {
        self.locations.sweep_names();
        (self.intervals.last_sweep, self.intervals.sweeps) =
            (Some(Instant::now()), self.intervals.sweeps + 1);
        if self.intervals.sweeps.is_multiple_of(SWEEPS_FOR_CGROUPS) {
            self.cgroups.sweep().iter().for_each(|ids| capture.program.forget_verdict(ids));
        }
    }

    /// Stops sampling, and the workers once they have answered.
    pub fn stop(&mut self, capture: &mut Capture) -> [Stopping; 2] {
        capture.stop();
        let end = capture::now();
        let threads = capture.followed_threads(end);
        threads
            .iter()
            .for_each(|it| self.samples.off_cpu.add_times(it, self.samples.start, || end));
        self.receive(capture);
        self.advance(u64::MAX);
        // These are named while the last walks are finished.
        self.locations.names.send();
        let (finished, walking) = self.deferred.take().map(Deferred::finish).unwrap_or_default();
        self.add_finished(finished);
        self.wait_for_runtimes(end);
        self.cgroups.decide(true);
        self.close(end);
        [walking, self.locations.names.finish()]
    }

    /// After [`Self::stop`], the intervals that are left. The last has the cost of all workers.
    pub fn finish(mut self, [walking, naming]: [Stopping; 2]) -> Vec<Profile> {
        let mut profiles = self.complete(Duration::ZERO);
        if let Some(Profile { recording, .. }) = profiles.last_mut() {
            recording.overhead = Some(walking.cost() + naming.cost() + self.locations.jit.finish());
            recording.throttled_seconds = self.throttling.and_then(|(mut throttling, _)| {
                throttling.update();
                throttling.seconds()
            });
        }
        // Freeing these piece by piece would only put off the graph, and then our exit.
        std::mem::forget(self.locations.names);
        profiles
    }

    fn wait_for_runtimes(&mut self, end: u64) {
        let deadline = Instant::now() + LAST_WAIT_FOR_RUNTIMES;
        let wait = |it: &mut Self| {
            while !it.locations.jit.work(Some(end))
                && Instant::now() < deadline
                && !signals::is_hurried()
            {
                std::thread::sleep(Duration::from_millis(1));
            }
        };
        wait(self);
        self.add_read(u64::MAX);
        self.locations.jit.fetch_code();
        wait(self);
    }
}
