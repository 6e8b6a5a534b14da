//! What no event reports, and so is looked at now and then.

use super::deferred::Deferred;
use super::{Collector, Step};
use crate::capture::{self, Capture};
use crate::process::Change;
use crate::target::procfs;

impl Collector {
    pub(super) fn watch_limits(&mut self) {
        let Some((throttling, seen)) = &mut self.throttling else { return };
        for (ids, watched) in seen.iter_mut().filter(|(_, watched)| !**watched) {
            if self.cgroups.place(ids).is_some_and(|place| place.wanted) {
                throttling
                    .watch(&self.cgroups.levels_in(throttling.hierarchy, ids).unwrap_or_default());
                *watched = true;
            }
        }
    }

    pub(super) fn do_chores(&mut self, capture: &mut Capture) {
        if capture.follow_hotplug() {
            self.timeline.push(capture::now(), Step::Process(Change::Blind));
            self.blind = true;
        }
        let puzzling = std::mem::take(&mut self.puzzling);
        if std::mem::take(&mut self.blind) {
            self.scan(capture);
        } else {
            // Moving a mapping with `mremap` leaves no record.
            self.rescans.wanted.extend(puzzling);
            self.rescan();
        }
        self.notice_exits();
        self.throttling.iter_mut().for_each(|(throttling, _)| throttling.update());
        self.files.sweep();
        self.locations.exchange_names();
        self.locations.jit.fetch_code();
        self.locations.name_generated(false);
        self.samples.off_cpu.notice_exits(capture::now(), procfs::exists);
        self.samples.shed(self.counted_until());
    }

    pub(super) fn notice_exits(&mut self) {
        for pid in std::mem::take(&mut self.shrunk) {
            let before = capture::now();
            if procfs::has_ended(pid) {
                self.generating.remove(&pid);
                self.timeline.push(before, Step::Process(Change::Gone { pid }));
            }
        }
    }

    /// Every sample from before this time is in the profile.
    pub(super) fn counted_until(&self) -> u64 {
        let unread = self.unread.iter().map(|(sample, _)| sample.header.time);
        let deferred = self.deferred.as_ref().and_then(Deferred::oldest);
        unread.chain(deferred).fold(self.advanced_until, u64::min)
    }
}
