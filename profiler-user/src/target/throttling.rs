//! How long CPU limits hold a target back.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use super::cgroupfs::{self, Hierarchy};

pub struct Throttling {
    /// The hierarchy of the CPU controller.
    pub hierarchy: Hierarchy,
    /// Where it is mounted, and the id of the cgroup there.
    mount: Option<(PathBuf, u64)>,
    /// By cgroup id: its `cpu.stat`, and the first and the latest nanoseconds read from it.
    watched: BTreeMap<u64, (PathBuf, u64, u64)>,
}

impl Throttling {
    pub fn new(watched: &[Hierarchy]) -> Self {
        let v1 = Hierarchy::V1("cpu");
        let hierarchy = if watched.contains(&v1) { v1 } else { Hierarchy::V2 };
        let mount = cgroupfs::mounts().into_iter().find(|mount| mount.hierarchy == hierarchy);
        let mount = mount.and_then(|it| Some((it.point.clone(), it.point.metadata().ok()?.ino())));
        Self { hierarchy, mount, watched: BTreeMap::new() }
    }

    /// Watches a cgroup, given by its ids and names from the root down, and those above it: a limit
    /// is often the pod's or the slice's.
    pub fn watch(&mut self, levels: &[(u64, &str)]) {
        let Some((mut folder, top)) = self.mount.clone() else { return };
        for (id, name) in levels.iter().skip_while(|(id, _)| *id != top) {
            if *id != top {
                folder.push(name);
            }
            let file = folder.join("cpu.stat");
            if let Some(now) = read(&file).filter(|_| !self.watched.contains_key(id)) {
                self.watched.insert(*id, (file, now, now));
            }
        }
    }

    /// A cgroup may be gone by the end, so this is called as the recording runs.
    pub fn update(&mut self) {
        for (id, (file, _, latest)) in &mut self.watched {
            if file.with_file_name("").metadata().is_ok_and(|folder| folder.ino() == *id) {
                *latest = read(file).unwrap_or(*latest);
            }
        }
    }

    /// `None` if no cgroup of the target could be read.
    pub fn seconds(&self) -> Option<f64> {
        let each = self.watched.values().map(|(_, first, latest)| latest.saturating_sub(*first));
        each.reduce(u64::saturating_add).map(|nanoseconds| nanoseconds as f64 / 1e9)
    }
}

fn read(file: &std::path::Path) -> Option<u64> {
    std::fs::read_to_string(file).ok()?.lines().find_map(|line| match line.split_once(' ')? {
        ("throttled_usec", value) => Some(value.parse::<u64>().ok()? * 1000),
        ("throttled_time", value) => value.parse().ok(),
        _ => None,
    })
}
