//! Runs the pipeline on the live kernel. The pipeline has no clock, so all that depends on the passing
//! of time is decided here: when to drain, rescan, evict and end an interval.

mod intervals;
mod moved_text;
mod probes;
#[cfg(test)]
mod replay;
mod scanner;
mod source;

use std::time::{Duration, Instant};

use anyhow::Result;
use bpfprof_pipeline::{Aggregator, AggregatorOptions, Event, Pipeline, PipelineOptions};
use bpfprof_profile::Profile;
use profiler_ebpf::abi::MAX_KERNEL_FRAMES;

use crate::capture::{Capture, Counter, SamplingEvent};
use crate::filter::{CgroupFilter, Target};
use crate::host::LinuxHost;
use crate::jit::JitOptions;
use crate::os::{capabilities, clock, signals};
use crate::symbols::Symbolizer;
use crate::uprobes::{AllocationOptions, SampledCommand, Uprobes};
use crate::worker::StoppingWorker;
use crate::{preflight, procfs};
use intervals::{Cut, Intervals};
use probes::{ProbeFindings, TargetProbes};
use scanner::Scanner;
use source::KernelSource;

const HOUSEKEEPING_INTERVAL: Duration = Duration::from_millis(500);
/// The interval of housekeeping while no process starts, exits or maps code.
const IDLE_HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(1);
/// A sample in JIT code waits at most this long for its process's symbols to be read.
const JIT_SAMPLE_TIMEOUT_NANOSECONDS: u64 = 1_000_000_000;
/// The end of a recording waits at most this long for JIT symbols and machine code.
const FINAL_JIT_TIMEOUT: Duration = Duration::from_secs(20);

/// The start of a recording waits at most this long for the programs of runtimes to be loaded. On a
/// slow and busy machine, the verifier alone can take seconds for the JVM's.
const RUNTIMES_TIMEOUT: Duration = Duration::from_secs(5);

type LivePipeline = Pipeline<LinuxHost, Aggregator>;

pub struct RecorderOptions<'a> {
    /// Whether samples of the idle loop are kept.
    pub keep_idle: bool,
    /// The memory budget of one interval's stacks and rows.
    pub budget_bytes: usize,
    /// See [`preflight::kernel_text_start`].
    pub kernel_text_start: Option<u64>,
    pub jit: JitOptions,
    pub wants_service_names: bool,
    pub allocations: Option<AllocationOptions>,
    pub command: SampledCommand<'a>,
}

pub struct Recorder {
    source: KernelSource,
    pipeline: LivePipeline,
    scanner: Scanner,
    intervals: Intervals,
    probes: Option<TargetProbes>,
    probe_findings: ProbeFindings,
    last_housekeeping: Instant,
}

/// The unwinder's and the symbolizer's workers, while they are being stopped in the background.
pub struct StoppingWorkers([StoppingWorker; 2]);

impl Recorder {
    /// Reads the processes that are already running. Sampling waits for [`Self::start`].
    pub fn new(
        target: &Target,
        mut capture: Capture,
        cgroups: CgroupFilter,
        symbolizer: Symbolizer,
        options: RecorderOptions,
    ) -> Result<Self> {
        let RecorderOptions {
            keep_idle,
            budget_bytes,
            kernel_text_start,
            jit,
            wants_service_names,
            allocations,
            command,
        } = options;
        let max_stack = preflight::sysctl("kernel.perf_event_max_stack").unwrap_or(i64::MAX);
        let kernel_walker_depth = MAX_KERNEL_FRAMES.min(max_stack as usize).max(1);
        let mut host = LinuxHost::new(&mut capture.program, symbolizer, jit, wants_service_names)?;
        // A user who names a process, or records waits or events, may care about one that seldom runs.
        let samples_cpu_time = capture
            .event
            .counter()
            .is_some_and(|counter| [Counter::CLOCK, Counter::CYCLES].contains(counter))
            && capture.program.off_cpu.is_none()
            && allocations.is_none();
        host.skips_dormant = samples_cpu_time && !target.selects_tasks();
        let options = PipelineOptions { keep_idle, kernel_text_start, kernel_walker_depth };
        let samples_all_time =
            capture.event == SamplingEvent::CLOCK && target.request.cpus.is_empty();
        let allocation_interval = allocations.map_or(0, |options| options.interval);
        let aggregation = AggregatorOptions { budget_bytes, samples_all_time, allocation_interval };
        let mut pipeline = Pipeline::new(host, Aggregator::new(0, aggregation), options);
        let mut source = KernelSource::new(capture, cgroups, target);
        scanner::scan_all(&source, &mut pipeline);
        if source.capture.program.uprobes.is_some() {
            pipeline.ingest(&mut source, clock::now());
        }
        let probes = TargetProbes::new(target, &mut source, &mut pipeline, allocations, command)?;
        let (scanner, intervals) = (Scanner::default(), Intervals::new(aggregation));
        Ok(Self {
            source,
            pipeline,
            scanner,
            intervals,
            probes,
            probe_findings: ProbeFindings::default(),
            last_housekeeping: Instant::now(),
        })
    }

