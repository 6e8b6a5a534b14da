//! A capture and its collector, from loading the program to the finished profile.

use std::time::Duration;

use anyhow::Result;
use bpfprof_profile::{Profile, Recording, Warning};
use tokio::time::Instant;

use super::cost::Meter;
use super::describe::describe;
use super::sampling::{Sampling, Unwind};
use crate::capture::{Capture, Counter, Marks, Settings, Totals, Tracing, host};
use crate::collect::{Collector, Keep};
use crate::jit::{self, Jit};
use crate::os::{capabilities, limits, threads};
use crate::symbols::{Namer, kernel};
use crate::target::{Cgroups, Target};

/// While more than sampling is going on, the buffers are drained at least this often,
const LONGEST_WAIT: Duration = Duration::from_millis(100);
/// and at most this often, however many processes start.
const SHORTEST_WAIT: Duration = Duration::from_millis(4);

/// While an interval is being ended.
const CUTTING_WAIT: Duration = Duration::from_millis(15);

/// What the subcommand decides.
#[derive(Default)]
pub struct Plan {
    pub default_hertz: u64,
    /// Without `-e`, sample the clock even where there are cycles, since time is what is needed.
    pub wants_time: bool,
    pub wants_lines: bool,
    pub irq_times: bool,
    pub keep_code: bool,
    pub off_cpu: bool,
    pub verbose: bool,
}

pub struct Session {
    capture: Capture,
    collector: Collector,
    /// What is true of every interval.
    recording: Recording,
    /// As of the last profile.
    reported: Totals,
    last_drained: Instant,
}

impl Session {
    pub fn open(sampling: &Sampling, target: &Target, plan: &Plan) -> Result<Self> {
        let rate = sampling.rate(plan.default_hertz);
        host::check(rate)?;
        let debug_dirs = sampling.debug_dirs.checked()?;
        let cgroups = Cgroups::resolve(&target.request, &sampling.runtime_roots)?;
        let namer = Namer::start(debug_dirs, plan.wants_lines)?;
        // All that the user named has been looked at.
        let _sampler = capabilities::raise();
        let text_start = kernel::text_start();
        let mut capture = Capture::open(&Settings {
            target,
            hierarchies: cgroups.hierarchies(),
            counter: sampling.event.or(plan.wants_time.then_some(Counter::CLOCK)),
            off_cpu: plan.off_cpu,
            rate,
            tracing: match (plan.irq_times, text_start.is_none()) {
                (true, _) => Tracing::Time,
                (_, true) => Tracing::Follow,
                _ => Tracing::Off,
            },
            use_tables: sampling.unwind == Unwind::Auto,
            kernel_walker: sampling.kernel_walker,
            verbose: plan.verbose,
        })?;
        let describer = capture.program.describer()?;
        let describe = Box::new(move |address| describer.describe(address));
        let kernel = kernel::Symbols::new(describe, text_start, kernel::loaded_modules());
        let uname = rustix::system::uname();
        let recording = Recording {
            host: uname.nodename().to_string_lossy().into_owned(),
            kernel: host::release(),
            architecture: std::env::consts::ARCH.into(),
            event: capture.counter.to_string(),
            rate,
            target: target.describe(),
            off_cpu: plan.off_cpu,
            has_target: target.selects_tasks(),
            handlers: plan.irq_times.then(Vec::new),
            sees_hardirqs: capture.counter.sees_hardirqs(),
            warnings: Vec::from_iter(
                kernel::check().err().map(|it| it.as_warning("kernel-names-hidden")),
            ),
            ..Recording::default()
        };
        let jit = Jit::new(jit::Settings {
            may_ask: sampling.may_attach(target),
            keep_code: plan.keep_code,
        });
        let keep = Keep {
            idle: sampling.idle,
            bytes: sampling.memory_limit.min(limits::memory_bytes() / 4) as usize,
        };
        let collector = Collector::new(target, cgroups, kernel, keep, namer, jit, &mut capture)?;
        Ok(Self {
            capture,
            collector,
            recording,
            reported: Totals::default(),
            last_drained: Instant::now(),
        })
    }

    /// What the user should know before the recording runs.
    pub fn notices(&self) -> &[Warning] {
        &self.capture.notices
    }

    pub fn marks(&self) -> &Marks {
        &self.capture.program.marks
    }

    pub fn samples(&self) -> u64 {
        self.collector.count()
    }

    pub fn start(&mut self) {
        let _sampler = capabilities::raise();
        self.collector.start(&mut self.capture);
        log::debug!("sampling has started");
    }

    pub async fn wants_draining(&self) {
        // This blocks, since a thread that slept in tokio would be woken by every record.
        let rest = || std::thread::sleep(SHORTEST_WAIT.saturating_sub(self.last_drained.elapsed()));
        let latest = match self.collector.calm_until() {
            _ if self.collector.is_cutting() => self.last_drained + CUTTING_WAIT,
            // Waking up costs more than the samples of a low rate do.
            Some(time) => time.into(),
            None => {
                rest();
                self.last_drained + LONGEST_WAIT
            }
        };
        let _ = tokio::time::timeout_at(latest, self.capture.wake.notified()).await;
        rest();
    }

    pub fn pump(&mut self) {
        let _sampler = capabilities::raise();
        self.last_drained = Instant::now();
        self.collector.pump(&mut self.capture);
    }

    pub fn cut(&mut self, asks_runtimes: bool) {
        self.collector.cut(asks_runtimes);
    }

    /// The intervals that have ended and have their names.
    pub fn take_profiles(&mut self) -> Vec<Profile> {
        let _sampler = capabilities::raise();
        let mut profiles = self.collector.take_profiles(&mut self.capture);
        profiles
            .iter_mut()
            .for_each(|it| describe(it, &self.recording, &self.capture, &mut self.reported));
        profiles
    }

    /// The intervals that are left, of which there is at least one. The last has the overhead of the
    /// BPF program and the workers.
    pub fn finish(mut self) -> (Vec<Profile>, Meter) {
        let _sampler = capabilities::raise();
        let workers = self.collector.stop(&mut self.capture);
        let mut meter = Meter::at_end_of_sampling(self.capture.bytes_of_rings());
        let mut profiles = self.collector.finish(workers);
        profiles
            .iter_mut()
            .for_each(|it| describe(it, &self.recording, &self.capture, &mut self.reported));
        log::debug!("{:?}", self.reported);
        let mut capture = self.capture;
        capture.close_rings();
        meter.note_closed_rings();
        // Closing events and maps waits for other CPUs, which drawing need not.
        let _ = threads::spawn("close", move || drop(capture));
        (profiles, meter)
    }
}
