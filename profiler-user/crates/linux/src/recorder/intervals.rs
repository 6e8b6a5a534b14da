//! Cuts the stream of samples into profiles. A recording is one interval. `top` and the agent have
//! many, with no gap between them.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bpfprof_pipeline::functions::EVICTION_INTERVAL;
use bpfprof_pipeline::{Aggregator, AggregatorOptions, EndedInterval};
use bpfprof_profile::{Profile, Recording, Warning};
use rustix::thread::CapabilitySet;

use super::LivePipeline;
use super::source::KernelSource;
use crate::os::clock;
use crate::preflight;

/// The end of an interval waits at most this long for JIT symbols.
const JIT_TIMEOUT_NANOSECONDS: u64 = 2_000_000_000;
/// An ended interval waits at most this long for the names of new containers, which decide whether
/// their samples are in the target.
const CONTAINER_TIMEOUT: Duration = Duration::from_secs(2);
/// Cgroups are evicted only at every this many evictions, because it takes a scan of the engines'
/// state to learn one again.
const EVICTIONS_PER_CGROUP_EVICTION: u32 = 6;
/// This often, the code that has had no sample since the last time loses its symbols and its unwind tables. A large binary
/// would otherwise gather them for as long as it runs.
const CODE_EVICTION_INTERVAL: Duration = Duration::from_secs(120);

/// A request to end the present interval.
#[derive(Clone, Copy)]
pub struct Cut {
    pub time: u64,
    /// Whether the runtimes that list their code on request are attached to for this interval.
    pub refreshes_jit_symbols: bool,
}

/// An interval that has its samples, and waits for symbols and container names.
struct Ended {
    interval: EndedInterval<Aggregator>,
    recording: Recording,
    at: Instant,
}

pub struct Intervals {
    /// While there is a cut, later events wait until all the samples before it have reached the sink.
    pub cut: Option<Cut>,
    ended: VecDeque<Ended>,
    options: AggregatorOptions,
    last_eviction: Option<Instant>,
    evictions: u32,
    last_code_eviction: Instant,
}

impl Intervals {
    pub fn new(options: AggregatorOptions) -> Self {
        Self {
            cut: None,
            ended: VecDeque::new(),
            options,
            last_eviction: None,
            evictions: 0,
            last_code_eviction: Instant::now(),
        }
    }

    /// Whether there is one interval after another, and the first is over.
    pub fn is_continuous(&self) -> bool {
        self.last_eviction.is_some()
    }

    /// Whether a profile is on its way.
    pub fn is_ending(&self) -> bool {
        self.cut.is_some() || !self.ended.is_empty()
    }

    /// Ends the present interval, if there is a cut and the samples before it are ready.
    pub fn end_if_ready(&mut self, source: &mut KernelSource, pipeline: &mut LivePipeline) {
        let Some(Cut { time, refreshes_jit_symbols }) = self.cut else { return };
        let has_jit_symbols = !pipeline.is_waiting_for_jit()
            && (!refreshes_jit_symbols || pipeline.host.jit.poll(Some(time)));
        if !pipeline.is_unwinding()
            && (has_jit_symbols || clock::now() > time + JIT_TIMEOUT_NANOSECONDS)
        {
            self.end(time, source, pipeline);
        }
    }

    pub fn end(&mut self, time: u64, source: &mut KernelSource, pipeline: &mut LivePipeline) {
        let start = pipeline.sink.start;
        let interval = pipeline.end_interval(Aggregator::new(time, self.options));
        let age = (clock::now() - start) as i64;
        let recording = Recording {
            start_unix_nanoseconds: jiff::Timestamp::now().as_nanosecond() as i64 - age,
            duration_nanoseconds: time - start,
            attached: pipeline.host.jit.take_attached(),
            warnings: take_warnings(source, pipeline),
            ..Recording::default()
        };
        self.cut = None;
        self.ended.push_back(Ended { interval, recording, at: Instant::now() });
    }

    /// Returns the profiles of the ended intervals that have their symbols and container names.
    pub fn take_ready(
        &mut self,
        source: &mut KernelSource,
        pipeline: &mut LivePipeline,
    ) -> Vec<Profile> {
        if self.ended.is_empty() {
            return Vec::new();
        }
        pipeline.receive_symbols();
        let is_ready = |ended: &mut Ended| {
            pipeline.has_symbols_of(&ended.interval)
                && (ended.at.elapsed() >= CONTAINER_TIMEOUT
                    || !source.cgroups.has_unresolved_before(ended.at))
        };
        let ready = std::iter::from_fn(|| self.ended.pop_front_if(is_ready));
        let profiles = Vec::from_iter(ready.map(|ended| ended.into_profile(source, pipeline)));
        if !self.is_ending()
            && self.last_eviction.is_none_or(|last| last.elapsed() >= EVICTION_INTERVAL)
        {
            pipeline.evict_unused_symbols();
            (self.last_eviction, self.evictions) = (Some(Instant::now()), self.evictions + 1);
            if self.last_code_eviction.elapsed() >= CODE_EVICTION_INTERVAL {
                self.last_code_eviction = Instant::now();
                let pages = pipeline.evict_cold_offsets();
                pipeline.host.evict_cold(pages);
            }
            if self.evictions.is_multiple_of(EVICTIONS_PER_CGROUP_EVICTION) {
                source.evict_unused_cgroups();
                // The record of an exit may be lost, or come while the process is still freeing its memory.
                pipeline.with_host(|host, state| {
                    source.maybe_exited.extend(state.processes.pids().chain(host.jit.pids()))
                });
            }
        }
        profiles
    }

    /// Returns the profiles of all ended intervals. The symbolizer must have been stopped.
    pub fn take_all(&mut self, source: &KernelSource, pipeline: &mut LivePipeline) -> Vec<Profile> {
        pipeline.receive_symbols();
        self.ended.drain(..).map(|ended| ended.into_profile(source, pipeline)).collect()
    }
}

impl Ended {
    fn into_profile(self, source: &KernelSource, pipeline: &LivePipeline) -> Profile {
        let mut profile = Profile { recording: self.recording, ..Profile::default() };
        let aggregator = pipeline.finish_interval(self.interval, &mut profile);
        aggregator.finish(&mut profile, |ids| source.task_cgroup(ids));
        let warning = source.cgroups.container_name_warning(&profile);
        profile.recording.warnings.extend(warning);
        profile
    }
}

fn take_warnings(source: &mut KernelSource, pipeline: &mut LivePipeline) -> Vec<Warning> {
    let (findings, mut warnings) = (&mut pipeline.findings, Vec::new());
    if std::mem::take(&mut source.has_lost_records) {
        let message = "records of mappings came faster than they were read, so some user stacks are [unknown]; give bpfprof more CPU, as with nice -n -10";
        warnings.push(Warning::new("lost-mappings", message));
    }
    warnings.extend(source.listing_error.take().map(|error| {
        let message = format!("threads could not be listed ({error}), so the waits of those that stayed blocked are missing; check `ulimit -n` and free memory");
        Warning::new("resource-limit", message)
    }));
    if std::mem::take(&mut findings.saw_unknown_process)
        && !preflight::has_capability(CapabilitySet::SYS_PTRACE)
    {
        warnings.push(preflight::without_ptrace().as_warning("no-ptrace"));
    }
    if std::mem::take(&mut findings.saw_other_pid_namespace) {
        warnings.extend(
            preflight::outside_pid_namespace().map(|error| error.as_warning("own-pid-namespace")),
        );
    }
    warnings
}
