//! What ends a recording: its duration, a signal, a panic, or the end of the command or of every `--pid`.

use std::future::pending;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use anyhow::Result;
use rustix::process::{Pid, Signal, getpgrp, kill_process};
use tokio::process::Child;
use tokio::signal::unix::{self, SignalKind};
use tokio::time::{Instant, sleep_until};

use crate::capture::Marks;
use crate::os::{capabilities, signals, threads};
use crate::target::{Request, procfs};

struct Signals {
    interrupt: unix::Signal,
    terminate: unix::Signal,
    hang_up: Option<unix::Signal>,
}

impl Signals {
    fn new() -> Result<Self> {
        let under_nohup = signals::was_ignored(libc::SIGHUP);
        let ending =
            [libc::SIGINT, libc::SIGTERM].into_iter().chain((!under_nohup).then_some(libc::SIGHUP));
        ending.into_iter().try_for_each(signals::hurry_on)?;
        // With a handler, a file past the size limit is an error to report and not our end.
        drop(unix::signal(SignalKind::from_raw(libc::SIGXFSZ))?);
        Ok(Self {
            interrupt: unix::signal(SignalKind::interrupt())?,
            terminate: unix::signal(SignalKind::terminate())?,
            hang_up: (!under_nohup).then(|| unix::signal(SignalKind::hangup())).transpose()?,
        })
    }

    async fn next(&mut self) -> Signal {
        tokio::select! {
            _ = self.interrupt.recv() => Signal::INT,
            _ = self.terminate.recv() => Signal::TERM,
            _ = or_never(self.hang_up.as_mut().map(unix::Signal::recv)) => Signal::HUP,
        }
    }
}

async fn or_never<F: Future>(future: Option<F>) -> F::Output {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}

pub struct Ending {
    signals: Signals,
    deadline: Option<Instant>,
    command: Option<Child>,
    /// What is left of `--pid` and `--tid`, if they were given.
    targets: Option<(Vec<procfs::Process>, Vec<u32>)>,
}

impl Ending {
    pub fn new(request: &Request) -> Result<Self> {
        let processes = request.pids.iter().copied().filter_map(procfs::Process::open).collect();
        let targets = request.selects_ids().then(|| (processes, request.tids.clone()));
        Ok(Self { signals: Signals::new()?, deadline: None, command: None, targets })
    }

    pub fn start(&mut self, duration: Option<Duration>) {
        self.deadline = duration.map(|duration| Instant::now() + duration);
    }

    pub fn wait_for(&mut self, command: Child) {
        (self.command, self.targets) = (Some(command), None);
    }

    pub async fn arrived(&mut self) {
        tokio::select! {
            signal = self.signals.next() => self.pass_on(signal),
            () = threads::until_panic() => {}
            () = or_never(self.deadline.map(sleep_until)) => {}
            _ = or_never(self.command.as_mut().map(Child::wait)) => {}
        }
    }

    /// With a duration, the recording goes on for the sake of the targets' children.
    pub fn targets_are_gone(&mut self, marks: &Marks) -> bool {
        let Some((processes, threads)) = &mut self.targets else { return false };
        // Under `hidepid`, other users' tasks would seem to have ended.
        let _sampler = capabilities::raise();
        processes.retain(procfs::Process::is_running);
        threads.retain(|tid| procfs::exists(*tid));
        if processes.is_empty() && self.deadline.is_some() {
            let children = procfs::pids().into_iter().filter(|pid| marks.is_target(*pid));
            processes.extend(
                children.filter_map(procfs::Process::open).find(procfs::Process::is_running),
            );
        }
        processes.is_empty() && threads.is_empty()
    }

    fn pass_on(&self, signal: Signal) {
        // A terminal sends Ctrl-C to its whole foreground group, so the command has had it.
        let terminal = std::fs::File::open("/dev/tty");
        let in_foreground =
            terminal.is_ok_and(|it| rustix::termios::tcgetpgrp(it) == Ok(getpgrp()));
        let pid = self.command.as_ref().and_then(|command| Pid::from_raw(command.id()? as i32));
        if let Some(pid) = pid.filter(|_| signal != Signal::INT || !in_foreground) {
            let _ = kill_process(pid, signal);
        }
    }

    /// Waits for the command, if there is one, and returns its status as a shell would.
    pub async fn command_status(mut self) -> u8 {
        while let Some(command) = &mut self.command {
            tokio::select! {
                status = command.wait() => {
                    let code = status.ok().and_then(|it| it.code().or(it.signal().map(|number| 128 + number)));
                    return code.unwrap_or(125) as u8;
                }
                signal = self.signals.next() => self.pass_on(signal),
            }
        }
        0
    }
}
