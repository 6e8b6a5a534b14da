//! A capture and its collector, from loading the program to the finished profile.

use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep_until};

use super::sampling::{Sampling, Unwind};
use crate::capture::{Capture, Marks, Settings, Totals, Tracing, host};
use crate::collect::Collector;
use crate::jit::Jit;
use crate::profile::text::count;
use crate::profile::{Overhead, Profile, Recording, Warning};
use crate::symbols::{Namer, kernel};
use crate::target::{Cgroups, Target, procfs};

/// The buffers are drained at least this often,
const LONGEST_WAIT: Duration = Duration::from_millis(100);
/// and at most this often, however many processes start.
const SHORTEST_WAIT: Duration = Duration::from_millis(4);

pub struct Session {
    capture: Capture,
    collector: Collector,
    recording: Recording,
    last_drained: Instant,
}

impl Session {
    pub fn open(
        sampling: &Sampling,
        target: &Target,
        default_hertz: u64,
        wants_lines: bool,
        verbose: bool,
    ) -> Result<Self> {
        let rate = sampling.rate(default_hertz);
        host::check(rate)?;
        let debug_dirs = sampling.debug_dirs.checked()?;
        let cgroups = Cgroups::resolve(&target.request, &sampling.runtime_roots)?;
        let text_start = kernel::text_start();
        let mut capture = Capture::open(&Settings {
            target,
            hierarchies: cgroups.hierarchies(),
            counter: sampling.event,
            rate,
            tracing: match (sampling.irq_times, text_start.is_none()) {
                (true, _) => Tracing::Time,
                (_, true) => Tracing::Follow,
                _ => Tracing::Off,
            },
            use_tables: sampling.unwind == Unwind::Auto,
            kernel_walker: sampling.kernel_walker,
            verbose,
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
            has_target: target.selects_tasks(),
            handlers: sampling.irq_times.then(Vec::new),
            sees_hardirqs: capture.counter.sees_hardirqs(),
            warnings: Vec::from_iter(
                kernel::check().err().map(|it| it.as_warning("kernel-names-hidden")),
            ),
            ..Recording::default()
        };
        let namer = Namer::start(debug_dirs, wants_lines);
        let jit = Jit::new(sampling.for_jit(target));
        let collector =
            Collector::new(target, cgroups, kernel, sampling.idle, namer, jit, &mut capture);
        Ok(Self { capture, collector, recording, last_drained: Instant::now() })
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
        self.recording.start_unix_nanoseconds = jiff::Timestamp::now().as_nanosecond() as i64;
        self.collector.start(&mut self.capture);
        log::debug!("sampling has started");
    }

    pub async fn wants_draining(&self) {
        let _ =
            tokio::time::timeout_at(self.last_drained + LONGEST_WAIT, self.capture.wake.notified())
                .await;
        sleep_until(self.last_drained + SHORTEST_WAIT).await;
    }

    pub fn pump(&mut self) {
        self.last_drained = Instant::now();
        self.collector.pump(&mut self.capture);
    }

    /// The profile's overhead is that of the BPF program and the workers alone.
    pub fn finish(mut self) -> Profile {
        self.recording.warnings.splice(..0, self.capture.notices.clone());
        let mut profile = self.collector.finish(&mut self.capture, self.recording);
        let totals = self.capture.totals();
        log::debug!("{totals:?}");
        let recording = &mut profile.recording;
        recording.overhead.get_or_insert_default().cpu_seconds +=
            totals.bpf_nanoseconds as f64 / 1e9;
        recording.lost_samples = totals.dropped + totals.skipped;
        recording.warnings.extend(loss_warnings(&totals));
        let measures_time = ["cpu-clock", "cycles"].contains(&recording.event_name());
        match &mut recording.handlers {
            Some(handlers) => *handlers = self.capture.handlers(),
            None if !recording.sees_hardirqs && measures_time => {
                let message = "hardirq time is not visible to this event, and falls on the code that runs next; --irq-times measures it";
                recording.warnings.push(Warning::new("hardirq-not-visible", message));
            }
            None => {}
        }
        if let Some(seconds) = recording.throttled_seconds.filter(|seconds| *seconds > 0.0) {
            let message = format!(
                "the target was throttled by its CPU limit for {seconds:.2} s, which no sample shows; raise the limit, or run fewer threads"
            );
            recording.warnings.push(Warning::new("throttled", message));
        }
        if !recording.merged.is_empty() {
            let merged = recording.merged.join(" and ");
            let message = format!(
                "{merged} were merged to bound memory; totals are exact, and a shorter recording keeps the detail"
            );
            recording.warnings.push(Warning::new("detail-merged", message));
        }
        if profile.rows.is_empty() {
            recording.warnings.push(Warning::new("no-samples", match recording.has_target {
                true => "no samples: the target was asleep, ended too soon, or matched nothing; record longer, or raise -F",
                false => "no samples: the CPUs were idle, or the event never happened; --idle keeps the idle loop",
            }));
        }
        profile
    }
}

fn loss_warnings(totals: &Totals) -> impl Iterator<Item = Warning> {
    let dropped = format!(
        "{} samples found their buffer full; lower -F, or give bpfprof more CPU",
        count(totals.dropped)
    );
    let skipped = format!(
        "the kernel skipped {} of {} samples, of any task: it throttled, BPF maps were being updated, or the hypervisor paused a CPU; a lower -F may help",
        count(totals.skipped),
        count(totals.skipped + totals.runs)
    );
    [(totals.dropped, "lost-samples", dropped), (totals.skipped, "skipped-samples", skipped)]
        .into_iter()
        .filter(|(samples, ..)| *samples > 0)
        .map(|(_, code, message)| Warning::new(code, message))
}

/// Adds what this process has cost so far.
pub fn with_own_cost(others: Overhead) -> Overhead {
    let (cpu_seconds, peak_rss_bytes) =
        (procfs::cpu_seconds(0).unwrap_or(0.0), procfs::peak_rss("self").unwrap_or(0));
    others + Overhead { cpu_seconds, peak_rss_bytes }
}