    pub fn capture(&self) -> &Capture {
        &self.source.capture
    }

    pub fn uprobes(&self) -> Option<&Uprobes> {
        self.probes.as_ref().map(|probes| &probes.uprobes)
    }

    pub fn expect_runtime(&mut self, runtime: bpfprof_runtimes::RuntimeId) {
        self.pipeline.host.expect_runtime(runtime);
    }

    pub fn walks_runtimes(&self) -> bool {
        self.pipeline.host.walks_runtimes()
    }

    pub fn start(&mut self) {
        // The processes that are already running then have their runtimes' frames from the first sample.
        self.poll();
        self.pipeline.host.wait_for_runtimes(RUNTIMES_TIMEOUT);
        self.pipeline.host.skips_dormant = false;
        self.uprobes().into_iter().for_each(Uprobes::start);
        self.source.capture.set_tracking(true);
        if self.source.cgroups.selects_some() && self.source.list_threads(false).is_some() {
            // That listing has sent the paths of the threads' cgroups. The next stops tracking the rejected ones.
            self.poll();
        }
        let (listing, start) = (self.source.list_threads(false), clock::now());
        self.source.capture.set_sampling(true);
        self.pipeline.sink.start = start;
        listing.into_iter().for_each(|listing| self.pipeline.ingest_event(start, listing));
    }

    /// Returns how many CPU samples the present interval has.
    pub fn samples(&self) -> u64 {
        self.pipeline.sink.cpu_samples
    }

    /// Returns when the next [`Self::poll`] is due if only samples are arriving, and otherwise `None`.
    /// A perf map has no times and must be read soon after each sample, so a process that writes one is never idle.
    pub fn idle_until(&self) -> Option<Instant> {
        let (source, findings) = (&self.source, &self.pipeline.findings);
        let is_idle = source.is_idle
            && !self.pipeline.host.jit.expects_symbols()
            && !self.pipeline.is_waiting_for_jit()
            && !self.scanner.is_releasing;
        let has_housekeeping = source.needs_full_scan
            || !source.maybe_exited.is_empty()
            || !findings.out_of_date.is_empty()
            || self.scanner.has_work();
        let due = self.last_housekeeping
            + if has_housekeeping { HOUSEKEEPING_INTERVAL } else { IDLE_HOUSEKEEPING_INTERVAL };
        is_idle.then(|| source.cgroups.next_retry().map_or(due, |retry| retry.min(due)))
    }

    /// Drains the kernel's buffers, and processes the events up to the ordering watermark.
    pub fn poll(&mut self) {
        let Self { source, pipeline, scanner, intervals, probes, .. } = self;
        // A mapping's record is in its buffer before its code can run. So for a sample from before
        // this moment, the drain that follows has every record that the sample depends on.
        let (watermark, now) = (clock::now(), Instant::now());
        pipeline.ingest(source, intervals.cut.map_or(watermark, |cut| cut.time));
        let remapped = std::mem::take(&mut pipeline.findings.remapped);
        if let Some(probes) = probes {
            probes.follow(remapped, source, pipeline);
        }
        pipeline.host.jit.poll(None);
        pipeline.release_jit_samples(watermark.saturating_sub(JIT_SAMPLE_TIMEOUT_NANOSECONDS));
        source.update_cgroups();
        if pipeline.has_many_unsubmitted_offsets() {
            pipeline.exchange_symbols();
        }
        scanner.want_rescan(pipeline.findings.to_rescan.drain());
        scanner.release_files(source, pipeline);
        intervals.end_if_ready(source, pipeline);
        if now >= self.last_housekeeping + HOUSEKEEPING_INTERVAL {
            self.do_housekeeping();
            self.last_housekeeping = now;
        }
    }

