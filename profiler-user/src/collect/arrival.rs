//! What is done with an event as it arrives, before its turn: above all, opening files while their
//! processes still live.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::{Collector, Step};
use crate::capture::{self, Capture, Event};
use crate::jit::Home;
use crate::process::{Change, Region, Scan};
use crate::symbols::kernel;
use crate::target::{Verdict, procfs};

impl Collector {
    pub(super) fn receive(&mut self, capture: &mut Capture) {
        let mut events = Vec::new();
        capture.drain(|time, event| events.push((time, event)));
        self.saw_changes = !events.iter().all(|(_, event)| matches!(event, Event::Sample(_)));
        let kernel = self.locations.kernel_symbols();
        let outside_core = |(_, event): &(u64, Event)| matches!(event, Event::Sample(it) if !it.halves().0.iter().all(|at| kernel.is_core(*at)));
        if !kernel.are_hidden() && events.iter().any(outside_core) {
            self.follow_modules();
        }
        events.sort_by_cached_key(|(time, _)| *time);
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
                self.samples.off_cpu.add_times(&blocked, self.samples.start, capture::now);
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

    fn follows(&self, pid: u32, capture: &Capture) -> bool {
        self.only
            .as_ref()
            .is_none_or(|named| capture.program.marks.is_target(pid) || named.contains(&pid))
    }

    pub(super) fn scan(&mut self, capture: &Capture) {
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
        if let Some(scan) = Scan::of(pid, &mut self.files) {
            if scan.regions.iter().any(Region::is_generated) {
                self.generating.remove(&pid);
                self.find_home(before, pid);
            }
            self.timeline.push(before, Step::Process(Change::Snapshot { pid, scan }));
        }
    }

    fn find_home(&mut self, time: u64, pid: u32) {
        if self.generating.insert(pid)
            && let Some(home) = Home::open(pid, &mut self.files)
        {
            self.timeline.push(time, Step::Generating(Arc::new(home)));
        }
    }
}
