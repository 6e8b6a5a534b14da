//! Sandboxed processes that parse untrusted files for us. A file that is cut short, enormous,
//! malicious or on a stalled mount crashes or stalls one of these, and not the recording. Imports
//! `target` and above.

mod background;
pub mod broker;
mod channel;
mod child;
mod parsed;
mod queue;
mod sandbox;
mod turns;

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::Context;
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use background::Background;
pub use broker::Opener;
pub use child::wait_for_the_dying;
pub use parsed::Parsed;
pub use queue::{Queue, Stopping};
pub use turns::take_short_turns;

use bpfprof_profile::{Overhead, Unnamed};

use crate::os::limits::Limit;
use crate::os::signals;
use channel::Channel;
use child::Running;

/// The time limit of a request once a signal has told us to hurry.
const TIME_IN_A_HURRY: Duration = Duration::from_millis(150);

/// Our side. The process is started when it is needed, and again after a failure.
pub struct Worker {
    subcommand: &'static str,
    time_limit: Duration,
    running: Option<Running>,
    cost: Overhead,
}

impl Worker {
    /// `subcommand` must call [`serve`].
    pub fn new(subcommand: &'static str, time_limit: Duration) -> Self {
        Self { subcommand, time_limit, running: None, cost: Overhead::default() }
    }

    /// Starts the process now, so that the first question need not wait for it.
    pub fn warm_up(&mut self) {
        self.running = Running::start(self.subcommand, self.time_limit).ok();
    }

    /// The error is [`Unnamed::FileUnreadable`] if this question crashes or stalls a worker. The
    /// worker gets `fds` at once, and may ask `opener` for more until it has answered.
    pub fn ask<A: DeserializeOwned>(
        &mut self,
        question: &impl Serialize,
        fds: &[BorrowedFd],
        opener: Option<&Opener>,
    ) -> Result<A, Unnamed> {
        while !signals::is_out_of_time() {
            let (was_new, subcommand) = (self.running.is_none(), self.subcommand);
            let running = match &mut self.running {
                Some(running) => running,
                none => {
                    none.insert(Running::start(subcommand, self.time_limit).map_err(|error| {
                        log::debug!("cannot start {subcommand}: {error}");
                        Limit::behind(&error).map_or(Unnamed::FileUnreadable, Limit::note)
                    })?)
                }
            };
            running.broker.open_with(opener.cloned());
            let answer = exchange(&mut running.channel, question, fds, self.time_limit);
            running.broker.open_with(None);
            let error = match answer {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            log::debug!("{subcommand} failed: {error}");
            self.stop();
            match error.kind() {
                io::ErrorKind::Interrupted => break,
                io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock => {}
                // It may have died of what earlier files left in its memory.
                _ if !was_new => continue,
                _ => {}
            }
            return Err(Unnamed::FileUnreadable);
        }
        Err(Unnamed::Interrupted)
    }

    /// For a message that matters only to a worker that is running, and so starts none.
    pub fn tell<A: DeserializeOwned>(&mut self, message: &impl Serialize) -> Option<A> {
        self.running.as_ref()?;
        self.ask(message, &[], None).ok()
    }

    fn stop(&mut self) {
        let Some(cost) = self.running.take().map(Running::stop) else { return };
        self.cost.peak_rss_bytes = self.cost.peak_rss_bytes.max(cost.peak_rss_bytes);
        self.cost.cpu_seconds += cost.cpu_seconds;
    }

    /// Returns what its processes cost.
    pub fn finish(mut self) -> Overhead {
        self.stop();
        self.cost
    }
}

fn exchange<A: DeserializeOwned>(
    channel: &mut Channel,
    question: &impl Serialize,
    fds: &[BorrowedFd],
    time_limit: Duration,
) -> io::Result<A> {
    let start = Instant::now();
    channel.send(question, fds)?;
    while !channel.is_ready_within(signals::LOOK_EVERY) {
        if start.elapsed() > time_limit {
            return Err(io::ErrorKind::TimedOut.into());
        } else if signals::is_hurried() && start.elapsed() > TIME_IN_A_HURRY {
            return Err(io::ErrorKind::Interrupted.into());
        }
    }
    Ok(channel.receive()?.0)
}

/// The worker's side: enters the sandbox, and answers questions on its standard streams until they
/// close.
pub fn serve<Q: DeserializeOwned, A: Serialize>(
    mut answer: impl FnMut(Q, Vec<OwnedFd>) -> A,
) -> anyhow::Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    take_short_turns();
    // Started through /proc/self/exe, it would otherwise be called `exe`.
    rustix::thread::set_name(c"bpfprof")?;
    let mut channel = Channel::on_standard_streams()?;
    sandbox::enter()?;
    let greeting = channel.receive::<()>().ok().and_then(|((), mut fds)| fds.pop());
    broker::connect(greeting.context("only bpfprof itself can start a worker")?);
    while let Ok((question, fds)) = channel.receive() {
        channel.send(&answer(question, fds), &[])?;
    }
    Ok(())
}
