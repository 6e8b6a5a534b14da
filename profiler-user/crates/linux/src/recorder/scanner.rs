//! Learns from procfs what no record reports: the mappings that existed before the recording, those
//! that have been unmapped or moved, and the exit of a process's last thread.

use std::time::{Duration, Instant};

use bpfprof_pipeline::{Event, FileId, ProcessScan};
use rustc_hash::{FxHashMap, FxHashSet};

use super::source::KernelSource;
use super::{LivePipeline, moved_text};
use crate::os::clock;
use crate::procfs::{self, maps};

/// Unused files are looked for this often. A program that deletes each library after running it can
/// fill a small disk within a second.
const RELEASE_INTERVAL: Duration = Duration::from_millis(40);
/// After a rescan, a process is left alone for this many times as long as the rescan took.
const RESCAN_BACKOFF_FACTOR: u32 = 50;

#[derive(Default)]
pub struct Scanner {
    /// The processes that need a rescan.
    wanted: FxHashSet<u32>,
    /// The time before which each recently rescanned process is not read again.
    not_before: FxHashMap<u32, Instant>,
    last_release: Option<Instant>,
    /// Whether some deleted files were about to become unused at the last release.
    pub is_releasing: bool,
}

fn scan(pid: u32, pipeline: &mut LivePipeline) -> Option<ProcessScan> {
    let (mut scan, unbacked) = maps::scan(pid)?;
    pipeline.host.files.root_of(scan.tid);
    moved_text::restore(&mut scan, unbacked, &mut pipeline.host.files);
    Some(scan)
}

/// Reads the mappings of every process that may be sampled. The side-band records must be flowing,
/// so that no later change is missed.
pub fn scan_all(source: &KernelSource, pipeline: &mut LivePipeline) {
    pipeline.ingest_event(clock::now(), Event::RecordsResumed);
    let mut seen = FxHashSet::default();
    // The second pass finds the children that were forked before their parent had been read.
    for pid in (0..2)
        .flat_map(|_| procfs::pids())
        .filter(|pid| seen.insert(*pid) && source.may_sample(*pid))
    {
        // A change during the scan is applied over it again, which does no harm.
        let began = clock::now();
        if let Some(scan) = scan(pid, pipeline) {
            pipeline.ingest_event(began, Event::Scan(scan));
        }
    }
}

/// Tells the pipeline of the processes that have lost their last thread.
pub fn find_exits(source: &mut KernelSource, pipeline: &mut LivePipeline) {
    for pid in std::mem::take(&mut source.maybe_exited) {
        let time = clock::now();
        if procfs::has_exited(pid) {
            pipeline.ingest_event(time, Event::Exit { pid });
        }
    }
}

impl Scanner {
    pub fn has_work(&self) -> bool {
        !self.wanted.is_empty()
    }

    pub fn want_rescan(&mut self, pids: impl IntoIterator<Item = u32>) {
        self.wanted.extend(pids);
    }

    /// Reads again the processes that need it, except those that were read a moment ago.
    pub fn rescan(&mut self, source: &mut KernelSource, pipeline: &mut LivePipeline) {
        let now = Instant::now();
        self.not_before.retain(|_, time| *time > now);
        for pid in Vec::from_iter(self.wanted.extract_if(|pid| !self.not_before.contains_key(pid)))
        {
            let (began, start) = (clock::now(), Instant::now());
            match scan(pid, pipeline) {
                Some(scan) => pipeline.ingest_event(clock::now(), Event::Rescan { began, scan }),
                None => drop(source.maybe_exited.insert(pid)),
            }
            self.not_before.insert(pid, start + start.elapsed() * RESCAN_BACKOFF_FACTOR);
        }
    }

    /// Closes the files that nothing uses, and hurries along whatever still uses a deleted file.
    pub fn release_files(&mut self, source: &mut KernelSource, pipeline: &mut LivePipeline) {
        if self.last_release.is_some_and(|last| last.elapsed() < RELEASE_INTERVAL) {
            return;
        }
        self.last_release = Some(Instant::now());
        // A request for symbols holds its file until its response has been taken.
        pipeline.receive_symbols();
        let released = pipeline
            .with_host(|host, state| host.files.release(|file| state.has_location_in(file)));
        if !released.closed.is_empty() {
            let symbolized = pipeline.files_closed(&released.closed);
            pipeline.host.close_in_workers(released.closed, &symbolized);
        }
        self.is_releasing = !released.maybe_unmapped.is_empty()
            || pipeline.unsubmitted_files().any(|file| pipeline.host.files.is_deleted(file));
        if self.is_releasing {
            pipeline.exchange_symbols();
            find_exits(source, pipeline);
            self.check_mappings_of(released.maybe_unmapped, pipeline);
        }
        self.rescan(source, pipeline);
    }

    /// Has the processes rescanned that no longer map these files where we think they do. One process
    /// that does map a file is enough to show that we are not the last to hold it.
    fn check_mappings_of(&mut self, mut files: FxHashSet<FileId>, pipeline: &mut LivePipeline) {
        pipeline.with_host(|host, state| {
            for (file, pid, region) in state.processes.file_regions() {
                if files.is_empty() {
                    break;
                } else if !files.contains(&file) {
                    continue;
                } else if host.files.confirm_mapped(file, pid, region) {
                    files.remove(&file);
                } else {
                    self.wanted.insert(pid);
                }
            }
        });
    }
}
