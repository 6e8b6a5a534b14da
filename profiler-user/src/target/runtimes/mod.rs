//! Names of containers, from the state that their runtimes keep on disk. No daemon is asked.

mod folders;
mod state;

use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;

use super::container_id;
use crate::profile::Container;
use folders::Root;
use state::Entry;

/// A rootless runtime's state is its user's to write.
const MAX_STATE_BYTES: u64 = 16 << 20;

pub struct Catalog {
    /// The most trusted first.
    roots: Vec<Root>,
    /// What each state file said, and when it was written.
    files: FxHashMap<PathBuf, (SystemTime, Vec<Entry>)>,
    by_id: FxHashMap<String, Container>,
    by_cgroup: FxHashMap<String, Container>,
}

impl Catalog {
    pub fn new(extra_roots: &[PathBuf]) -> Result<Self> {
        for root in extra_roots {
            ensure!(
                root.is_dir(),
                "--runtime-root {} is not a folder\n  give the runtime's data or state folder, as in /var/lib/docker or /run/runc",
                root.display()
            );
        }
        Ok(Self::under(
            extra_roots.iter().cloned().map(Root::trusted).chain(folders::usual_roots()).collect(),
        ))
    }

    fn under(roots: Vec<Root>) -> Self {
        Self { roots, files: <_>::default(), by_id: <_>::default(), by_cgroup: <_>::default() }
    }

    pub fn roots_in_use(&self) -> impl Iterator<Item = &PathBuf> {
        self.roots
            .iter()
            .map(|root| &root.folder)
            .filter(|root| self.files.keys().any(|file| file.starts_with(root)))
    }

    /// Forgets the names of the containers that had gone at the last refresh.
    pub fn sweep(&mut self) {
        let entries = self.files.values().flat_map(|(_, entries)| entries);
        let present = rustc_hash::FxHashSet::from_iter(entries.map(|it| &it.container.id));
        self.by_id.retain(|id, _| present.contains(id));
    }

    /// Reads the state files that are new or have changed.
    pub fn refresh(&mut self) {
        let mut before = std::mem::take(&mut self.files);
        // An id is never used again, so its name is kept after the container has gone. A path is.
        self.by_cgroup.clear();
        let files_of = |root: &Root| folders::state_files(&root.folder);
        let roots = self.roots.iter().rev();
        for (root, (path, layout)) in roots.flat_map(|it| std::iter::repeat(it).zip(files_of(it))) {
            let Ok(written) = path.metadata().and_then(|it| it.modified()) else { continue };
            let entries = match before.remove(&path) {
                Some((then, entries)) if then == written && !entries.is_empty() => entries,
                _ => read(&path).and_then(|json| layout.parse(&path, &json)).unwrap_or_default(),
            };
            for Entry { container, cgroups } in &entries {
                if !container.name.is_empty() {
                    self.by_id.insert(container.id.clone(), container.clone());
                }
                let own = cgroups.iter().filter(|path| root.may_name(path));
                self.by_cgroup.extend(own.map(|path| (path.clone(), container.clone())));
            }
            self.files.insert(path, (written, entries));
        }
    }

    /// The containers whose cgroups are `path` or above it, outermost first.
    pub fn containers_along(&self, path: &str) -> Vec<Container> {
        let mut containers = Vec::<Container>::new();
        let mut above = String::new();
        for name in path.split('/').filter(|name| !name.is_empty()) {
            above.extend(["/", name]);
            // Under systemd a runtime knows its unit's name, and not where the unit is put.
            let by_path = self.by_cgroup.get(&above).or_else(|| self.by_cgroup.get(name));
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

fn read(path: &Path) -> Option<Vec<u8>> {
    let usable = |file: std::fs::Metadata| file.is_file() && file.len() <= MAX_STATE_BYTES;
    path.metadata().ok().and_then(|it| usable(it).then_some(()))?;
    let file =
        std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    let mut bytes = Vec::new();
    file.take(MAX_STATE_BYTES).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

#[cfg(test)]
mod tests;
