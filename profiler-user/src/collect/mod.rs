//! Puts events in order and adds them up into a `Profile`. Imports every folder above it.

mod deferred;
mod interpreted;
mod intervals;
mod locations;
mod names;
mod off_cpu;
mod replaced;
mod samples;
mod start_code;

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use profiler_ebpf::config::CgroupIds;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::capture::{self, Capture, Event, Sample, Timeline};
use crate::jit::{Home, Jit};
use crate::process::{AddressSpace, Change, Files, Processes, Region};
use crate::symbols::{Namer, kernel};
use crate::target::{Cgroups, Target, Throttling, Verdict, procfs};
use deferred::{Deferred, Finished};
use intervals::Intervals;
use locations::Locations;
use samples::{Begun, Samples};

const CHORE_INTERVAL: Duration = Duration::from_millis(500);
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
    /// A second look at a process began, and ended. It counts only if nothing changed meanwhile.
    Looking {
        pid: u32,
    },
    Looked(Change),
}

pub struct Collector {
    timeline: Timeline<Step>,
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
    /// Processes that have not changed since a second look at them began.
    unchanged: FxHashSet<u32>,
    blind: bool,
    was_blind: bool,
    /// Whether user code was sampled in a process whose mappings we lack, and outside our pid namespace.
    saw_unread: bool,
    saw_outsider: bool,
    next_chores: Instant,
    intervals: Intervals,
}

impl Collector {
    /// Reads the processes that run already. `capture` is open, so no later change is missed.
    pub fn new(
        target: &Target,
        cgroups: Cgroups,
        kernel: kernel::Symbols,
        keep_idle: bool,
        namer: Namer,
        jit: Jit,
        capture: &mut Capture,
    ) -> Self {
        let mut collector = Self {
            timeline: Timeline::default(),
            throttling: target
                .selects_tasks()
                .then(|| (Throttling::new(cgroups.hierarchies()), FxHashMap::default())),
            cgroups,
            files: Files::new(),
            processes: Processes::default(),
            modules: kernel.loaded.clone(),
            locations: Locations::new(kernel, namer, jit),
            samples: Samples::new(keep_idle),
            deferred: capture.program.tables.take().map(Deferred::new),
            only: target.selects_ids().then(|| target.processes.clone()),
            unread: VecDeque::new(),
            generating: FxHashSet::default(),
            shrunk: FxHashSet::default(),
            puzzling: FxHashSet::default(),
            unchanged: FxHashSet::default(),
            blind: false,
            was_blind: false,
            saw_unread: false,
            saw_outsider: false,
            next_chores: Instant::now() + CHORE_INTERVAL,
            intervals: Intervals::default(),
        };
        collector.scan(capture);
        collector
    }

    pub fn start(&mut self, capture: &mut Capture) {
        self.samples.start = capture::now();
        capture.start();
    }

    /// The samples kept so far.
    pub fn count(&self) -> u64 {
        self.samples.count
    }

    fn follows(&self, pid: u32, capture: &Capture) -> bool {
        self.only
            .as_ref()
            .is_none_or(|named| capture.program.marks.is_target(pid) || named.contains(&pid))
    }

    fn scan(&mut self, capture: &Capture) {
        self.timeline.push(capture::now(), Step::Process(Change::Sighted));
        let mut seen = FxHashSet::default();
        // The second pass finds children that were forked before their parent had been read.
        for pid in (0..2).flat_map(|_| procfs::pids()) {
            if seen.insert(pid) && self.follows(pid, capture) {
                self.snapshot(pid);
            }
        }
    }

    fn snapshot(&mut self, pid: u32) {
        // Changes during the reading are applied over it again, which does no harm.
        let before = capture::now();
        if let Some(change) = Change::snapshot(pid, &mut self.files) {
            if matches!(&change, Change::Snapshot { space, .. } if space.regions().any(Region::is_generated))
            {
                self.generating.remove(&pid);
                self.find_home(before, pid);
            }
            self.timeline.push(before, Step::Process(change));
        }
    }

    fn find_home(&mut self, time: u64, pid: u32) {
        if self.generating.insert(pid)
            && let Some(home) = Home::open(pid, &mut self.files)
        {
            self.timeline.push(time, Step::Generating(Arc::new(home)));
        }
    }

