//! What is done with each event in its turn.

use std::sync::Arc;

use super::deferred::Finished;
use super::kernel_half::Begun;
use super::{Collector, Step};
use crate::capture::Sample;
use crate::process::{AddressSpace, Change, Region};

impl Collector {
    pub(super) fn advance(&mut self, until: u64) {
        self.advanced_until = until;
        for (time, step) in self.timeline.take_until(until) {
            match step {
                Step::Process(change) => self.apply(time, change),
                Step::Generating(home) => self.locations.jit.enter(time, home),
                Step::RescanBegan { pid } => self.processes.begin_rescan(pid),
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
        let pid = change.pid();
        self.processes.apply(change);
        let needs_rescan =
            |pid: &u32| self.processes.space(*pid).is_some_and(|it| it.needs_rescan());
        self.rescans.wanted.extend(pid.filter(needs_rescan));
    }

    fn take_sample(&mut self, sample: Box<Sample>) {
        let Some(begun) = self.samples.begin(&sample, &mut self.locations) else { return };
        match &mut self.deferred {
            Some(deferred) if sample.rest.is_some() => {
                let pid = sample.header.pid;
                if deferred.submit(sample, begun, &mut self.processes) {
                    self.puzzling.insert(pid);
                }
            }
            _ => {
                let space = self.processes.space(sample.header.pid).cloned();
                self.add_walked(sample, begun, space);
            }
        }
    }

    pub(super) fn add_finished(&mut self, finished: Vec<Finished>) {
        finished
            .into_iter()
            .for_each(|(sample, (begun, space))| self.add_walked(sample.into(), begun, space));
    }

    fn add_walked(&mut self, sample: Box<Sample>, begun: Begun, space: Option<Arc<AddressSpace>>) {
        if let (Some(process), Some(known)) = (begun.generator, &space)
            && sample
                .halves()
                .1
                .iter()
                .any(|at| known.region_at(*at).is_some_and(Region::is_generated))
        {
            self.locations.jit.expect(process, sample.header.time, known, &mut self.files);
            self.unread.push_back((*sample, (begun, space)));
        } else {
            self.add(&sample, begun, space.as_deref());
        }
    }

    /// Adds the samples whose names have been read, and all from before `overdue`.
    pub(super) fn add_read(&mut self, overdue: u64) {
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
}
