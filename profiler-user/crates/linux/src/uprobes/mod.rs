//! Keeps uprobes in the target's processes: those of `--alloc`, or those of the function that `-e` names.
//!
//! A thread does the work, because placing a probe reads the file, and removing one waits for other CPUs.

mod calibration;
mod finder;
mod heap;
mod limiter;
pub mod named;
mod placed;
mod thread;
pub mod worker;

use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};
use bpfprof_pipeline::ProbePause;

pub use heap::{AllocationOptions, HeapOutcome};

use crate::capture::{AllocationMaps, NamedFunction, UprobePrograms};
use crate::files::HeldFile;
use crate::os::threads;
use crate::os::user::User;
use finder::Finder;
use heap::HeapProbes;
use named::RunningTarget;
use placed::PlacedProbes;
use thread::{Prober, Request};

/// The start and the end of a recording wait at most this long for the thread, which a file system can hold up.
const TIMEOUT: Duration = Duration::from_secs(60);

/// The program after `--`, if it is what is sampled, and the user who will run it.
pub type SampledCommand<'a> = Option<(&'a Path, Option<&'a User>)>;

#[derive(Clone)]
pub struct Uprobes {
    requests: mpsc::Sender<Request>,
    /// Whether each process gets probes of its own.
    pub(crate) follows_processes: bool,
}

impl Uprobes {
    /// Also returns a channel that has each pause once its window has ended.
    pub(crate) fn for_allocations(
        programs: UprobePrograms,
        maps: AllocationMaps,
        options: AllocationOptions,
        command: SampledCommand,
    ) -> Result<(Self, mpsc::Receiver<ProbePause>)> {
        let (mut finder, (sender, pauses)) = (Finder::new(), mpsc::channel());
        let heap = HeapProbes::new(&programs, maps, options, command.is_some(), sender)?;
        let command_files = named::files_of_command(command, &mut finder);
        let mut prober = Prober::new(PlacedProbes::new(programs), finder, Some(heap));
        prober.expect(command_files)?;
        Ok((Self::start_thread(prober, true)?, pauses))
    }

    /// Probes the function in the target's processes if it is a list of ids. Any other target gains processes that
    /// would run unprobed for a moment, so the function is then probed everywhere, and the BPF program filters.
    pub(crate) fn for_function(
        programs: UprobePrograms,
        function: &NamedFunction,
        running: &RunningTarget,
        command: SampledCommand,
        selects_ids: bool,
    ) -> Result<Self> {
        let (mut finder, mut placed) = (Finder::new(), PlacedProbes::new(programs));
        let files = named::find(function, running, command, &mut finder)?;
        for file in &files {
            placed.prepare(file)?;
            if !selects_ids {
                placed
                    .place_everywhere(file)
                    .with_context(|| format!("cannot place a uprobe in {}", function.file))?;
            }
        }
        let mut prober = Prober::new(placed, finder, None);
        prober.in_every_process = files;
        Self::start_thread(prober, selects_ids)
    }

    fn start_thread(prober: Prober, follows_processes: bool) -> Result<Self> {
        let (requests, incoming) = mpsc::channel();
        threads::spawn_detached("uprobes", move || prober.run(&incoming))?;
        Ok(Self { requests, follows_processes })
    }

    /// Has a process of the target probed, which has mapped these files.
    pub(crate) fn probe(&self, pid: u32, files: Vec<Arc<HeldFile>>) {
        // Sending fails only if the thread has panicked, and a panic ends the recording.
        let _ = self.requests.send(Request::Process { pid, files });
    }

    fn ask<T>(&self, request: impl FnOnce(mpsc::Sender<T>) -> Request) -> Option<T> {
        let (sender, response) = mpsc::channel();
        self.requests.send(request(sender)).ok()?;
        response.recv_timeout(TIMEOUT).ok()
    }

    /// Probes the files that the command is going to map, in the process that is about to run it.
    pub fn probe_command(&self, pid: u32) {
        if self.follows_processes {
            self.ask(|done| Request::Command { pid, done });
        }
    }

    /// Returns once the processes that are known have their probes.
    pub(crate) fn start(&self) {
        self.ask(Request::Start);
    }

    /// Ends the sampling of allocations. The probes stay until [`Self::remove`], so that each `free` is still seen.
    pub(crate) fn stop(&self) -> Option<thread::Outcome> {
        self.ask(Request::Stop)
    }

    pub(crate) fn remove(&self) {
        let _ = self.requests.send(Request::Remove);
    }
}