    /// Empties the kernel's buffers, and takes in all that nothing earlier can still arrive for.
    pub fn pump(&mut self, capture: &mut Capture) {
        // A mapping's record is in its buffer before its code can run. So for a sample from before
        // this moment, the drain that follows has every record that it depends on.
        let settled = capture::now();
        self.receive(capture);
        self.advance(self.intervals.cut.map_or(settled, |cut| cut.time));
        let finished = self.deferred.as_mut().map(Deferred::ready);
        self.add_finished(finished.unwrap_or_default());
        self.locations.jit.work(&self.files, None);
        self.add_read(settled.saturating_sub(WAIT_FOR_NAMES_NANOSECONDS));
        for (cgroups, verdict) in self.cgroups.decide(false) {
            capture.program.judge(&cgroups, verdict);
        }
        self.watch_limits();
        self.close_interval();
        if Instant::now() >= self.next_chores {
            self.do_chores(capture);
            self.next_chores = Instant::now() + CHORE_INTERVAL;
        }
    }

    fn watch_limits(&mut self) {
        let Some((throttling, seen)) = &mut self.throttling else { return };
        for (ids, watched) in seen.iter_mut().filter(|(_, watched)| !**watched) {
            if self.cgroups.place(ids).is_some_and(|place| place.wanted) {
                throttling
                    .watch(&self.cgroups.levels_in(throttling.hierarchy, ids).unwrap_or_default());
                *watched = true;
            }
        }
    }

    fn receive(&mut self, capture: &mut Capture) {
        let mut events = Vec::new();
        capture.drain(|time, event| events.push((time, event)));
        let kernel = self.locations.kernel_symbols();
        let outside_core = |(_, event): &(u64, Event)| matches!(event, Event::Sample(it) if !it.halves().0.iter().all(|at| kernel.is_core(*at)));
        if !kernel.are_hidden() && events.iter().any(outside_core) {
            self.follow_modules();
        }
        events.sort_by_key(|(time, _)| *time);
        for (time, event) in events {
            if let Some(step) = self.step_for(time, event, capture) {
                self.timeline.push(time, step);
            }
        }
    }

    /// Nothing reports a module's loading, so the list is read before a sample in one is named.
    fn follow_modules(&mut self) {
        let (now, loaded) = (capture::now(), kernel::loaded_modules());
        if loaded != self.modules {
            // We do not know since when a new module has had its place.
            for (_, start, end) in loaded.iter().filter(|module| !self.modules.contains(module)) {
                self.locations.update_kernel(now, *start, end - start, None);
            }
            self.timeline.push(now, Step::KernelModules(loaded.clone()));
            self.modules = loaded;
        }
    }

    /// Does what cannot wait for an event's turn.
    fn step_for(&mut self, time: u64, event: Event, capture: &mut Capture) -> Option<Step> {
        if let Event::Exec { pid } | Event::Fork { pid, .. } = &event {
            self.generating.remove(pid);
        }
        Some(Step::Process(match event {
            Event::Sample(sample) => {
                let verdict = self.cgroups.verdict(&sample.header.cgroups);
                if let Some((_, seen)) = &mut self.throttling {
                    seen.entry(sample.header.cgroups).or_default();
                }
                return (verdict != Verdict::Reject).then_some(Step::Sample(sample));
            }
            Event::Blocked(blocked) => {
                self.samples.off_cpu.add_times(blocked, self.samples.start);
                return None;
            }
            Event::KernelCode { start, length, name } => {
                return Some(Step::KernelCode { start, length, name });
            }
            Event::Cgroup { slot, id, parent, name } => {
                self.cgroups.learn(slot, id, parent, name);
                return None;
            }
            Event::ThreadExit { pid } => {
                self.shrunk.insert(pid);
                return None;
            }
            Event::Mapped { pid, .. } if !self.follows(pid, capture) => return None,
            Event::Mapped { pid, tid, mapping } => {
                let path = mapping.file.path.to_string_lossy();
                let name = path.rsplit('/').next().unwrap_or_default().into();
                let region = self.files.region(tid, &mapping, Some(time));
                if region.is_generated() {
                    self.find_home(time, pid);
                }
                Change::Mapped { pid, region, name }
            }
            Event::Exec { pid } => Change::Exec { pid },
            Event::Fork { pid, parent } => Change::Fork { pid, parent },
            Event::RecordsLost => {
                (self.blind, self.was_blind) = (true, true);
                Change::Blind
            }
        }))
    }

