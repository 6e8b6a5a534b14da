//! One live session, from loading the BPF program to the finished profiles.

use std::time::Duration;

use anyhow::Result;
use bpfprof_linux::capture::{Capture, CaptureOptions, IrqTracing, PidFilter, SamplingEvent};
use bpfprof_linux::filter::children::LeftOut;
use bpfprof_linux::filter::{CgroupFilter, Target};
use bpfprof_linux::jit::JitOptions;
use bpfprof_linux::os::launch;
use bpfprof_linux::os::{capabilities, limits, threads};
use bpfprof_linux::preflight;
use bpfprof_linux::recorder::{Recorder, RecorderOptions};
use bpfprof_linux::symbols::Symbolizer;
use bpfprof_linux::uprobes::{AllocationOptions, SampledCommand, Uprobes};
use bpfprof_profile::{Profile, Recording, SampleTypes, Warning};
use bpfprof_runtimes::RuntimeId;
use tokio::time::{Instant, Interval, MissedTickBehavior};

use super::describe::{Reported, describe};
use super::overhead::OverheadMeter;
use super::sampling::{SamplingOptions, Unwind};
use super::stop::{StopCondition, or_never};

/// While more than samples are arriving, the buffers are drained at least this often.
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The buffers are drained at most this often, however many processes start.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(4);
/// The buffers are drained this often while an interval is being ended.
const ENDING_POLL_INTERVAL: Duration = Duration::from_millis(15);
/// With intervals at least this long, a runtime that lists its code on request does so for each one.
const LONG_INTERVAL: Duration = Duration::from_secs(5);

/// The choices that the subcommand makes.
#[derive(Default)]
pub struct SessionOptions<'a> {
    pub default_hertz: u64,
    /// Whether to sample `cpu-clock` by default even where there are cycles, because time is needed.
    pub wants_time: bool,
    /// Whether to read source lines and inlined frames.
    pub wants_lines: bool,
    /// Whether to read each sampled process's `OTEL_SERVICE_NAME`.
    pub wants_service_names: bool,
    pub irq_times: bool,
    pub keep_code: bool,
    pub sample_types: SampleTypes,
    pub wakers: bool,
    pub allocations: Option<AllocationOptions>,
    pub command: SampledCommand<'a>,
    pub verbose: bool,
}

/// How a session is cut into one profile after another.
pub struct IntervalSchedule {
    pub first: Duration,
    pub length: Duration,
    /// Whether the runtimes that list their code on request are attached to for each interval.
    pub refresh_jit_symbols: bool,
    pub measures_throttling: bool,
}

impl IntervalSchedule {
    pub fn regular(length: Duration, measures_throttling: bool) -> Self {
        let refresh_jit_symbols = length >= LONG_INTERVAL;
        Self { first: length, length, refresh_jit_symbols, measures_throttling }
    }
}

pub struct Session {
    recorder: Recorder,
    /// The settings, which are the same in every interval.
    recording: Recording,
    reported: Reported,
    /// The children that are not sampled, and since when their CPU time counts.
    left_out: (LeftOut, Instant),
    last_poll: Instant,
    /// The timer that ends each interval, and [`IntervalSchedule::refresh_jit_symbols`].
    cuts: Option<(Interval, bool)>,
}

impl Session {
    pub fn open(
        sampling: &SamplingOptions,
        target: &Target,
        options: &SessionOptions,
    ) -> Result<Self> {
        let rate = sampling.rate(options.default_hertz)?;
        preflight::check(rate)?;
        let debug_dirs = sampling.debug_dirs.checked()?;
        let cgroups = CgroupFilter::new(&target.request, &sampling.runtime_roots)?;
        let symbolizer = Symbolizer::start(debug_dirs, options.wants_lines)?;
        // Every path that the user gave has been opened, so lent capabilities may now be used.
        let _raised = capabilities::raise();
        let kernel_text_start = preflight::kernel_text_start();
        let capture = Capture::open(&CaptureOptions {
            target,
            hierarchies: cgroups.hierarchies(),
            event: sampling.event.clone().or(options.wants_time.then_some(SamplingEvent::CLOCK)),
            rate,
            sample_types: options.sample_types,
            wakers: options.wakers,
            allocation_interval: options.allocations.map(|allocations| allocations.interval),
            irq_tracing: match (options.irq_times, kernel_text_start) {
                (true, _) => IrqTracing::Time,
                // Without kernel symbols, only the tracepoints can tell interrupts apart.
                (false, None) => IrqTracing::Track,
                (false, Some(_)) => IrqTracing::Off,
            },
            use_tables: sampling.unwind == Unwind::Auto,
            kernel_walker: sampling.kernel_walker,
            verbose: options.verbose,
        })?;
        let hidden_symbols = preflight::check_kernel_symbols().err();
        let recording = Recording {
            host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            kernel: preflight::kernel_release(),
            architecture: std::env::consts::ARCH.into(),
            event: capture.event.to_string(),
            rate,
            target: target.describe(),
            sample_types: options.sample_types,
            has_wakers: options.wakers,
            has_target: target.selects_tasks(),
            handlers: options.irq_times.then(Vec::new),
            sees_hardirqs: capture.event.sees_hardirqs(),
            warnings: Vec::from_iter(
                hidden_symbols.map(|error| error.as_warning("kernel-names-hidden")),
            ),
            ..Recording::default()
        };
        let options = RecorderOptions {
            keep_idle: sampling.idle,
            budget_bytes: sampling.memory_limit.min(limits::available_memory_bytes() / 4) as usize,
            kernel_text_start,
            jit: JitOptions {
                may_attach: sampling.may_attach(target),
                keep_code: options.keep_code,
            },
            wants_service_names: options.wants_service_names,
            allocations: options.allocations,
            command: options.command,
        };
        let recorder = Recorder::new(target, capture, cgroups, symbolizer, options)?;
        Ok(Self {
            recorder,
            recording,
            reported: Reported::new(),
            left_out: (LeftOut::of(&target.request), Instant::now()),
            last_poll: Instant::now(),
            cuts: None,
        })
    }

