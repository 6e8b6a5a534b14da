//! Starts and ends one worker process.

use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use bpfprof_profile::Overhead;

use super::broker::Broker;
use super::channel::Channel;
use crate::os::{capabilities, threads};
use crate::target::procfs;

const MAX_LINE_BYTES: u64 = 4096;

/// Workers that were killed, and have not been waited for yet.
static DYING: Mutex<Vec<Child>> = Mutex::new(Vec::new());

pub struct Running {
    child: Child,
    pub channel: Channel,
    pub broker: Broker,
}

impl Running {
    pub fn start(subcommand: &'static str, time_limit: Duration) -> io::Result<Self> {
        let (mut channel, [input, output]) = Channel::open(time_limit)?;
        let (broker, to_broker) = Broker::start()?;
        channel.send(&(), &[to_broker.as_fd()])?;
        drop(to_broker);
        let is_verbose = log::log_enabled!(log::Level::Debug);
        let mut command = Command::new("/proc/self/exe");
        // Our environment may hold secrets.
        command.arg0("bpfprof").arg(subcommand).env_clear().stdin(input).stdout(output);
        command.envs(std::env::var_os("LD_LIBRARY_PATH").map(|it| ("LD_LIBRARY_PATH", it)));
        // In a group of its own, it does not get the terminal's Ctrl-C.
        command.stderr(if is_verbose { Stdio::piped() } else { Stdio::null() }).process_group(0);
        let mut child = command.spawn()?;
        if let Some(errors) = child.stderr.take() {
            let _ = threads::spawn("worker-log", move || log_lines(subcommand, errors));
        }
        Ok(Self { child, channel, broker })
    }

    /// Returns what it cost.
    pub fn stop(mut self) -> Overhead {
        let (pid, _sampler) = (self.child.id(), capabilities::raise());
        // The pages of our executable count once, in the first process.
        let cost = Overhead {
            cpu_seconds: procfs::cpu_seconds(pid).unwrap_or(0.0),
            peak_rss_bytes: (procfs::peak_rss(pid).unwrap_or(0))
                .saturating_sub(procfs::shared_bytes(pid).unwrap_or(0)),
        };
        if let Ok(Some(status)) = self.child.try_wait() {
            log::debug!("worker {pid} ended with {status}");
        }
        let _ = self.child.kill();
        DYING.lock().unwrap_or_else(PoisonError::into_inner).push(self.child);
        reap();
        cost
    }
}

fn log_lines(subcommand: &str, errors: ChildStderr) {
    let (mut errors, mut line) = (BufReader::new(errors), Vec::new());
    while (&mut errors).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|it| it > 0) {
        log::debug!("{subcommand}: {}", String::from_utf8_lossy(line.trim_ascii()));
        line.clear();
    }
}

/// Returns whether none is left.
fn reap() -> bool {
    let mut dying = DYING.lock().unwrap_or_else(PoisonError::into_inner);
    dying.retain_mut(|child| matches!(child.try_wait(), Ok(None)));
    dying.is_empty()
}

/// Before we exit, so that none outlives us and `time` counts them. One that is stuck in a file
/// system cannot die yet, and must not hold us up.
pub fn wait_for_the_dying() {
    let deadline = Instant::now() + Duration::from_secs(1);
    while !reap() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_micros(200));
    }
}
