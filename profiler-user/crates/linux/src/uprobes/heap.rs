//! Runs the allocation probes: measures their cost, holds it to the limit, and says what they saw.

use std::collections::BTreeSet;
use std::sync::mpsc;

use anyhow::{Result, anyhow};
use bpfprof_binary::probes::{Allocator, Role};
use bpfprof_pipeline::{MappedFile, ProbePause};
use bpfprof_profile::text::{count, percent, printable};
use bpfprof_profile::{AllocationProbes, Warning};
use bpfprof_runtimes::RuntimeId;
use profiler_ebpf::abi::{CpuCounters, MAX_LIVE_ALLOCATIONS};

use super::calibration;
use super::finder::ProbedFile;
use super::limiter::{RateLimiter, Stage, Usage};
use super::placed::PlacedProbes;
use crate::capture::{AllocationMaps, Uprobe, UprobePrograms};
use crate::os::clock;

/// The first window after a pause stands for that pause, so its interval is halved this many times.
const WINDOW_SHIFT: u64 = 4;
const CALIBRATION_INTERVAL_SECONDS: f64 = 2.0;
/// If the probes take more than this share of a window, the rest is too uncertain to scale by.
const MAX_SHARE_TO_SCALE: f64 = 0.5;
/// So is the estimate from fewer windows than this.
const MIN_WINDOWS: u64 = 10;
/// What the probes may cost a running target beyond its limit, and what they may cost a command, which serves nobody yet
/// and allocates most while it starts.
const BURST_SECONDS: [f64; 2] = [0.2, 2.0];
const MAX_ALLOCATORS: usize = 16;

#[derive(Clone, Copy)]
pub struct AllocationOptions {
    /// The mean number of bytes between two samples.
    pub interval: u64,
    /// The share of the target's CPU time that the probes may take.
    pub limit: Option<f64>,
}

pub struct HeapOutcome {
    pub probes: AllocationProbes,
    /// Whether every `free` was probed from the start to the end.
    pub saw_every_free: bool,
    pub warnings: Vec<Warning>,
}

/// The usage at two moments.
type Span = [Usage; 2];

pub struct HeapProbes {
    maps: AllocationMaps,
    options: AllocationOptions,
    pub calibration_probes: Vec<Uprobe>,
    /// The seconds that an emulated and a stepped hit take, and when that was measured.
    hit_seconds: ([f64; 2], f64),
    /// The counts of emulated and stepped hits, and the nanoseconds of walks, at `usage`.
    counted: [u64; 3],
    usage: Usage,
    limiter: Option<RateLimiter>,
    stage: Stage,
    /// The last span in which requests were probed, and the pause that has no window yet.
    window: Span,
    pause: Option<Span>,
    pauses: mpsc::Sender<ProbePause>,
    paused_seconds: f64,
    /// The CPU time and the cost of the windows that pauses were estimated from.
    in_windows: [f64; 2],
    windows: u64,
    allocators: BTreeSet<String>,
    runtimes: BTreeSet<RuntimeId>,
}

impl HeapProbes {
    pub fn new(
        programs: &UprobePrograms,
        maps: AllocationMaps,
        options: AllocationOptions,
        is_command: bool,
        pauses: mpsc::Sender<ProbePause>,
    ) -> Result<Self> {
        let calibration_probes = calibration::attach(programs).map_err(|error| anyhow!("cannot place a uprobe: {error:#}\n  use sudo; before Linux 6.10, uprobes need CAP_SYS_ADMIN"))?;
        Ok(Self {
            maps,
            options,
            calibration_probes,
            hit_seconds: (calibration::measure(), clock::now() as f64 / 1e9),
            counted: [0; 3],
            usage: Usage::default(),
            limiter: options
                .limit
                .map(|share| RateLimiter::new(share, BURST_SECONDS[usize::from(is_command)])),
            stage: Stage::Everything,
            window: Span::default(),
            pause: None,
            pauses,
            paused_seconds: 0.0,
            in_windows: [0.0; 2],
            windows: 0,
            allocators: BTreeSet::new(),
            runtimes: BTreeSet::new(),
        })
    }