    fn advance(&mut self, until: u64) {
        for (time, step) in self.timeline.take_until(until) {
            match step {
                Step::Process(change) => self.apply(time, change),
                Step::Generating(home) => self.locations.jit.enter(time, home),
                Step::Looking { pid } => drop(self.unchanged.insert(pid)),
                Step::Looked(change)
                    if change.pid().is_some_and(|pid| self.unchanged.contains(&pid)) =>
                {
                    self.apply(time, change)
                }
                Step::Looked(_) => {}
                Step::KernelCode { start, length, name } => {
                    self.locations.update_kernel(time, start, length, name)
                }
                Step::KernelModules(loaded) => self.locations.set_kernel_modules(loaded),
                Step::Sample(sample) => self.take_sample(sample),
            }
        }
    }

    fn apply(&mut self, time: u64, change: Change) {
        self.locations.jit.apply(time, &change);
        match (&mut self.deferred, change.pid()) {
            (Some(deferred), Some(pid)) => deferred.forget(pid),
            (Some(deferred), None) => deferred.forget_all(),
            (None, _) => {}
        }
        if let Some(pid) = change.pid() {
            self.unchanged.remove(&pid);
        }
        self.processes.apply(change);
    }

    fn take_sample(&mut self, sample: Box<Sample>) {
        let Some(begun) = self.samples.begin(&sample, &mut self.locations) else { return };
        match &mut self.deferred {
            Some(deferred) if sample.rest.is_some() => {
                let pid = sample.header.pid;
                if deferred.submit(sample, begun, &mut self.processes, &self.files) {
                    self.puzzling.insert(pid);
                }
            }
            _ => {
                let space = self.processes.space(sample.header.pid).cloned();
                self.add_walked(*sample, begun, space);
            }
        }
    }

    fn add_finished(&mut self, finished: Vec<Finished>) {
        finished
            .into_iter()
            .for_each(|(sample, (begun, space))| self.add_walked(sample, begun, space));
    }

    fn add_walked(&mut self, sample: Sample, begun: Begun, space: Option<Rc<AddressSpace>>) {
        if let (Some(process), Some(known)) = (begun.generator, &space)
            && sample
                .halves()
                .1
                .iter()
                .any(|at| known.region_at(*at).is_some_and(Region::is_generated))
        {
            self.locations.jit.expect(process, sample.header.time, known, &mut self.files);
            self.unread.push_back((sample, (begun, space)));
        } else {
            self.add(&sample, begun, space.as_deref());
        }
    }

    /// Adds the samples whose names have been read, and all from before `overdue`.
    fn add_read(&mut self, overdue: u64) {
        for (sample, (begun, space)) in std::mem::take(&mut self.unread) {
            let time = sample.header.time;
            if time < overdue
                || begun.generator.is_none_or(|it| self.locations.jit.has_read(it, time))
            {
                self.add(&sample, begun, space.as_deref());
            } else {
                self.unread.push_back((sample, (begun, space)));
            }
        }
    }

    fn add(&mut self, sample: &Sample, begun: Begun, space: Option<&AddressSpace>) {
        let pid = sample.header.pid;
        if let Some(&innermost) = sample.halves().1.first() {
            if pid != 0 && space.is_none_or(|space| space.region_at(innermost).is_none()) {
                self.puzzling.insert(pid);
            }
            self.saw_unread |= pid != 0 && space.is_none();
            self.saw_outsider |= pid == 0;
        }
        self.samples.add(sample, begun, space, &mut self.locations);
    }

    fn do_chores(&mut self, capture: &mut Capture) {
        if capture.follow_hotplug() {
            self.timeline.push(capture::now(), Step::Process(Change::Blind));
            self.blind = true;
        }
        let puzzling = std::mem::take(&mut self.puzzling);
        if std::mem::take(&mut self.blind) {
            self.scan(capture);
        } else {
            // Moving a mapping with `mremap` leaves no record.
            for pid in puzzling {
                let before = capture::now();
                if let Some(change) = Change::snapshot(pid, &mut self.files) {
                    self.timeline.push(before, Step::Looking { pid });
                    self.timeline.push(capture::now(), Step::Looked(change));
                }
            }
        }
        for pid in std::mem::take(&mut self.shrunk) {
            let before = capture::now();
            if procfs::Process::open(pid).is_none_or(|process| !process.is_running()) {
                self.generating.remove(&pid);
                self.timeline.push(before, Step::Process(Change::Gone { pid }));
            }
        }
        self.throttling.iter_mut().for_each(|(throttling, _)| throttling.update());
        self.files.sweep();
        self.locations.names.send(&self.files);
        self.locations.names.receive();
        self.locations.jit.fetch_code();
        self.locations.name_generated(false);
        self.samples.shed();
    }
}
