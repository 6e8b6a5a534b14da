//! Processes that parse strangers' files for us. A file that is cut short, enormous or on a stalled
//! mount crashes or stalls one of these, and not the recording. Imports `target` and `profile`.

mod background;
mod channel;
mod parsed;
mod queue;
mod turns;

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, Signal, set_parent_process_death_signal, setrlimit};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use background::Background;
pub use parsed::Parsed;
pub use queue::{Queue, Stopping};
pub use turns::take_short_turns;

use crate::profile::Overhead;
use crate::target::procfs;
use channel::Channel;

const MAX_HEAP_BYTES: u64 = 1 << 30;

/// Each tells when a worker that was killed is gone.
static DYING: Mutex<Vec<Receiver<bool>>> = Mutex::new(Vec::new());

/// Before we exit, so that none outlives us and `time` counts them. One that is stuck in a file
/// system cannot die yet, and must not hold us up.
pub fn wait_for_the_dying() {
    let deadline = Instant::now() + Duration::from_secs(1);
    for waited in DYING.lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
        let _ = waited.recv_timeout(deadline.saturating_duration_since(Instant::now()));
    }
}

/// Our side. The process is started when it is needed, and again after a failure.
pub struct Worker {
    subcommand: &'static str,
    time_limit: Duration,
    running: Option<(Child, Channel)>,
    cost: Overhead,
}

impl Worker {
    /// `subcommand` must call [`serve`].
    pub fn new(subcommand: &'static str, time_limit: Duration) -> Self {
        Self { subcommand, time_limit, running: None, cost: Overhead::default() }
    }

    /// Starts the process now, so that the first question need not wait for it.
    pub fn warm_up(&mut self) {
        self.running = start(self.subcommand, self.time_limit).ok();
    }

    /// `None` if this question crashes or stalls a worker.
    pub fn ask<A: DeserializeOwned>(
        &mut self,
        question: &impl Serialize,
        fds: &[BorrowedFd],
    ) -> Option<A> {
        loop {
            let was_new = self.running.is_none();
            let error = match self.exchange(question, fds) {
                Ok(answer) => return Some(answer),
                Err(error) => error,
            };
            log::debug!("{} failed: {error}", self.subcommand);
            self.stop();
            // It may also have died of what earlier files left in its memory.
            if was_new || error.kind() == io::ErrorKind::WouldBlock {
                return None;
            }
        }
    }

    fn exchange<A: DeserializeOwned>(
        &mut self,
        question: &impl Serialize,
        fds: &[BorrowedFd],
    ) -> io::Result<A> {
        let (_, channel) = match &mut self.running {
            Some(running) => running,
            none => none.insert(start(self.subcommand, self.time_limit)?),
        };
        channel.send(question, fds)?;
        Ok(channel.receive()?.0)
    }

    fn stop(&mut self) {
        let Some((mut child, _channel)) = self.running.take() else { return };
        // The pages of our executable count once, in the first process.
        let shared = procfs::shared_bytes(child.id()).unwrap_or(0);
        let peak = procfs::peak_rss(child.id()).unwrap_or(0).saturating_sub(shared);
        self.cost.peak_rss_bytes = self.cost.peak_rss_bytes.max(peak);
        self.cost.cpu_seconds += procfs::cpu_seconds(child.id()).unwrap_or(0.0);
        let _ = child.kill();
        let (reaped, waited) = mpsc::channel();
        std::thread::spawn(move || reaped.send(child.wait().is_ok()));
        let mut dying = DYING.lock().unwrap_or_else(PoisonError::into_inner);
        dying.retain(|it| it.try_recv() == Err(TryRecvError::Empty));
        dying.push(waited);
    }

    /// Returns what its processes cost.
    pub fn finish(mut self) -> Overhead {
        self.stop();
        self.cost
    }
}

fn start(subcommand: &str, time_limit: Duration) -> io::Result<(Child, Channel)> {
    let (ours, [input, output]) = Channel::open(time_limit)?;
    let mut command = Command::new("/proc/self/exe");
    command.arg0("bpfprof").arg(subcommand).stdin(input).stdout(output);
    // In a group of its own, it does not get the terminal's Ctrl-C.
    command.stderr(Stdio::null()).process_group(0);
    Ok((command.spawn()?, ours))
}

/// The worker's side: answers questions on its standard streams, until they close.
pub fn serve<Q: DeserializeOwned, A: Serialize>(
    mut answer: impl FnMut(Q, Vec<OwnedFd>) -> A,
) -> anyhow::Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    take_short_turns();
    // Started through /proc/self/exe, it would otherwise be called `exe`.
    rustix::thread::set_name(c"bpfprof")?;
    for (resource, limit) in [(Resource::Data, MAX_HEAP_BYTES), (Resource::Core, 0)] {
        // A limit that is lower already stays.
        let _ = setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) });
    }
    let mut channel = Channel::on_standard_streams()?;
    while let Ok((question, fds)) = channel.receive() {
        channel.send(&answer(question, fds), &[])?;
    }
    Ok(())
}
