//! Names of containers, from the state that their runtimes keep on disk. No daemon is asked.

mod folders;
mod reader;
mod root;
mod state;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use bpfprof_profile::Container;
use rustc_hash::{FxHashMap, FxHashSet};

use super::container_id;
use crate::os::files::check_folder;
use crate::os::signals;
use reader::Reader;
use root::{Root, Top, Trust};
use state::Entry;

/// The longest that anyone waits for all state to be read.
const TIME_FOR_ALL: Duration = Duration::from_secs(10);
/// Past this many names, those of containers that have gone are forgotten.
const MAX_NAMES: usize = 100_000;
/// A longer id or name is no runtime's.
const MAX_TEXT_BYTES: usize = 1024;

pub struct Catalog {
    reader: Reader,
    /// When the reading that this is from began.
    as_of: Option<Instant>,
    by_id: FxHashMap<String, Container>,
    by_cgroup: FxHashMap<String, Container>,
}

impl Catalog {
    pub fn new(extra_roots: &[PathBuf]) -> Result<Self> {
        for root in extra_roots {
            check_folder(root).map_err(|error| {
                anyhow!("--runtime-root {} is not a folder that can be read: {error}\n  give the runtime's data or state folder, as in /var/lib/docker or /run/runc", root.display())
            })?;
        }
        let given =
            |folder: &PathBuf| Root { trust: Trust::Given, top: Top::Own, folder: folder.clone() };
        Ok(Self::of(Reader::new(extra_roots.iter().map(given).collect(), &[Top::Own, Top::Host])))
    }

    fn of(reader: Reader) -> Self {
        Self { reader, as_of: None, by_id: <_>::default(), by_cgroup: <_>::default() }
    }

    /// The most trusted first.
    pub fn roots_in_use(&self) -> Vec<PathBuf> {
        let states = self.reader.states().into_iter().rev();
        states.filter(|(_, files, _)| !files.is_empty()).map(|(root, ..)| root.path()).collect()
    }

    /// Forgets the names of the containers that had gone at the last reading.
    pub fn sweep(&mut self) {
        let states = self.reader.states();
        let entries =
            states.iter().flat_map(|(_, files, _)| files.values()).flat_map(|it| it.1.iter());
        let present = FxHashSet::from_iter(entries.map(|entry| &entry.container.id));
        self.by_id.retain(|id, _| present.contains(id));
        self.reader.forget_roots();
    }

    /// Whether this knows all that was on disk at that time.
    pub fn is_as_new_as(&self, time: Instant) -> bool {
        self.as_of.is_some_and(|as_of| as_of >= time)
    }

    /// Takes in a reading that has ended, and never waits for one.
    pub fn update(&mut self) {
        self.take_reading(Duration::ZERO);
    }

    /// Has the state read in the background, unless that is under way.
    pub fn start_reading(&mut self) {
        self.reader.start_pass();
    }

    /// Has the state read, and waits for that.
    pub fn refresh(&mut self) {
        let start = Instant::now();
        while !self.is_as_new_as(start)
            && start.elapsed() < TIME_FOR_ALL
            && !signals::is_out_of_time()
        {
            self.reader.start_pass();
            self.take_reading(signals::LOOK_EVERY);
        }
    }

    fn take_reading(&mut self, wait: Duration) {
        let Some(started) = self.reader.finish_pass(wait) else { return };
        self.as_of = Some(started);
        if self.by_id.len() > MAX_NAMES {
            self.sweep();
        }
        // An id is never used again, so its name is kept after the container has gone. A path is.
        self.by_cgroup.clear();
        for (root, files, is_current) in self.reader.states() {
            let entries = files.values().flat_map(|(_, entries)| entries.iter());
            for Entry { container, cgroups } in entries {
                if container.id.len() + container.label().len() > MAX_TEXT_BYTES {
                    continue;
                } else if !container.name.is_empty() {
                    self.by_id.insert(container.id.clone(), container.clone());
                }
                let own = cgroups.iter().filter(|path| is_current && root.trust.may_name(path));
                self.by_cgroup.extend(own.map(|path| (path.clone(), container.clone())));
            }
        }
    }

    /// The containers whose cgroups are `path` or above it, outermost first. The cgroup was there
    /// at `time`, and an older reading may be about an earlier one with the same path.
    pub fn containers_along(&self, path: &str, time: Instant) -> Vec<Container> {
        let mut containers = Vec::<Container>::new();
        let mut above = String::new();
        for name in path.split('/').filter(|name| !name.is_empty()) {
            above.extend(["/", name]);
            // Under systemd a runtime knows its unit's name, and not where the unit is put.
            let by_path = self.by_cgroup.get(&above).or_else(|| self.by_cgroup.get(name));
            let by_path = by_path.filter(|_| self.is_as_new_as(time));
            let Some(id) = container_id::in_cgroup_name(name).or(by_path.map(|it| &*it.id)) else {
                continue;
            };
            let name = by_path.map(|it| it.name.clone()).unwrap_or_default();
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
