//! Finds containers' names in the state files that their engines keep on disk. No daemon's socket is
//! used, so a daemon that hangs or is absent does not matter.

mod discovery;
mod errors;
mod scanner;
mod state_dir;
mod state_file;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use bpfprof_profile::Container;
use rustc_hash::{FxHashMap, FxHashSet};

use super::container_id;
use crate::os::files::check_folder;
use crate::os::signals;
use scanner::StateScanner;
use state_dir::{FsRoot, StateDir, Trust};
use state_file::ContainerRecord;

/// The longest that [`ContainerIndex::scan_and_wait`] waits.
const SCAN_TIMEOUT: Duration = Duration::from_secs(10);
/// When the index has more names than this, it forgets those of containers that no longer exist.
const MAX_NAMES: usize = 100_000;
/// A record whose id and label are together longer than this is ignored. No engine writes one.
const MAX_ID_AND_LABEL_BYTES: usize = 1024;

/// The known containers, by id and by cgroup, as of the last scan of the engines' state.
pub struct ContainerIndex {
    scanner: StateScanner,
    /// When the last completed scan started.
    last_scan_start: Option<Instant>,
    by_id: FxHashMap<String, Container>,
    by_cgroup: FxHashMap<String, Container>,
}

impl ContainerIndex {
    /// `extra_state_dirs` are scanned in addition to the folders that are discovered.
    pub fn new(extra_state_dirs: &[PathBuf]) -> Result<Self> {
        let mut dirs = Vec::new();
        for path in extra_state_dirs {
            check_folder(path).map_err(|error| {
                anyhow!("--runtime-root {} is not a folder that can be read: {error}\n  give the runtime's data or state folder, as in /var/lib/docker or /run/runc", path.display())
            })?;
            dirs.push(StateDir {
                trust: Trust::CommandLine,
                fs_root: FsRoot::Own,
                path: path.clone(),
            });
        }
        Ok(Self::with_scanner(StateScanner::new(dirs, &[FsRoot::Own, FsRoot::Host])))
    }

    fn with_scanner(scanner: StateScanner) -> Self {
        Self { scanner, last_scan_start: None, by_id: <_>::default(), by_cgroup: <_>::default() }
    }

    /// Returns the folders in which state files were found, the most trusted first.
    pub fn state_dirs_in_use(&self) -> Vec<PathBuf> {
        let scanned = self.scanner.results().into_iter().rev();
        let in_use = scanned.filter(|scanned| !scanned.files.is_empty());
        in_use.map(|scanned| scanned.dir.display_path()).collect()
    }

    /// Counts the files and folders that the last scan could not use, by reason, as in "permission
    /// denied: 2". Returns `None` if there were none.
    pub fn describe_errors(&self) -> Option<String> {
        self.scanner.errors().describe()
    }

    /// Forgets the names of the containers that the last scan no longer found, and makes the next
    /// scan discover the state folders again.
    pub fn evict_removed(&mut self) {
        let scanned = self.scanner.results();
        let records = scanned.iter().flat_map(|scanned| scanned.records());
        let existing = FxHashSet::from_iter(records.map(|record| &record.container.id));
        self.by_id.retain(|id, _| existing.contains(id));
        self.scanner.forget_discovered_dirs();
    }

    /// Whether the index has everything that was on disk at `time`.
    pub fn has_scanned_since(&self, time: Instant) -> bool {
        self.last_scan_start.is_some_and(|start| start >= time)
    }

    /// Updates the index if a background scan has finished. This never blocks.
    pub fn poll_scan(&mut self) {
        self.apply_scan(Duration::ZERO);
    }

    /// Starts a scan in the background, unless one is running.
    pub fn start_scan(&mut self) {
        self.scanner.start();
    }

    /// Runs a new scan and waits for it, until the timeout or until a signal cancels the wait.
    pub fn scan_and_wait(&mut self) {
        let start = Instant::now();
        while !self.has_scanned_since(start)
            && start.elapsed() < SCAN_TIMEOUT
            && !signals::is_past_grace_period()
        {
            self.scanner.start();
            self.apply_scan(signals::POLL_INTERVAL);
        }
    }

    /// Updates the index from the running scan, if that finishes within `timeout`.
    fn apply_scan(&mut self, timeout: Duration) {
        let Some(start) = self.scanner.wait(timeout) else { return };
        self.last_scan_start = Some(start);
        if self.by_id.len() > MAX_NAMES {
            self.evict_removed();
        }
        // A container id is never reused, so `by_id` keeps a name after its container is removed. A
        // cgroup path can be reused, so `by_cgroup` is rebuilt.
        self.by_cgroup.clear();
        for scanned in self.scanner.results() {
            for ContainerRecord { container, cgroups } in scanned.records() {
                if container.id.len() + container.label().len() > MAX_ID_AND_LABEL_BYTES {
                    continue;
                }
                if !container.name.is_empty() {
                    self.by_id.insert(container.id.clone(), container.clone());
                }
                for cgroup in cgroups {
                    if scanned.is_current && scanned.dir.trust.may_claim_cgroup(cgroup) {
                        self.by_cgroup.insert(cgroup.clone(), container.clone());
                    }
                }
            }
        }
    }

    /// Returns the containers whose cgroup is `path` or one of its ancestors, outermost first.
    /// `seen_at` is a time at which the cgroup existed. A scan from before then is not matched by
    /// path, since it may describe an earlier cgroup that had the same path.
    pub fn containers_on_path(&self, path: &str, seen_at: Instant) -> Vec<Container> {
        let mut containers = Vec::<Container>::new();
        let mut ancestor = String::new();
        for component in path.split('/').filter(|component| !component.is_empty()) {
            ancestor.extend(["/", component]);
            // With the systemd cgroup driver, an engine records only the unit's name, not its path.
            let by_path = self.by_cgroup.get(&ancestor).or_else(|| self.by_cgroup.get(component));
            let by_path = by_path.filter(|_| self.has_scanned_since(seen_at));
            let id_by_path = by_path.map(|container| &*container.id);
            let Some(id) = container_id::from_cgroup_name(component).or(id_by_path) else {
                continue;
            };
            let name = by_path.map(|container| container.name.clone()).unwrap_or_default();
            let known = self.by_id.get(id).cloned();
            if containers.last().is_none_or(|outer| outer.id != id) {
                containers.push(known.unwrap_or(Container { id: id.to_owned(), name, pod: None }));
            }
        }
        containers
    }
}

#[cfg(test)]
mod tests;
