//! Finds where the cgroup hierarchies are mounted, and looks up cgroups in them by path.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::procfs;

/// The cgroup v1 controllers that container engines use, in the order in which we prefer them.
const V1_CONTROLLERS: [&str; 13] = [
    "cpu",
    "pids",
    "memory",
    "cpuacct",
    "cpuset",
    "devices",
    "freezer",
    "blkio",
    "net_cls",
    "net_prio",
    "perf_event",
    "hugetlb",
    "rdma",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Hierarchy {
    V2,
    /// A v1 hierarchy, identified by one of the controllers that are attached to it.
    V1(&'static str),
}

impl Hierarchy {
    /// Finds a v1 hierarchy by a comma-separated list of its controllers. Other words in the list,
    /// such as mount options, are ignored.
    fn with_controllers(list: &str) -> Option<Self> {
        V1_CONTROLLERS
            .into_iter()
            .find(|name| list.split(',').any(|word| word == *name))
            .map(Self::V1)
    }

    /// Returns the hierarchies that show which container a task is in: v2, and one v1 hierarchy if
    /// the host has any. A container engine may use either or both.
    pub fn for_containers() -> Vec<Self> {
        let own_cgroups = parse_proc_cgroup(&procfs::read("/proc/self/cgroup").unwrap_or_default());
        let mut v1 = V1_CONTROLLERS.into_iter().map(Self::V1);
        let v1 =
            v1.find(|candidate| own_cgroups.iter().any(|(hierarchy, _)| hierarchy == candidate));
        [Self::V2].into_iter().chain(v1).collect()
    }
}

/// Parses `/proc/PID/cgroup` into the task's cgroup path in each hierarchy.
pub fn parse_proc_cgroup(text: &str) -> Vec<(Hierarchy, String)> {
    let parse = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let is_v2 = controllers.is_empty();
        let hierarchy =
            if is_v2 { Hierarchy::V2 } else { Hierarchy::with_controllers(controllers)? };
        Some((hierarchy, path.to_owned()))
    };
    text.lines().filter_map(parse).collect()
}

#[derive(Debug, PartialEq)]
pub struct CgroupMount {
    pub hierarchy: Hierarchy,
    pub point: PathBuf,
}

/// Returns the mounted cgroup hierarchies, with v2 first.
pub fn mounts() -> Vec<CgroupMount> {
    parse_mounts(&procfs::read("/proc/self/mountinfo").unwrap_or_default())
}

fn parse_mounts(mountinfo: &str) -> Vec<CgroupMount> {
    let parse = |line: &str| {
        let (mount, filesystem) = line.split_once(" - ")?;
        let hierarchy = match filesystem.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => Hierarchy::V2,
            ["cgroup", _, options] => Hierarchy::with_controllers(options)?,
            _ => return None,
        };
        Some(CgroupMount {
            hierarchy,
            point: mount.split(' ').nth(4)?.replace("\\040", " ").into(),
        })
    };
    let mut mounts: Vec<CgroupMount> = mountinfo.lines().filter_map(parse).collect();
    mounts.sort_by_key(|mount| mount.hierarchy != Hierarchy::V2);
    mounts
}

/// A cgroup and its descendants. It is identified by its path rather than its id, so that it still
/// matches after the cgroup is removed and created again.
#[derive(Clone, Debug)]
pub struct CgroupSubtree {
    pub hierarchy: Hierarchy,
    /// The id of the cgroup at the mount point. In a cgroup namespace, that is not the root of the
    /// hierarchy.
    pub mount_root_id: u64,
    /// The components of the path from the mount point down.
    pub components: Vec<String>,
}