    /// Looks for the changes that no record reports, and keeps memory within its bounds.
    fn do_housekeeping(&mut self) {
        let Self { source, pipeline, scanner, .. } = self;
        if source.capture.add_new_cpus() {
            pipeline.ingest_event(clock::now(), Event::RecordsLost);
            source.needs_full_scan = true;
        }
        let out_of_date = std::mem::take(&mut pipeline.findings.out_of_date);
        if std::mem::take(&mut source.needs_full_scan) {
            scanner::scan_all(source, pipeline);
        } else {
            scanner.want_rescan(out_of_date);
            scanner.rescan(source, pipeline);
        }
        scanner::find_exits(source, pipeline);
        source.throttling.iter_mut().for_each(|throttling| throttling.update());
        pipeline.host.files.evict_roots();
        // A binary that is rewritten in place loses the names of the offsets that wait, so only a long session takes that risk.
        match self.intervals.is_continuous() {
            true => pipeline.exchange_due_symbols(),
            false => pipeline.exchange_symbols(),
        }
        pipeline.host.jit.fetch_code();
        pipeline.symbolize_exited_jit_processes();
        self.probes.iter_mut().for_each(|probes| probes.do_housekeeping(pipeline));
        pipeline.sink.compact(pipeline.complete_until(), procfs::exists);
    }

    /// Ends the present interval now, unless an earlier cut is still pending. With
    /// `refreshes_jit_symbols`, the runtimes that list their code on request are attached to for it.
    pub fn cut(&mut self, refreshes_jit_symbols: bool) {
        if self.intervals.cut.is_none() {
            let time = clock::now();
            self.intervals.cut = Some(Cut { time, refreshes_jit_symbols });
            let _raised = capabilities::raise();
            self.source
                .list_threads(false)
                .into_iter()
                .for_each(|listing| self.pipeline.ingest_event(time, listing));
        }
    }

    /// Returns how long the target has been throttled since the last call.
    pub fn take_throttled_seconds(&mut self) -> Option<f64> {
        self.source.take_throttled_seconds()
    }

    pub fn ignore_throttling(&mut self) {
        self.source.throttling = None;
    }

    /// Whether an interval has been cut, and its profile has not been taken yet.
    pub fn is_ending_interval(&self) -> bool {
        self.intervals.is_ending()
    }

    /// Returns the intervals that are complete. Their recordings lack the settings and the losses.
    pub fn take_profiles(&mut self) -> Vec<Profile> {
        self.intervals.take_ready(&mut self.source, &mut self.pipeline)
    }

    /// Stops sampling, and waits for the last walks and symbols.
    pub fn stop(&mut self) -> StoppingWorkers {
        let Self { source, pipeline, intervals, .. } = self;
        source.capture.set_sampling(false);
        let end = clock::now();
        source.capture.set_tracking(false);
        let finish_probes = self.probes.take().map(TargetProbes::stop);
        if let Some(listing) = source.list_threads(true) {
            pipeline.ingest_event(end, listing);
            // A thread that runs before its stack has been read reports its wait itself, so the buffers are drained meanwhile.
            while pipeline.unwound_until() <= end && !signals::is_cancelled() {
                pipeline.ingest(source, clock::now());
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        pipeline.ingest(source, u64::MAX);
        // These offsets are symbolized while the last walks are being finished.
        pipeline.exchange_symbols();
        let unwinder = pipeline.host.stop_unwinder();
        pipeline.advance(u64::MAX);

        let deadline = Instant::now() + FINAL_JIT_TIMEOUT;
        let wait_for_jit = |host: &mut LinuxHost| {
            while !host.jit.poll(Some(end)) && Instant::now() < deadline && !signals::is_cancelled()
            {
                std::thread::sleep(Duration::from_millis(1));
            }
        };
        wait_for_jit(&mut pipeline.host);
        pipeline.release_jit_samples(u64::MAX);
        pipeline.host.jit.fetch_code();
        wait_for_jit(&mut pipeline.host);

        source.cgroups.resolve_pending(true);
        self.probe_findings = finish_probes.map(|finish| finish(pipeline)).unwrap_or_default();
        intervals.end(end, source, pipeline);
        StoppingWorkers([unwinder, pipeline.host.symbols.stop()])
    }

    /// After [`Self::stop`], returns the remaining intervals. The last has the overhead of the workers.
    pub fn finish(
        mut self,
        StoppingWorkers([unwinder, symbolizer]): StoppingWorkers,
    ) -> (Vec<Profile>, Capture) {
        let mut profiles = self.intervals.take_all(&self.source, &mut self.pipeline);
        if let Some(Profile { recording, .. }) = profiles.last_mut() {
            recording.overhead = Some(
                unwinder.overhead()
                    + symbolizer.overhead()
                    + self.pipeline.host.jit.finish()
                    + self.probe_findings.overhead,
            );
            self.probe_findings.add_to(recording);
            recording.throttled_seconds = self.source.take_throttled_seconds();
        }
        self.pipeline.leak_symbol_cache();
        (profiles, self.source.capture)
    }
}