    /// Takes what a file that the target has mapped turned out to hold.
    pub fn note(&mut self, ProbedFile { file, sites, .. }: &ProbedFile, allocator: &Allocator) {
        let go = || RuntimeId::all().find(|runtime| allocator.is_go && runtime.name() == "Go");
        self.runtimes.extend(file.runtime().or_else(go));
        if !sites.is_empty() {
            self.maps.note_sites(sites);
            let name = printable(&file.path.file_name().unwrap_or_default().to_string_lossy());
            let is_told_by_name = name.contains(&allocator.family);
            let name = if is_told_by_name {
                name
            } else {
                format!("{name} ({})", printable(&allocator.family))
            };
            self.allocators.extend((self.allocators.len() < MAX_ALLOCATORS).then_some(name));
        }
    }

    fn sum(&self, counter: impl Fn(&CpuCounters) -> u64) -> u64 {
        self.maps.counters().iter().map(counter).sum()
    }

    fn measure(&mut self, placed: &mut PlacedProbes) -> Usage {
        let each = self
            .maps
            .counters()
            .into_iter()
            .map(|cpu| [cpu.emulated_hits, cpu.stepped_hits, cpu.nanoseconds]);
        let counted = each.fold([0; 3], |sum, cpu| [0, 1, 2].map(|index| sum[index] + cpu[index]));
        let [emulated, stepped, walks] =
            [0, 1, 2].map(|index| counted[index].saturating_sub(self.counted[index]) as f64);
        let (time, cpu) = (clock::now() as f64 / 1e9, placed.cpu_seconds());
        let ([per_emulated, per_stepped], measured_at) = self.hit_seconds;
        // The time of walks is that of all samples, so it counts only while probes are being hit.
        let cost = if emulated + stepped > 0.0 {
            emulated * per_emulated + stepped * per_stepped + walks / 1e9
        } else {
            0.0
        };
        if cost > 0.0 && time > measured_at + CALIBRATION_INTERVAL_SECONDS {
            let [emulated, stepped] = calibration::measure();
            self.hit_seconds =
                ([per_emulated.midpoint(emulated), per_stepped.midpoint(stepped)], time);
        }
        (self.counted, self.usage) = (counted, Usage { time, cpu, cost: self.usage.cost + cost });
        self.usage
    }

    pub fn start(&mut self, placed: &mut PlacedProbes) {
        self.measure(placed);
        self.maps.set_sampling(Some(0));
    }

    /// Measures the time since the last call, and changes the probes as the limit demands.
    pub fn regulate(&mut self, placed: &mut PlacedProbes) {
        let span = [self.usage, self.measure(placed)];
        if self.stage != Stage::Paused {
            self.window = span;
            self.send_pause();
        }
        let next = self
            .limiter
            .as_mut()
            .map_or(self.stage, |limiter| limiter.next_stage(span[1] - span[0]));
        match (self.stage, next) {
            (Stage::Everything, Stage::Requests) => placed.keep_roles(Role::takes_samples),
            (Stage::Requests, Stage::Requests) => self.maps.set_sampling(Some(0)),
            (Stage::Requests, Stage::Paused) => {
                self.maps.set_sampling(None);
                placed.keep_roles(|_| false);
                self.pause = Some([self.usage; 2]);
            }
            // A probe that is placed beside its old self would count each call twice.
            (Stage::Paused, Stage::Requests) if placed.is_closing() => return,
            (Stage::Paused, Stage::Requests) => {
                placed.keep_roles(Role::takes_samples);
                let end = self.measure(placed);
                self.pause = self.pause.map(|[start, _]| [start, end]);
                self.maps.set_sampling(Some(WINDOW_SHIFT));
            }
            _ => {}
        }
        self.stage = next;
    }

