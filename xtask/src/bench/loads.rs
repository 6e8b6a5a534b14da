//! The workloads that run while the tools are measured.

use std::net::{TcpListener, TcpStream};
use std::process::Command;

use anyhow::Result;
use bpfprof_tests::java::TOMCAT;
use bpfprof_tests::programs::{Program, source};
use bpfprof_tests::{Running, wait_until};
use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;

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
    /// Each of these processes leads a process group of its own.
    processes: Vec<Running>,
    folder: TempDir,
}

/// A server in each of four languages. Each script listens on port `$0`, and has the test programs in `$1`.
const SERVERS: [&str; 4] = [
    "javac -d . $1/java/Server.java; exec java -XX:-UsePerfData Server $0",
    "cp $1/managed/shop.py .; exec gunicorn -b 127.0.0.1:$0 shop:app",
    "exec /usr/bin/node $1/managed/shop.js $0",
    "cp $1/managed/shop.ru $1/managed/shop.erb .; exec puma -e production -t 1:1 -b tcp://127.0.0.1:$0 shop.ru",
];

impl Load {
    pub fn start(kind: LoadKind) -> Result<Self> {
        let cpus = std::thread::available_parallelism()?.get();
        let mut load = Self { processes: Vec::new(), folder: tempfile::tempdir()? };
        match kind {
            LoadKind::Service | LoadKind::BareService => {
                let program = if kind == LoadKind::Service { SERVICE } else { BARE_SERVICE }.path();
                (0..cpus).for_each(|_| load.add("exec $0 86400", &program));
            }
            LoadKind::Redis => {
                let port = load.serve("exec redis-server --bind 127.0.0.1 --port $0 --save ''")?;
                load.add("exec redis-benchmark -p $0 -q -l -n 2000 -t set,get,zadd -r 1000", &port);
            }
            LoadKind::Build => {
                let script = "while :; do for file in $1/[d-f]*.c $1/[s-t]*.c; do gcc -w -O2 -c -o /dev/null $file || true; done; done";
                (0..cpus).for_each(|_| load.add(script, "sh"));
            }
            LoadKind::Idle => {}
        }
        Ok(load)
    }

    /// Starts Redis, Tomcat, Flask under gunicorn, Node and Sinatra under puma, each with a client that keeps it busy.
    pub fn of_every_runtime() -> Result<Self> {
        let mut load = Self::start(LoadKind::Redis)?;
        let ports = SERVERS.into_iter().map(|script| load.serve(script));
        for port in ports.collect::<Result<Vec<_>>>()? {
            load.add("exec wrk -t 1 -c 2 -d 86400 http://127.0.0.1:$0/items/300", &port);
        }
        Ok(load)
    }

    /// Returns the server's port, once it listens.
    fn serve(&mut self, script: &str) -> Result<String> {
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        self.add(script, &port.to_string());
        wait_until(script, || TcpStream::connect(("127.0.0.1", port)).is_ok());
        Ok(port.to_string())
    }

    fn add(&mut self, script: &str, word: &str) {
        let mut shell = Command::new("sh");
        std::os::unix::process::CommandExt::process_group(&mut shell, 0);
        shell
            .args(["-ec", &format!("echo; exec > /dev/null 2>&1; {script}"), word])
            .arg(source(""));
        shell.env("CLASSPATH", format!("{TOMCAT}:.")).current_dir(&self.folder);
        self.processes.push(Running::spawn(&mut shell));
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        for process in &self.processes {
            let _ = kill_process_group(Pid::from_child(&process.child), Signal::KILL);
        }
    }
}
