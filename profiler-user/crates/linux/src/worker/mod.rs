//! Sandboxed worker processes that parse untrusted files. A file that is truncated, enormous,
//! malicious or on a stalled mount crashes or stalls a worker, and the recording goes on.
//!
//! The profiler sends requests with [`Worker::call`], and the worker process handles them in
//! [`serve`]. This folder may import `os` and procfs, and knows nothing of what is parsed.

mod background;
pub mod broker;
mod channel;
mod child;
mod sandbox;
mod thread;
mod time_slice;

use std::io;
use std::num::NonZeroUsize;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Context;
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use background::BackgroundJobs;
pub use broker::Opener;
pub use child::reap_killed_workers;
pub use thread::{StoppingWorker, WorkerThread};
pub use time_slice::use_short_time_slice;

use bpfprof_profile::{Overhead, Unnamed};

use crate::os::file_pages::FilePages;
use crate::os::limits::Limit;
use crate::os::signals;
use channel::Channel;
use child::WorkerProcess;

/// How many files a worker keeps parsed between requests.
pub const MAX_PARSED_FILES: NonZeroUsize = NonZeroUsize::new(64).unwrap();

/// The timeout of a request once a signal has asked the profiler to shut down quickly.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_millis(150);

static RELEASES_EXECUTABLE: AtomicBool = AtomicBool::new(false);

/// Has the workers that start from now on release the pages of the executable too, and not only those of the files that they
/// parse. That would not lower the peak of a recording, and would hide from its summary which pages were shared.
pub fn release_executable_pages() {
    RELEASES_EXECUTABLE.store(true, Ordering::Relaxed);
}

/// Why a request to a worker got no response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkerError {
    /// A newly started worker died while it handled the request, or sent a malformed response.
    Crashed,
    /// The worker did not respond within its timeout, and was killed.
    TimedOut,
    /// A signal asked the profiler to shut down before the worker responded.
    Interrupted,
    /// No worker process could be started. The value names the resource limit, if one was the cause.
    CannotStart(Unnamed),
}

impl From<WorkerError> for Unnamed {
    fn from(error: WorkerError) -> Self {
        match error {
            WorkerError::Crashed | WorkerError::TimedOut => Self::FileUnreadable,
            WorkerError::Interrupted => Self::Interrupted,
            WorkerError::CannotStart(reason) => reason,
        }
    }
}

/// The profiler's handle to a worker. The process is started by the first request, and again after
/// each failure.
pub struct Worker {
    subcommand: &'static str,
    timeout: Duration,
    process: Option<WorkerProcess>,
    /// The CPU time and peak memory of the processes that have been stopped so far.
    overhead: Overhead,
}

impl Worker {
    /// The worker runs as `bpfprof SUBCOMMAND`, which must call [`serve`].
    pub fn new(subcommand: &'static str, timeout: Duration) -> Self {
        Self { subcommand, timeout, process: None, overhead: Overhead::default() }
    }

    /// Starts the process now, so that the first request need not wait for it.
    pub fn warm_up(&mut self) {
        // If this fails, the first request tries again and returns the error.
        self.process = WorkerProcess::start(self.subcommand, self.timeout).ok();
    }

    /// Sends a request and waits for the response. The worker gets `fds` with the request, and may
    /// ask `opener` for more files until it has responded.
    pub fn call<Response: DeserializeOwned>(
        &mut self,
        request: &impl Serialize,
        fds: &[BorrowedFd],
        opener: Option<&Opener>,
    ) -> Result<Response, WorkerError> {
        while !signals::is_past_grace_period() {
            let (is_new_process, timeout) = (self.process.is_none(), self.timeout);
            let process = self.running_process()?;
            process.broker.set_opener(opener.cloned());
            let response = round_trip(&mut process.channel, request, fds, timeout);
            process.broker.set_opener(None);
            let error = match response {
                Ok(response) => return Ok(response),
                Err(error) => error,
            };
            log::debug!("{} failed: {error}", self.subcommand);
            self.stop();
            match error.kind() {
                io::ErrorKind::Interrupted => break,
                io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock => {
                    return Err(WorkerError::TimedOut);
                }
                _ if is_new_process => return Err(WorkerError::Crashed),
                // An older process may have died of what earlier files left in its memory, so the
                // request is retried in a new one.
                _ => {}
            }
        }
        Err(WorkerError::Interrupted)
    }

    /// Sends a request that only releases state in the worker, and discards the response. No
    /// process is started for it.
    pub fn notify<Response: DeserializeOwned>(&mut self, request: &impl Serialize) {
        if self.process.is_some() {
            // A failure kills the worker, which releases the state just as well.
            let _ = self.call::<Response>(request, &[], None);
        }
    }

    fn running_process(&mut self) -> Result<&mut WorkerProcess, WorkerError> {
        let process = match self.process.take() {
            Some(process) => process,
            None => WorkerProcess::start(self.subcommand, self.timeout).map_err(|error| {
                log::debug!("cannot start {}: {error}", self.subcommand);
                let limit = Limit::from_error(&error);
                WorkerError::CannotStart(limit.map_or(Unnamed::FileUnreadable, Limit::record_hit))
            })?,
        };
        Ok(self.process.insert(process))
    }

    fn stop(&mut self) {
        let Some(used) = self.process.take().map(WorkerProcess::stop) else { return };
        self.overhead.peak_rss_bytes = self.overhead.peak_rss_bytes.max(used.peak_rss_bytes);
        self.overhead.cpu_seconds += used.cpu_seconds;
    }

    /// Stops the worker, and returns the CPU time and peak memory of all its processes.
    pub fn finish(mut self) -> Overhead {
        self.stop();
        self.overhead
    }
}

fn round_trip<Response: DeserializeOwned>(
    channel: &mut Channel,
    request: &impl Serialize,
    fds: &[BorrowedFd],
    timeout: Duration,
) -> io::Result<Response> {
    let start = Instant::now();
    channel.send(request, fds)?;
    while !channel.is_readable_within(signals::POLL_INTERVAL) {
        if start.elapsed() > timeout {
            return Err(io::ErrorKind::TimedOut.into());
        } else if signals::is_cancelled() && start.elapsed() > SHUTDOWN_TIMEOUT {
            return Err(io::ErrorKind::Interrupted.into());
        }
    }
    Ok(channel.receive()?.0)
}

/// The main loop of a worker process. It enters the sandbox, and then handles the requests on its
/// standard input until that is closed.
pub fn serve<Request: DeserializeOwned, Response: Serialize>(
    mut handle: impl FnMut(Request, Vec<OwnedFd>) -> Response,
) -> anyhow::Result<()> {
    const NOT_STARTED_BY_PROFILER: &str = "only bpfprof itself can start a worker";
    set_parent_process_death_signal(Some(Signal::KILL))?;
    use_short_time_slice();
    // The worker is started through /proc/self/exe, so its name would otherwise be `exe`.
    rustix::thread::set_name(c"bpfprof")?;
    let mut channel = Channel::on_standard_streams()?;
    let mut file_pages = FilePages::of_all_files();
    sandbox::enter()?;
    // The first message says whether to release the executable's pages, and carries the socket to the broker.
    let Ok((releases_executable, mut fds)) = channel.receive::<bool>() else {
        anyhow::bail!(NOT_STARTED_BY_PROFILER)
    };
    broker::connect(fds.pop().context(NOT_STARTED_BY_PROFILER)?);
    if !releases_executable {
        file_pages.keep_executable();
    }
    while let Ok((request, fds)) = channel.receive() {
        channel.send(&handle(request, fds), &[])?;
        file_pages.release_if_due();
    }
    Ok(())
}