    fn send_pause(&mut self) {
        let Some(pause) = self.pause.take() else { return };
        let [paused, probed] = [pause, self.window].map(|[start, end]| end - start);
        let [time, window] = [pause, self.window]
            .map(|[start, end]| (start.time * 1e9) as u64..(end.time * 1e9) as u64);
        (self.paused_seconds, self.windows) = (self.paused_seconds + paused.time, self.windows + 1);
        self.in_windows = [self.in_windows[0] + probed.cpu, self.in_windows[1] + probed.cost];
        // The receiver outlasts the probes.
        let _ = self.pauses.send(ProbePause { time, window, factor: paused.work_over(probed) });
    }

    /// Ends sampling. A pause that has no whole window after it is estimated from the one before it.
    pub fn stop(&mut self, placed: &mut PlacedProbes) -> HeapOutcome {
        self.maps.set_sampling(None);
        let end = self.measure(placed);
        if self.stage == Stage::Paused {
            self.pause = self.pause.map(|[start, _]| [start, end]);
        }
        self.send_pause();
        let probes = AllocationProbes {
            interval_bytes: self.options.interval,
            samples: self.sum(|cpu| cpu.allocations_sampled),
            allocators: self.allocators.clone(),
            probe_hits: self.counted[0] + self.counted[1],
            probe_seconds: end.cost,
            // The last moments of a process that has been reaped are not known.
            target_cpu_seconds: end.cpu.max(end.cost),
            paused_seconds: self.paused_seconds,
        };
        HeapOutcome {
            warnings: self.warnings(probes.samples),
            saw_every_free: self.stage == Stage::Everything,
            probes,
        }
    }

    fn warnings(&self, samples: u64) -> Vec<Warning> {
        let own_heap = |runtime: &RuntimeId| {
            Warning::new(
                "runtime-heap",
                format!(
                    "--alloc sees only native allocations, and {} {}",
                    runtime.name(),
                    runtime.own_heap()
                ),
            )
        };
        let mut warnings = Vec::from_iter(self.runtimes.iter().map(own_heap));
        if self.allocators.is_empty() && self.runtimes.is_empty() {
            let message = "no file of the target has symbols for malloc and free, so no allocation was seen; if an allocator is linked in, leave the program unstripped";
            warnings.push(Warning::new("no-allocator", message));
        }
        // Each thread may be within a sampled call at the end.
        let unseen = samples.saturating_sub(self.sum(|cpu| cpu.allocations_followed));
        if let (Some(limit), true) = (self.options.limit, self.stage != Stage::Everything) {
            let [cpu, cost] = self.in_windows;
            let allocated = match self.paused_seconds {
                0.0 => "allocated bytes are complete".into(),
                seconds if cost > cpu * MAX_SHARE_TO_SCALE || self.windows < MIN_WINDOWS => {
                    format!(
                        "allocated bytes are only a rough estimate, which misses whatever happened only in the {seconds:.1} s for which the other probes were paused"
                    )
                }
                seconds => format!(
                    "allocated bytes are estimated for the {seconds:.1} s in which the other probes were paused"
                ),
            };
            let message = format!(
                "the probes took over {} of the target's CPU time, so frees were no longer probed: retained bytes are unknown, and {allocated}; --alloc-limit none lifts the limit",
                percent(limit)
            );
            warnings.push(Warning::new("alloc-limit", message));
        } else if unseen > 1 + samples / 100 {
            let message = format!(
                "{} of {} sampled allocations cannot count as retained, because their function's return was not seen or {} were live already; for the latter, give --alloc a larger size",
                count(unseen),
                count(samples),
                count(MAX_LIVE_ALLOCATIONS.into())
            );
            warnings.push(Warning::new("retained-incomplete", message));
        }
        warnings
    }
}
