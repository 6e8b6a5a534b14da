//! Real containers, run by runc.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::programs::Program;
use crate::{Running, cgroup, random_id, scratch};

/// Every container has its program at this path, whichever program it is.
const PROGRAM_PATH: &str = "/app";

/// A runc with a state folder of its own.
pub struct Runtime {
    state: TempDir,
}

/// An OCI bundle: the root file system and the configuration of a container.
pub struct Bundle {
    folder: TempDir,
    pub config: Value,
}

pub struct Container<'a> {
    runtime: &'a Runtime,
    pub id: String,
    pub process: Running,
    _bundle: Bundle,
}

impl Bundle {
    /// `cgroup` is the name of a new cgroup beneath the test's own.
    pub fn new(program: Program, seconds: &str, cgroup: &str) -> Self {
        let folder = scratch();
        std::fs::create_dir(folder.path().join("root")).unwrap();
        std::fs::copy(program.path(), folder.path().join(format!("root{PROGRAM_PATH}"))).unwrap();
        // Under v2 alone, runc takes a relative path from the parent of its own cgroup.
        let cgroups_path = match (cgroup::own_path("cpu"), cgroup::own_path("")) {
            (None, Some(own)) => format!("{}/{cgroup}", own.trim_end_matches('/')),
            _ => cgroup.to_owned(),
        };
        let namespaces =
            ["pid", "mount", "ipc", "uts", "network"].map(|kind| json!({"type": kind}));
        let config = json!({
            "ociVersion": "1.0.2",
            "root": {"path": "root"},
            "process": {"args": [PROGRAM_PATH, seconds], "cwd": "/", "user": {"uid": 0, "gid": 0}},
            "mounts": [
                {"destination": "/proc", "type": "proc", "source": "proc"},
                {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
            ],
            "linux": {"cgroupsPath": cgroups_path, "namespaces": namespaces},
        });
        Self { folder, config }
    }

    pub fn root(&self) -> std::path::PathBuf {
        self.folder.path().join("root")
    }
}

impl Default for Runtime {
    fn default() -> Self {
        Self { state: scratch() }
    }
}

impl Runtime {
    pub fn root(&self) -> &str {
        self.state.path().to_str().unwrap()
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("runc");
        command.args(["--root", self.root()]).args(arguments);
        command
    }

    /// Returns a command that runs a container until it exits.
    pub fn run_command(&self, id: &str, bundle: &Bundle) -> Command {
        let folder: &Path = bundle.folder.path();
        std::fs::write(folder.join("config.json"), bundle.config.to_string()).unwrap();
        let mut command = self.command(&["run", id]);
        command.current_dir(folder);
        command
    }

    /// Returns once the program has printed its first line.
    pub fn run(&self, id: &str, bundle: Bundle) -> Container<'_> {
        let process = Running::spawn(&mut self.run_command(id, &bundle));
        Container { runtime: self, id: id.to_owned(), process, _bundle: bundle }
    }

    /// Starts a busy container, with an id and a cgroup name as Docker gives them.
    pub fn run_like_docker(&self, program: Program) -> Container<'_> {
        let id = random_id();
        self.run(&id, Bundle::new(program, "600", &format!("docker-{id}.scope")))
    }
}

impl Drop for Container<'_> {
    fn drop(&mut self) {
        let _ = self.runtime.command(&["kill", &self.id, "KILL"]).output();
        let _ = self.process.child.wait();
        let _ = self.runtime.command(&["delete", "--force", &self.id]).output();
    }
}
