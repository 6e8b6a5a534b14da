//! Where cgroup hierarchies are mounted, and which one a path is in.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::procfs;

/// The v1 controllers that every container runtime uses, the most useful first.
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
    /// By one of its controllers.
    V1(&'static str),
}

impl Hierarchy {
    /// From a list of v1 controllers, among which there may be other words.
    fn with_controllers(list: &str) -> Option<Self> {
        V1_CONTROLLERS
            .into_iter()
            .find(|name| list.split(',').any(|word| word == *name))
            .map(Self::V1)
    }

    /// The hierarchies that show which container a task is in: a runtime may use either or both.
    pub fn for_containers() -> Vec<Self> {
        let ours = memberships(&procfs::read("/proc/self/cgroup").unwrap_or_default());
        let mut v1 = V1_CONTROLLERS.into_iter().map(Self::V1);
        let v1 = v1.find(|wanted| ours.iter().any(|(hierarchy, _)| hierarchy == wanted));
        [Self::V2].into_iter().chain(v1).collect()
    }
}

/// The lines of a `/proc/PID/cgroup`.
pub fn memberships(text: &str) -> Vec<(Hierarchy, String)> {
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
pub struct Mount {
    pub hierarchy: Hierarchy,
    pub point: PathBuf,
}

/// v2 first.
pub fn mounts() -> Vec<Mount> {
    parse_mounts(&procfs::read("/proc/self/mountinfo").unwrap_or_default())
}

fn parse_mounts(mountinfo: &str) -> Vec<Mount> {
    let parse = |line: &str| {
        let (mount, filesystem) = line.split_once(" - ")?;
        let hierarchy = match filesystem.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => Hierarchy::V2,
            ["cgroup", _, options] => Hierarchy::with_controllers(options)?,
            _ => return None,
        };
        Some(Mount { hierarchy, point: mount.split(' ').nth(4)?.replace("\\040", " ").into() })
    };
    let mut mounts: Vec<Mount> = mountinfo.lines().filter_map(parse).collect();
    mounts.sort_by_key(|mount| mount.hierarchy != Hierarchy::V2);
    mounts
}

/// A cgroup by its path, so that one removed and made again still counts. The path starts at a
/// mount's root, which in a cgroup namespace is not the hierarchy's.
#[derive(Clone, Debug)]
pub struct Subtree {
    pub hierarchy: Hierarchy,
    /// The cgroup id of the mount's root.
    pub anchor: u64,
    pub names: Vec<String>,
}

/// `path` is a folder of a mounted hierarchy, or is as `/proc/PID/cgroup` shows it. The second kind
/// may be in several hierarchies; v2 wins, unless only a v1 one has processes there.
pub fn find(path: &Path) -> Result<Subtree> {
    let mounts = mounts();
    let relative = path.strip_prefix("/").unwrap_or(path);
    let folders =
        [path.to_owned()].into_iter().chain(mounts.iter().map(|it| it.point.join(relative)));
    let mut found = Vec::new();
    for folder in folders.filter_map(|folder| folder.canonicalize().ok()).filter(|it| it.is_dir()) {
        let inside = mounts.iter().filter(|mount| folder.starts_with(&mount.point));
        let Some(mount) = inside.max_by_key(|mount| mount.point.as_os_str().len()) else {
            continue;
        };
        let names = folder.strip_prefix(&mount.point)?.iter();
        let subtree = Subtree {
            hierarchy: mount.hierarchy,
            anchor: mount.point.metadata()?.ino(),
            names: names.map(|name| name.to_string_lossy().into_owned()).collect(),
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
    found.sort_by_key(|(empty, _)| *empty);
    Ok(found.swap_remove(0).1)
}

/// The v2 cgroups that have a process, by their paths from where v2 is mounted.
pub fn populated_paths() -> Vec<String> {
    let Some(mount) = mounts().into_iter().find(|mount| mount.hierarchy == Hierarchy::V2) else {
        return Vec::new();
    };
    let (mut found, mut folders) = (Vec::new(), vec![mount.point.clone()]);
    while let Some(folder) = folders.pop() {
        let entries = folder.read_dir().into_iter().flatten().flatten();
        for child in
            entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir())).map(|it| it.path())
        {
            if std::fs::read_to_string(child.join("cgroup.events"))
                .is_ok_and(|it| it.contains("populated 1"))
            {
                found.extend(
                    child.strip_prefix(&mount.point).map(|path| format!("/{}", path.display())),
                );
                folders.push(child);
            }
        }
    }
    found
}

fn is_populated(folder: &Path) -> bool {
    let children = || folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    std::fs::read(folder.join("cgroup.procs")).is_ok_and(|pids| !pids.is_empty())
        || children().any(|child| child.is_dir() && is_populated(&child))
}

#[test]
fn hybrid_mounts_and_memberships_are_read() {
    let mountinfo = "\
36 27 0:32 / /sys/fs/cgroup rw - tmpfs tmpfs rw,mode=755
37 36 0:33 / /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpuacct,cpu
45 36 0:41 / /sys/fs/cgroup/systemd rw - cgroup cgroup rw,name=systemd
46 36 0:42 / /sys/fs/my\\040cgroups rw - cgroup2 cgroup2 rw";
    assert_eq!(
        parse_mounts(mountinfo),
        [
            Mount { hierarchy: Hierarchy::V2, point: "/sys/fs/my cgroups".into() },
            Mount { hierarchy: Hierarchy::V1("cpu"), point: "/sys/fs/cgroup/cpu,cpuacct".into() },
        ]
    );
    assert_eq!(
        memberships("9:name=systemd:/a\n2:cpuacct,cpu:/b:c\n0::/\n"),
        [(Hierarchy::V1("cpu"), "/b:c".to_owned()), (Hierarchy::V2, "/".to_owned()),]
    );
}
