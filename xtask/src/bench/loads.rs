//! The workloads that run while the tools are measured.

use std::net::{TcpListener, TcpStream};
use std::process::Command;

use anyhow::Result;
use bpfprof_tests::programs::{Program, source};
use bpfprof_tests::{Running, wait_until, within};
use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;

use crate::shell::{CommandExt, command};

pub const SERVICE: Program = Program::new("service", "service.c", "");
pub const BARE_SERVICE: Program =
    Program::new("service-bare", "service.c", "-O2 -fomit-frame-pointer");

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum LoadKind {
    /// Thousands of distinct stacks, with frame pointers
    Service,
    /// The same without them
    BareService,
    Redis,
    Build,
    Idle,
}

pub struct Load {
    /// The process that does the work, if there is just one.
    pub pid: Option<String>,
    /// Each of these processes leads a process group of its own.
    processes: Vec<Running>,
    redis_port: Option<String>,
    folder: TempDir,
}

impl Load {
    pub fn start(kind: LoadKind) -> Result<Self> {
        let cpus = std::thread::available_parallelism()?.get();
        let mut load = Self {
            pid: None,
            processes: Vec::new(),
            redis_port: None,
            folder: tempfile::tempdir()?,
        };
        std::fs::write(load.folder.path().join("progress"), "")?;
        match kind {
            LoadKind::Service | LoadKind::BareService => {
                let program = if kind == LoadKind::Service { SERVICE } else { BARE_SERVICE }.path();
                (0..cpus).for_each(|_| load.add("exec $0 86400 progress", &program));
            }
            LoadKind::Redis => {
                let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string();
                load.add(
                    "echo; exec redis-server --bind 127.0.0.1 --port $0 --save '' > log",
                    &port,
                );
                wait_until("Redis listens", || {
                    TcpStream::connect(format!("127.0.0.1:{port}")).is_ok()
                });
                load.add("echo; exec redis-benchmark -p $0 -q -l -n 2000 -t set,get,zadd -r 1000 > /dev/null", &port);
                (load.pid, load.redis_port) = (Some(load.processes[0].pid()), Some(port));
            }
            LoadKind::Build => {
                let script = "echo; while :; do for file in $0/[d-f]*.c $0/[s-t]*.c; do gcc -w -O2 -c -o /dev/null $file; echo >> progress; done; done";
                (0..cpus).for_each(|_| load.add(script, &source("").to_string_lossy()));
            }
            LoadKind::Idle => {}
        }
        Ok(load)
    }

    fn add(&mut self, script: &str, word: &str) {
        let mut shell = Command::new("sh");
        std::os::unix::process::CommandExt::process_group(&mut shell, 0);
        self.processes
            .push(Running::spawn(shell.args(["-c", script, word]).current_dir(&self.folder)));
    }

    /// Returns the work that the load has done so far, in a unit that depends on the load.
    pub fn progress(&self) -> Result<f64> {
        let Some(port) = &self.redis_port else {
            return Ok(std::fs::metadata(within(&self.folder, "progress"))?.len() as f64);
        };
        let stats = command(&format!("redis-cli -p {port} info stats")).read()?;
        Ok(stats
            .lines()
            .find_map(|line| line.strip_prefix("total_commands_processed:"))
            .unwrap_or_default()
            .trim()
            .parse()?)
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        for process in &self.processes {
            let _ = kill_process_group(Pid::from_child(&process.child), Signal::KILL);
        }
    }
}
