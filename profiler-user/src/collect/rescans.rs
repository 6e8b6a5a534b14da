//! Reads known processes' mappings again. Nothing reports an unmapping or a move, so this is the only
//! way to drop regions, and to let go of the deleted files that they hold.

use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Collector, Step};
use crate::capture;
use crate::process::{Change, FileId, Scan};

/// A program that deletes each library after running it can fill a small disk within a second.
const RELEASE_EVERY: Duration = Duration::from_millis(40);
/// A process is left alone for this many times as long as its last scan took.
const REST_FACTOR: u32 = 50;

#[derive(Default)]
pub struct Rescans {
    pub wanted: FxHashSet<u32>,
    not_before: FxHashMap<u32, Instant>,
    last_release: Option<Instant>,
    /// Whether some deleted files were about to go at the last release.
    pub is_releasing: bool,
}

impl Collector {
    pub(super) fn release_files(&mut self) {
        if self.rescans.last_release.is_some_and(|last| last.elapsed() < RELEASE_EVERY) {
            return;
        }
        self.rescans.last_release = Some(Instant::now());
        // A file is in use until its names have been taken in.
        self.locations.names.receive();
        let released = self.files.release(|file| self.locations.has_file(file));
        if !released.gone.is_empty() {
            self.locations.names.forget(&released.gone);
            self.deferred.iter().for_each(|deferred| deferred.forget_files(&released.gone));
        }
        self.rescans.is_releasing = !released.maybe_unmapped.is_empty()
            || self.locations.names.unsent_files().any(|file| self.files.is_deleted(file));
        if self.rescans.is_releasing {
            self.locations.exchange_names();
            self.notice_exits();
            self.doubt_mappings_of(released.maybe_unmapped);
        }
        self.rescan();
    }

    /// One process that really has a file shows that we are not the last to hold it.
    fn doubt_mappings_of(&mut self, mut files: FxHashSet<FileId>) {
        for (file, pid, region) in self.processes.file_regions() {
            if files.is_empty() {
                break;
            } else if !files.contains(&file) {
                continue;
            } else if self.files.confirm_mapped(file, pid, region) {
                files.remove(&file);
            } else {
                self.rescans.wanted.insert(pid);
            }
        }
    }

    pub(super) fn rescan(&mut self) {
        let Rescans { wanted, not_before, .. } = &mut self.rescans;
        let now = Instant::now();
        not_before.retain(|_, time| *time > now);
        for pid in Vec::from_iter(wanted.extract_if(|pid| !not_before.contains_key(pid))) {
            let (began, start) = (capture::now(), Instant::now());
            match Scan::of(pid, &mut self.files) {
                Some(scan) => {
                    self.timeline.push(began, Step::RescanBegan { pid });
                    self.timeline
                        .push(capture::now(), Step::Process(Change::Rescanned { pid, scan }));
                }
                None => drop(self.shrunk.insert(pid)),
            }
            not_before.insert(pid, start + start.elapsed() * REST_FACTOR);
        }
    }
}
