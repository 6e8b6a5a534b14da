//! A cgroup beneath the test's own.

use std::path::{Path, PathBuf};
use std::process::Command;

pub struct Cgroup {
    pub folder: PathBuf,
}

/// Returns the test's own cgroup in the hierarchy of this v1 controller, or in v2 for `""`.
pub fn own_path(controller: &str) -> Option<String> {
    let memberships = std::fs::read_to_string("/proc/self/cgroup").unwrap();
    memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        controllers.split(',').any(|name| name == controller).then(|| path.to_owned())
    })
}

fn own_folder(controller: &str) -> Option<PathBuf> {
    let mounts = std::fs::read_to_string("/proc/mounts").unwrap();
    let point = mounts.lines().find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, point, "cgroup2", ..] if controller.is_empty() => Some(point),
        [_, point, "cgroup", options, ..]
            if options.split(',').any(|option| option == controller) =>
        {
            Some(point)
        }
        _ => None,
    })?;
    Some(Path::new(point).join(own_path(controller)?.trim_start_matches('/')))
}

impl Cgroup {
    /// Creates one cgroup under v2 and one under v1, as far as the machine has those hierarchies.
    pub fn in_each_version(name: &str) -> Vec<Self> {
        let cgroups: Vec<Self> = ["", "cpu"]
            .into_iter()
            .filter_map(own_folder)
            .map(|own| Self::at(own.join(name)))
            .collect();
        assert!(!cgroups.is_empty(), "CANNOT RUN HERE: no cgroup hierarchy is mounted");
        cgroups
    }

    fn at(folder: PathBuf) -> Self {
        std::fs::create_dir(&folder).unwrap();
        Self { folder }
    }

    pub fn child(&self, name: &str) -> Self {
        Self::at(self.folder.join(name))
    }

    pub fn path(&self) -> &str {
        self.folder.to_str().unwrap()
    }

    /// Returns a command that joins the cgroup and then executes `program`.
    pub fn command(&self, program: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new("sh");
        command
            .args(["-c", r#"echo $$ > "$0/cgroup.procs" && exec "$@""#, self.path(), program])
            .args(arguments);
        command
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir(&self.folder);
    }
}