    /// Has the BPF program of a command's runtime loaded before sampling starts, if the command's name
    /// or its `#!` line tells the runtime.
    pub fn expect_runtime_of(&mut self, command: &std::path::Path) {
        let names = launch::program_names(command);
        if let Some(runtime) = names.iter().find_map(|name| RuntimeId::of_program(name)) {
            self.recorder.expect_runtime(runtime);
        }
    }

    pub fn walks_runtimes(&self) -> bool {
        self.recorder.walks_runtimes()
    }

    /// Returns what the user should know before the recording runs.
    pub fn notices(&self) -> &[Warning] {
        &self.recorder.capture().notices
    }

    pub fn uprobes(&self) -> Option<&Uprobes> {
        self.recorder.uprobes()
    }

    pub fn pid_filter(&self) -> &PidFilter {
        &self.recorder.capture().program.pid_filter
    }

    pub fn samples(&self) -> u64 {
        self.recorder.samples()
    }

    /// Starts sampling. Without `intervals`, the whole session is one profile.
    pub fn start(&mut self, intervals: Option<IntervalSchedule>) {
        let _raised = capabilities::raise();
        self.recorder.start();
        log::debug!("sampling has started");
        if intervals.as_ref().is_some_and(|intervals| !intervals.measures_throttling) {
            self.recorder.ignore_throttling();
        }
        self.cuts =
            intervals.map(|IntervalSchedule { first, length, refresh_jit_symbols, .. }| {
                let mut timer = tokio::time::interval_at(Instant::now() + first, length);
                timer.set_missed_tick_behavior(MissedTickBehavior::Skip);
                (timer, refresh_jit_symbols)
            });
    }

    /// The session loop. It samples until some intervals are complete and returns their profiles, or
    /// returns `None` when it is time to stop. Dropping the future loses nothing.
    pub async fn next_profiles(&mut self, stop: &mut StopCondition) -> Option<Vec<Profile>> {
        while !stop.have_targets_exited(self.pid_filter()) {
            let Self { recorder, cuts, last_poll, .. } = self;
            let cut = cuts.as_mut().map(async |(timer, refresh_jit_symbols)| {
                timer.tick().await;
                *refresh_jit_symbols
            });
            tokio::select! {
                biased;
                () = stop.reached() => break,
                refresh_jit_symbols = or_never(cut) => recorder.cut(refresh_jit_symbols),
                () = wait_until_poll_is_due(recorder, *last_poll) => {}
            }
            let _raised = capabilities::raise();
            self.last_poll = Instant::now();
            self.recorder.poll();
            let mut profiles = self.recorder.take_profiles();
            for profile in &mut profiles {
                describe(profile, &self.recording, self.recorder.capture(), &mut self.reported);
                profile.recording.throttled_seconds = self.recorder.take_throttled_seconds();
            }
            if !profiles.is_empty() {
                return Some(profiles);
            }
        }
        None
    }

    pub fn warning_of_busy_children(&self) -> Option<Warning> {
        let (left_out, since) = &self.left_out;
        left_out.warning(since.elapsed().as_secs_f64())
    }

    /// Stops sampling, and returns the remaining profiles, of which there is at least one. The last
    /// has the overhead of the BPF program and the workers.
    pub fn finish(mut self) -> (Vec<Profile>, OverheadMeter) {
        let _raised = capabilities::raise();
        let workers = self.recorder.stop();
        self.recording.warnings.extend(self.warning_of_busy_children());
        let mut meter = OverheadMeter::at_end_of_sampling(self.recorder.capture().bytes_of_rings());
        let (mut profiles, mut capture) = self.recorder.finish(workers);
        for profile in &mut profiles {
            describe(profile, &self.recording, &capture, &mut self.reported);
        }
        log::debug!("{:?}", self.reported.totals);
        capture.close_rings();
        meter.note_closed_rings();
        // Closing events and maps waits for other CPUs, and the outputs need not wait for that. If no
        // thread can be started, they are closed here.
        let _ = threads::spawn("close", move || drop(capture));
        (profiles, meter)
    }
}

async fn wait_until_poll_is_due(recorder: &Recorder, last_poll: Instant) {
    // This blocks the thread, because one that slept in tokio would be woken by every record.
    let keep_min_interval =
        || std::thread::sleep(MIN_POLL_INTERVAL.saturating_sub(last_poll.elapsed()));
    let deadline = match recorder.idle_until() {
        _ if recorder.is_ending_interval() => last_poll + ENDING_POLL_INTERVAL,
        // Waking up costs more than the samples of a low rate do.
        Some(time) => time.into(),
        None => {
            keep_min_interval();
            last_poll + MAX_POLL_INTERVAL
        }
    };
    // Either a wake-up or the deadline makes the poll due.
    let _ = tokio::time::timeout_at(deadline, recorder.capture().wake.notified()).await;
    keep_min_interval();
}
