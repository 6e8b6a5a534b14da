//! Starts and stops one worker process.

use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::sync::atomic::Ordering;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use bpfprof_profile::Overhead;

use super::broker::Broker;
use super::channel::Channel;
use crate::os::{capabilities, threads};
use crate::procfs;

const MAX_LOG_LINE_BYTES: u64 = 4096;

/// Workers that were killed, and have not been waited for yet.
static KILLED: Mutex<Vec<Child>> = Mutex::new(Vec::new());

pub struct WorkerProcess {
    child: Child,
    pub channel: Channel,
    pub broker: Broker,
}

impl WorkerProcess {
    pub fn start(subcommand: &'static str, timeout: Duration) -> io::Result<Self> {
        let (mut channel, [input, output]) = Channel::open(timeout)?;
        let (broker, to_broker) = Broker::start()?;
        channel.send(&super::RELEASES_EXECUTABLE.load(Ordering::Relaxed), &[to_broker.as_fd()])?;
        drop(to_broker);
        let is_verbose = log::log_enabled!(log::Level::Debug);
        let mut command = Command::new("/proc/self/exe");
        // The profiler's environment may hold secrets, so the worker does not inherit it.
        command.arg0("bpfprof").arg(subcommand).env_clear().stdin(input).stdout(output);
        command.envs(std::env::var_os("LD_LIBRARY_PATH").map(|path| ("LD_LIBRARY_PATH", path)));
        // The worker gets its own process group, so that Ctrl-C at the terminal does not reach it.
        command.stderr(if is_verbose { Stdio::piped() } else { Stdio::null() }).process_group(0);
        let mut child = command.spawn()?;
        if let Some(errors) = child.stderr.take() {
            // Without this thread, only the worker's debug messages are lost.
            let _ = threads::spawn("worker-log", move || log_lines(subcommand, errors));
        }
        Ok(Self { child, channel, broker })
    }

    /// Kills the process, and returns its CPU time and peak memory.
    pub fn stop(mut self) -> Overhead {
        let (pid, _capabilities) = (self.child.id(), capabilities::raise());
        // Shared pages are mostly those of the executable, which the main process already counts.
        let overhead = Overhead {
            cpu_seconds: procfs::cpu_seconds(pid).unwrap_or(0.0),
            peak_rss_bytes: (procfs::peak_rss(pid).unwrap_or(0))
                .saturating_sub(procfs::shared_bytes(pid).unwrap_or(0)),
        };
        if let Ok(Some(status)) = self.child.try_wait() {
            log::debug!("worker {pid} ended with {status}");
        }
        let _ = self.child.kill();
        KILLED.lock().unwrap_or_else(PoisonError::into_inner).push(self.child);
        reap_exited();
        overhead
    }
}

fn log_lines(subcommand: &str, errors: ChildStderr) {
    let (mut errors, mut line) = (BufReader::new(errors), Vec::new());
    while (&mut errors).take(MAX_LOG_LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|n| n > 0) {
        log::debug!("{subcommand}: {}", String::from_utf8_lossy(line.trim_ascii()));
        line.clear();
    }
}

/// Reaps the killed workers that have exited, and returns whether none is left.
fn reap_exited() -> bool {
    let mut killed = KILLED.lock().unwrap_or_else(PoisonError::into_inner);
    killed.retain_mut(|child| matches!(child.try_wait(), Ok(None)));
    killed.is_empty()
}

/// Called before the profiler exits or waits for its command, so that no worker outlives it and `time` counts their CPU time.
/// A worker that is stuck in a file system cannot die yet, so this waits for at most a second.
pub fn reap_killed_workers() {
    let deadline = Instant::now() + Duration::from_secs(1);
    while !reap_exited() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_micros(200));
    }
}
