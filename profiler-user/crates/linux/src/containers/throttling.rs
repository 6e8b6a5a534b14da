//! Measures how long cgroup CPU limits throttled the target. A throttled task does not run, so no
//! sample shows this time.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::cgroupfs::{self, Hierarchy};

pub struct CpuThrottling {
    /// The hierarchy that has the CPU controller.
    pub hierarchy: Hierarchy,
    /// The mount point of that hierarchy, and the id of the cgroup at the mount point.
    mount: Option<(PathBuf, u64)>,
    /// The counter of each watched cgroup, by cgroup id.
    counters: BTreeMap<u64, ThrottledTime>,
}

/// Two readings of the throttled time in one cgroup's `cpu.stat`.
struct ThrottledTime {
    cgroup_folder: PathBuf,
    first_nanoseconds: u64,
    latest_nanoseconds: u64,
}

impl CpuThrottling {
    /// `hierarchies` are those in which samples carry a cgroup id.
    pub fn new(hierarchies: &[Hierarchy]) -> Self {
        let v1 = Hierarchy::V1("cpu");
        let hierarchy = if hierarchies.contains(&v1) { v1 } else { Hierarchy::V2 };
        let mount = cgroupfs::mounts().into_iter().find(|mount| mount.hierarchy == hierarchy);
        let mount = mount.and_then(|mount| cgroup_id(&mount.point).map(|id| (mount.point, id)));
        Self { hierarchy, mount, counters: BTreeMap::new() }
    }

    /// Starts watching a cgroup and its ancestors, since the limit is often on a pod or a systemd
    /// slice. `path` has the id and the name of each cgroup from the root down.
    pub fn watch(&mut self, path: &[(u64, &str)]) {
        let Some((mut folder, mount_root_id)) = self.mount.clone() else { return };
        for (id, name) in path.iter().skip_while(|(id, _)| *id != mount_root_id) {
            if *id != mount_root_id {
                folder.push(name);
            }
            if let Some(nanoseconds) = read_throttled_nanoseconds(&folder) {
                self.counters.entry(*id).or_insert_with(|| ThrottledTime {
                    cgroup_folder: folder.clone(),
                    first_nanoseconds: nanoseconds,
                    latest_nanoseconds: nanoseconds,
                });
            }
        }
    }

    /// Reads every counter again. Call this throughout the recording, because a cgroup may be
    /// removed before the end.
    pub fn update(&mut self) {
        for (id, counter) in &mut self.counters {
            if cgroup_id(&counter.cgroup_folder) == Some(*id)
                && let Some(nanoseconds) = read_throttled_nanoseconds(&counter.cgroup_folder)
            {
                counter.latest_nanoseconds = nanoseconds;
            }
        }
    }

    /// Starts counting from zero, and forgets the cgroups that are gone.
    pub fn restart(&mut self) {
        self.counters.retain(|id, counter| {
            counter.first_nanoseconds = counter.latest_nanoseconds;
            cgroup_id(&counter.cgroup_folder) == Some(*id)
        });
    }

    /// Returns the total throttled time, or `None` if none of the target's cgroups could be read.
    pub fn seconds(&self) -> Option<f64> {
        let increases = (self.counters.values())
            .map(|counter| counter.latest_nanoseconds.saturating_sub(counter.first_nanoseconds));
        increases.reduce(u64::saturating_add).map(|nanoseconds| nanoseconds as f64 / 1e9)
    }
}

/// Returns a cgroup's id, which is the inode number of its folder, or `None` if the cgroup is gone.
fn cgroup_id(folder: &Path) -> Option<u64> {
    folder.metadata().ok().map(|metadata| metadata.ino())
}

/// Returns `None` if the cgroup is gone or has no CPU controller, so that no limit applies to it.
fn read_throttled_nanoseconds(cgroup_folder: &Path) -> Option<u64> {
    let cpu_stat = std::fs::read_to_string(cgroup_folder.join("cpu.stat")).ok()?;
    cpu_stat.lines().find_map(|line| {
        let (key, value) = line.split_once(' ')?;
        match (key, value.parse::<u64>()) {
            ("throttled_usec", Ok(microseconds)) => Some(microseconds * 1000),
            ("throttled_time", Ok(nanoseconds)) => Some(nanoseconds),
            _ => None,
        }
    })
}