impl CgroupSubtree {
    /// Finds the cgroup at `path`, which is either a folder in a mounted hierarchy or a path as
    /// `/proc/PID/cgroup` shows it. The second form may exist in several hierarchies. Then v2 is
    /// chosen, unless only a v1 hierarchy has processes at that path.
    pub fn find(path: &Path) -> Result<Self> {
        let mounts = mounts();
        let relative = path.strip_prefix("/").unwrap_or(path);
        let under_each_mount = mounts.iter().map(|mount| mount.point.join(relative));
        let mut found = Vec::new();
        for candidate in [path.to_owned()].into_iter().chain(under_each_mount) {
            let folder = match candidate.canonicalize() {
                Ok(folder) if folder.is_dir() => folder,
                _ => continue,
            };
            let enclosing = mounts.iter().filter(|mount| folder.starts_with(&mount.point));
            let Some(mount) = enclosing.max_by_key(|mount| mount.point.as_os_str().len()) else {
                continue;
            };
            let components = folder.strip_prefix(&mount.point)?.iter();
            let subtree = Self {
                hierarchy: mount.hierarchy,
                mount_root_id: mount.point.metadata()?.ino(),
                components: components.map(|name| name.to_string_lossy().into_owned()).collect(),
            };
            found.push((!is_populated(&folder), subtree));
        }
        let points: Vec<String> =
            mounts.iter().map(|mount| mount.point.display().to_string()).collect();
        ensure!(
            !found.is_empty(),
            "no cgroup is at {}\n  give a path as /proc/PID/cgroup shows it, or a folder under: {}",
            path.display(),
            points.join(" ")
        );
        found.sort_by_key(|(is_empty, _)| *is_empty);
        Ok(found.swap_remove(0).1)
    }

    /// Like [`Self::contains`], for a path from the mount point, as `/proc/PID/cgroup` shows it.
    pub fn contains_path(&self, path: &str) -> bool {
        Path::new(path.trim_start_matches('/')).starts_with(PathBuf::from_iter(&self.components))
    }

    /// Whether a cgroup is in this subtree. `path` has the id and the name of each cgroup from the
    /// root of the hierarchy down to that one.
    pub fn contains(&self, path: &[(u64, &str)]) -> bool {
        let mut below_mount = path.iter().skip_while(|(id, _)| *id != self.mount_root_id);
        below_mount.next().is_some()
            && (self.components.iter())
                .all(|component| below_mount.next().is_some_and(|(_, name)| name == component))
    }
}

/// Returns the paths, from the v2 mount point, of the cgroups that have a process in or below them.
pub fn populated_paths() -> Vec<String> {
    let Some(mount) = mounts().into_iter().find(|mount| mount.hierarchy == Hierarchy::V2) else {
        return Vec::new();
    };
    let (mut found, mut folders) = (Vec::new(), vec![mount.point.clone()]);
    while let Some(folder) = folders.pop() {
        for child in child_cgroups(&folder) {
            let events = std::fs::read_to_string(child.join("cgroup.events"));
            if events.is_ok_and(|events| events.contains("populated 1")) {
                found.extend(
                    child.strip_prefix(&mount.point).map(|path| format!("/{}", path.display())),
                );
                folders.push(child);
            }
        }
    }
    found
}

/// Whether a process is in or below this cgroup. Unlike `cgroup.events`, this also works under v1.
fn is_populated(folder: &Path) -> bool {
    std::fs::read(folder.join("cgroup.procs")).is_ok_and(|pids| !pids.is_empty())
        || child_cgroups(folder).any(|child| is_populated(&child))
}

/// Lists a cgroup's children. A cgroup can be removed at any moment, so an error lists none.
fn child_cgroups(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
}

#[test]
fn mountinfo_and_proc_cgroup_of_a_hybrid_host_are_parsed() {
    let mountinfo = "\
36 27 0:32 / /sys/fs/cgroup rw - tmpfs tmpfs rw,mode=755
37 36 0:33 / /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpuacct,cpu
45 36 0:41 / /sys/fs/cgroup/systemd rw - cgroup cgroup rw,name=systemd
46 36 0:42 / /sys/fs/my\\040cgroups rw - cgroup2 cgroup2 rw";
    assert_eq!(
        parse_mounts(mountinfo),
        [
            CgroupMount { hierarchy: Hierarchy::V2, point: "/sys/fs/my cgroups".into() },
            CgroupMount {
                hierarchy: Hierarchy::V1("cpu"),
                point: "/sys/fs/cgroup/cpu,cpuacct".into()
            },
        ]
    );
    assert_eq!(
        parse_proc_cgroup("9:name=systemd:/a\n2:cpuacct,cpu:/b:c\n0::/\n"),
        [(Hierarchy::V1("cpu"), "/b:c".to_owned()), (Hierarchy::V2, "/".to_owned()),]
    );
}
