//! Measures how much each way of profiling allocations slows a busy Redis, and how far `--alloc` is off when it pauses.
//!
//! A machine's speed drifts by more than the limit of 10%. So two servers share one CPU under the same load, only one of
//! them is profiled, and their CPU times for a request are compared.

use std::path::Path;
use std::process::{Child, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use bpfprof_tests::recording::plain;
use bpfprof_tests::{Recorder, Running, wait_until, within};
use tempfile::TempDir;

use super::{Args, spread};
use crate::shell::{CommandExt, command};

#[derive(Clone, Copy, PartialEq)]
enum Tool {
    Ours(&'static [&'static str]),
    Heaptrack,
    Bpftrace,
}

struct Redis {
    folder: TempDir,
    server: Running,
}

impl Redis {
    /// Starts a server through `prefix`, and gives it every key, so that each later request does the same.
    fn start(prefix: &str) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let mut server = command(&format!(
            "taskset -c 0 {prefix} redis-server --port 0 --unixsocket socket --pidfile pid --save"
        ));
        let redis = Self {
            server: Running::spawn(server.arg("").current_dir(&folder).stderr(Stdio::null())),
            folder,
        };
        wait_until("Redis listens", || {
            ["socket", "pid"].iter().all(|name| redis.folder.path().join(name).exists())
        });
        redis.load(100_000)?.wait()?;
        Ok(redis)
    }

    fn load(&self, requests: u32) -> Result<Child> {
        let mut client = command(&format!(
            "taskset -c 1 redis-benchmark -s socket -q -t set -P 16 -r 10000 -d 200 -n {requests}"
        ));
        Ok(client.current_dir(&self.folder).stdout(Stdio::null()).spawn()?)
    }

    fn ask(&self, words: &str) -> Result<String> {
        command(&format!("redis-cli -s {} {words}", within(&self.folder, "socket"))).read()
    }

    /// Returns the seconds of CPU time and the requests so far.
    fn totals(&self) -> Result<[f64; 2]> {
        let info = self.ask("info cpu stats")?;
        let field = |name: &str| {
            info.lines()
                .find_map(|line| line.strip_prefix(name)?.trim().parse::<f64>().ok())
                .context("Redis lacks a figure")
        };
        Ok([
            field("used_cpu_user:")? + field("used_cpu_sys:")?,
            field("total_commands_processed:")?,
        ])
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        // Under heaptrack, the server is a child of the process that was started.
        let _ = self.ask("shutdown nosave").map(|_| self.server.child.wait());
    }
}

/// Returns the nanoseconds of CPU time that a request takes with the tool and without, and the bytes that bpfprof found it to allocate.
fn measure(tool: Tool, seconds: u32, binary: &Path) -> Result<((f64, f64), f64)> {
    // bpftrace probes every process that has the file, so its server gets a copy.
    let libraries = tempfile::tempdir()?;
    let library = within(&libraries, "libjemalloc.so.2");
    std::fs::copy(
        format!("/usr/lib/{}-linux-gnu/libjemalloc.so.2", std::env::consts::ARCH),
        &library,
    )?;
    let prefix = format!(
        "env LD_LIBRARY_PATH={} {}",
        within(&libraries, "."),
        if tool == Tool::Heaptrack { "heaptrack -o trace" } else { "" }
    );
    let servers = [Redis::start(&prefix)?, Redis::start("")?];
    let pid = std::fs::read_to_string(within(&servers[0].folder, "pid"))?.trim().to_owned();
    let recorder = match tool {
        Tool::Ours(options) => {
            Some(Recorder::start_with(plain(binary), &[options, &["-p", &pid]].concat()))
        }
        _ => None,
    };
    let probe = format!(
        r#"uprobe:{library}:malloc {{ @[ustack] = sum(arg0); }} interval:ms:100 /!@ready/ {{ @ready = 1; printf("ready\n"); }}"#
    );
    let _tracer = (tool == Tool::Bpftrace)
        .then(|| Running::start("bpftrace", &["-q", "-B", "line", "-p", &pid, "-e", &probe]));

    let before = [servers[0].totals()?, servers[1].totals()?];
    let clients = [servers[0].load(2_000_000_000)?, servers[1].load(2_000_000_000)?];
    std::thread::sleep(Duration::from_secs(seconds.into()));
    clients
        .into_iter()
        .try_for_each(|mut client| client.kill().and_then(|()| client.wait()).map(drop))?;
    let after = [servers[0].totals()?, servers[1].totals()?];
    let bytes = recorder.map_or(0.0, |recorder| recorder.stop().figure("heap/allocated_bytes"));
    let [[with, requests], [without, other_requests]] =
        [0, 1].map(|server| [0, 1].map(|figure| after[server][figure] - before[server][figure]));
    Ok(((with * 1e9 / requests, without * 1e9 / other_requests), bytes / requests))
}

pub fn compare(args: &Args, binary: &Path) -> Result<()> {
    let tools = [
        // Each server has half of the time.
        ("--alloc", Tool::Ours(&["--alloc"]), 4 * args.seconds, Some(1.1)),
        (
            "--alloc=64K --alloc-limit none",
            Tool::Ours(&["--alloc=64K", "--alloc-limit", "none"]),
            args.seconds,
            None,
        ),
        ("heaptrack", Tool::Heaptrack, args.seconds, None),
        ("bpftrace on malloc", Tool::Bpftrace, args.seconds, None),
    ];
    spread::heading("CPU time of a pipelined SET in Redis, ns", "with", "without");
    let mut bytes = Vec::new();
    for (name, tool, seconds, target) in tools {
        let (times, allocated): (Vec<_>, Vec<_>) =
            (0..args.rounds).map(|_| measure(tool, seconds, binary)).collect::<Result<_>>()?;
        spread::row(name, &times, target);
        bytes.push(allocated);
    }
    spread::heading("Bytes that a SET allocates", "limited", "unlimited");
    spread::row(
        "--alloc",
        &Vec::from_iter(bytes[0].iter().copied().zip(bytes[1].iter().copied())),
        None,
    );
    Ok(())
}
