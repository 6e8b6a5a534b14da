//! Puts events in order and adds them up into a `Profile`. Imports every folder above it.

mod arrival;
mod chores;
mod deferred;
mod in_order;
mod interpreted;
mod intervals;
mod kernel_half;
mod locations;
mod names;
mod off_cpu;
mod repeats;
mod replaced;
#[cfg(test)]
mod replay;
mod rescans;
mod samples;
mod stacks;
mod start_code;
mod user_half;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use profiler_ebpf::config::CgroupIds;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::capture::{self, Capture, Sample, Timeline};
use crate::jit::{Home, Jit};
use crate::os::limits::Limit;
use crate::process::{Change, Files, Processes};
use crate::symbols::{Namer, kernel};
use crate::target::{Cgroups, Target, Throttling};
use deferred::{Deferred, Finished};
use intervals::Intervals;
use locations::Locations;
use rescans::Rescans;
pub use samples::Keep;
use samples::Samples;

const CHORE_INTERVAL: Duration = Duration::from_millis(500);
/// While no process starts, ends or maps code.
const CALM_CHORE_INTERVAL: Duration = Duration::from_secs(1);
/// A sample in generated code waits this long at most for its process's names to be read.
const WAIT_FOR_NAMES_NANOSECONDS: u64 = 1_000_000_000;

enum Step {
    Sample(Box<Sample>),
    Process(Change),
    /// A process has mapped memory for generated code.
    Generating(Arc<Home>),
    KernelCode {
        start: u64,
        length: u64,
        name: Option<String>,
    },
    KernelModules(Vec<kernel::Loaded>),
    RescanBegan {
        pid: u32,
    },
}

pub struct Collector {
    timeline: Timeline<Step>,
    /// Every step up to this time has been taken.
    advanced_until: u64,
    cgroups: Cgroups,
    /// Only with a target, with the cgroups of its samples and whether each is watched yet.
    throttling: Option<(Throttling, FxHashMap<CgroupIds, bool>)>,
    files: Files,
    processes: Processes,
    locations: Locations,
    samples: Samples,
    /// `None` if walks go by frame pointers alone.
    deferred: Option<Deferred>,
    /// Samples in generated code, whose processes' files have not been read up to their time.
    unread: VecDeque<Finished>,
    /// The processes of which there has been a [`Step::Generating`].
    generating: FxHashSet<u32>,
    /// The kernel modules that were loaded at the last look.
    modules: Vec<kernel::Loaded>,
    /// With a filter by id, the processes that it names. Otherwise any process may be sampled.
    only: Option<Vec<u32>>,
    /// Processes that have lost a thread, perhaps their last.
    shrunk: FxHashSet<u32>,
    /// Processes that ran code of which we have no mapping, or whose code changed with no record.
    puzzling: FxHashSet<u32>,
    rescans: Rescans,
    blind: bool,
    was_blind: bool,
    /// Whether user code was sampled in a process whose mappings we lack, and outside our pid namespace.
    saw_unread: bool,
    saw_outsider: bool,
    /// Whether the last drain brought more than samples.
    saw_changes: bool,
    last_chores: Instant,
    intervals: Intervals,
}

impl Collector {
    /// Reads the processes that run already. `capture` is open, so no later change is missed.
    pub fn new(
        target: &Target,
        cgroups: Cgroups,
        kernel: kernel::Symbols,
        keep: Keep,
        namer: Namer,
        jit: Jit,
        capture: &mut Capture,
    ) -> Result<Self, Limit> {
        let mut collector = Self {
            timeline: Timeline::default(),
            advanced_until: 0,
            throttling: target
                .selects_tasks()
                .then(|| (Throttling::new(cgroups.hierarchies()), FxHashMap::default())),
            cgroups,
            files: Files::new(),
            processes: Processes::default(),
            modules: kernel.loaded.clone(),
            locations: Locations::new(kernel, namer, jit),
            samples: Samples::new(keep),
            deferred: capture.program.tables.take().map(Deferred::new).transpose()?,
            only: target.selects_ids().then(|| target.processes.clone()),
            unread: VecDeque::new(),
            generating: FxHashSet::default(),
            shrunk: FxHashSet::default(),
            puzzling: FxHashSet::default(),
            rescans: Rescans::default(),
            blind: false,
            was_blind: false,
            saw_unread: false,
            saw_outsider: false,
            saw_changes: true,
            last_chores: Instant::now(),
            intervals: Intervals::default(),
        };
        collector.scan(capture);
        Ok(collector)
    }

    pub fn start(&mut self, capture: &mut Capture) {
        self.samples.start = capture::now();
        capture.start();
    }

    /// The samples kept so far.
    pub fn count(&self) -> u64 {
        self.samples.count
    }

    /// When the next [`Self::pump`] is due, if nothing but sampling is going on. A JIT compiler's
    /// map has no times, so it must be read soon after each sample.
    pub fn calm_until(&self) -> Option<Instant> {
        let is_calm = !self.saw_changes
            && self.generating.is_empty()
            && self.unread.is_empty()
            && !self.rescans.is_releasing;
        let has_chores = self.blind
            || !self.puzzling.is_empty()
            || !self.shrunk.is_empty()
            || !self.rescans.wanted.is_empty();
        let due = self.last_chores + if has_chores { CHORE_INTERVAL } else { CALM_CHORE_INTERVAL };
        is_calm.then(|| self.cgroups.next_look().map_or(due, |it| it.min(due)))
    }

    /// Empties the kernel's buffers, and takes in all that nothing earlier can still arrive for.
    pub fn pump(&mut self, capture: &mut Capture) {
        // A mapping's record is in its buffer before its code can run. So for a sample from before
        // this moment, the drain that follows has every record that it depends on.
        let (settled, start) = (capture::now(), Instant::now());
        self.receive(capture);
        self.advance(self.intervals.cut.map_or(settled, |cut| cut.time));
        let finished = self.deferred.as_mut().map(Deferred::ready);
        self.add_finished(finished.unwrap_or_default());
        self.locations.jit.work(None);
        self.add_read(settled.saturating_sub(WAIT_FOR_NAMES_NANOSECONDS));
        self.cgroups.decide(false);
        for (cgroups, verdict) in self.cgroups.take_untold() {
            if !capture.program.judge(&cgroups, verdict) {
                self.cgroups.forget_telling();
            }
        }
        if self.locations.names.are_many_unsent() {
            self.locations.exchange_names();
        }
        self.release_files();
        if self.samples.off_cpu.has_many_ended() {
            self.samples.shed(self.counted_until());
        }
        self.watch_limits();
        self.close_interval();
        if start >= self.last_chores + CHORE_INTERVAL {
            self.do_chores(capture);
            self.last_chores = start;
        }
    }
}
