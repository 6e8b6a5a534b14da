//! What stops a recording: its duration, a signal, a panic, or the exit of the command or of every
//! `--pid`.

use std::future::pending;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::Result;
use bpfprof_linux::capture::PidFilter;
use bpfprof_linux::filter::TargetRequest;
use bpfprof_linux::os::{capabilities, signals, threads};
use bpfprof_linux::procfs;
use rustix::process::{Pid, Signal, getpgrp, kill_process};
use tokio::process::Child;
use tokio::signal::unix::{self, SignalKind};
use tokio::time::{Instant, sleep_until};

struct Signals {
    interrupt: unix::Signal,
    terminate: unix::Signal,
    hang_up: Option<unix::Signal>,
}

impl Signals {
    fn new() -> Result<Self> {
        let under_nohup = signals::was_ignored(libc::SIGHUP);
        let stopping =
            [libc::SIGINT, libc::SIGTERM].into_iter().chain((!under_nohup).then_some(libc::SIGHUP));
        stopping.into_iter().try_for_each(signals::cancel_on)?;
        // With a handler, a file past the size limit is an error to report, and does not kill us.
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

/// Awaits `future`, or never returns if there is none.
pub async fn or_never<F: Future>(future: Option<F>) -> F::Output {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}

pub struct StopCondition {
    signals: Signals,
    deadline: Option<Instant>,
    command: Option<Child>,
    /// The processes and threads of `--pid` and `--tid` that still run, if either option was given.
    targets: Option<(Vec<procfs::PidFd>, Vec<u32>)>,
}

impl StopCondition {
    pub fn new(request: &TargetRequest) -> Result<Self> {
        let processes = request.pids.iter().copied().filter_map(procfs::PidFd::open).collect();
        let targets = request.selects_ids().then(|| (processes, request.tids.clone()));
        Ok(Self { signals: Signals::new()?, deadline: None, command: None, targets })
    }

    pub fn start(&mut self, duration: Option<Duration>) {
        self.deadline = duration.map(|duration| Instant::now() + duration);
    }

    pub fn stop_with(&mut self, command: Child) {
        (self.command, self.targets) = (Some(command), None);
    }

    /// Returns when the recording should stop, for any reason but the exit of its targets.
    pub async fn reached(&mut self) {
        tokio::select! {
            signal = self.signals.next() => self.forward(signal),
            () = threads::wait_for_panic() => {}
            () = or_never(self.deadline.map(sleep_until)) => {}
            _ = or_never(self.command.as_mut().map(Child::wait)) => {}
        }
    }

    /// Whether every `--pid` and `--tid` has exited. With a duration, their children count too.
    pub fn have_targets_exited(&mut self, pid_filter: &PidFilter) -> bool {
        let Some((processes, threads)) = &mut self.targets else { return false };
        // Under `hidepid`, other users' tasks would seem to have ended.
        let _raised = capabilities::raise();
        processes.retain(procfs::PidFd::is_running);
        threads.retain(|tid| procfs::exists(*tid));
        if processes.is_empty() && self.deadline.is_some() {
            let children = procfs::pids().into_iter().filter(|pid| pid_filter.is_target(*pid));
            processes
                .extend(children.filter_map(procfs::PidFd::open).find(procfs::PidFd::is_running));
        }
        processes.is_empty() && threads.is_empty()
    }

    fn forward(&self, signal: Signal) {
        // A terminal sends Ctrl-C to its whole foreground group, so the command has had it.
        let terminal = std::fs::File::open("/dev/tty");
        let in_foreground =
            terminal.is_ok_and(|terminal| rustix::termios::tcgetpgrp(terminal) == Ok(getpgrp()));
        let pid = self.command.as_ref().and_then(|command| Pid::from_raw(command.id()? as i32));
        if let Some(pid) = pid.filter(|_| signal != Signal::INT || !in_foreground) {
            // The command may have exited already.
            let _ = kill_process(pid, signal);
        }
    }

    /// Returns the pid of the command, if that has outlasted the duration.
    pub fn overdue_command(&mut self) -> Option<u32> {
        let is_over = self.deadline.is_some_and(|deadline| deadline <= Instant::now());
        let command = self.command.as_mut().filter(|_| is_over)?;
        command.try_wait().ok()?.is_none().then(|| command.id())?
    }

    /// Waits for the command, if there is one, and returns its status as a shell would.
    pub async fn command_status(mut self) -> u8 {
        while let Some(command) = &mut self.command {
            tokio::select! {
                status = command.wait() => {
                    let as_in_shell = |status: ExitStatus| status.code().or(status.signal().map(|number| 128 + number));
                    return status.map_or(None, as_in_shell).unwrap_or(125) as u8;
                }
                signal = self.signals.next() => self.forward(signal),
            }
        }
        0
    }
}
