//! A file system that is easy to fill.

use std::path::Path;
use std::process::Command;

use crate::Running;

/// A small tmpfs. It is mounted in a namespace of its own, and so is removed when the process that
/// holds it ends.
pub struct SmallDisk {
    pub path: String,
    _holder: Running,
}

impl SmallDisk {
    pub fn mount(folder: &Path, size: &str) -> Self {
        let script = "mount -t tmpfs -o size=$0,mode=700 none $1; cd $1; echo; read line";
        let holder = Running::spawn(
            Command::new("unshare").args(["--mount", "sh", "-ec", script, size]).arg(folder),
        );
        Self { path: format!("/proc/{}/cwd", holder.pid()), _holder: holder }
    }

    pub fn used_bytes(&self) -> u64 {
        let disk = rustix::fs::statvfs(&self.path).unwrap();
        (disk.f_blocks - disk.f_bfree) * disk.f_frsize
    }
}
