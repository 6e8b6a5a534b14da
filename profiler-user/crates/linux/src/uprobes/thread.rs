//! The loop of the thread that places and removes uprobes.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use anyhow::Result;
use bpfprof_profile::text::count;
use bpfprof_profile::{Overhead, Warning};

use super::finder::{Finder, ProbedFile};
use super::heap::{HeapOutcome, HeapProbes};
use super::placed::PlacedProbes;
use crate::files::HeldFile;
use crate::os::capabilities;

/// The cost of allocation probes is checked this often, so this is also the length of the shortest window.
const TICK: Duration = Duration::from_millis(50);
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(1);

pub enum Request {
    Process { pid: u32, files: Vec<Arc<HeldFile>> },
    Command { pid: u32, done: Sender<()> },
    Start(Sender<()>),
    Stop(Sender<Outcome>),
    Remove,
}

pub struct Outcome {
    pub heap: Option<HeapOutcome>,
    pub warnings: Vec<Warning>,
    pub overhead: Overhead,
}

pub struct Prober {
    placed: PlacedProbes,
    finder: Finder,
    heap: Option<HeapProbes>,
    /// These are probed in each process, whether or not it has mapped them yet.
    pub in_every_process: Vec<ProbedFile>,
    command_files: Vec<Arc<HeldFile>>,
    is_sampling: bool,
    /// How many times a process has had a file's probes placed while it was being sampled.
    late: u64,
    without_first_thread: Option<u32>,
}

impl Prober {
    pub fn new(placed: PlacedProbes, finder: Finder, heap: Option<HeapProbes>) -> Self {
        let (in_every_process, command_files) = Default::default();
        Self {
            placed,
            finder,
            heap,
            in_every_process,
            command_files,
            is_sampling: false,
            late: 0,
            without_first_thread: None,
        }
    }

    /// Prepares for a command that is going to map these files.
    pub fn expect(&mut self, files: Vec<Arc<HeldFile>>) -> Result<()> {
        for (file, _) in files.iter().filter_map(|file| self.finder.allocator(file)) {
            self.placed.prepare(&file)?;
        }
        self.command_files = files;
        Ok(())
    }

    pub fn run(mut self, requests: &Receiver<Request>) {
        let _raised = capabilities::raise();
        crate::worker::use_short_time_slice();
        let [mut last_tick, mut last_housekeeping] = [Instant::now(); 2];
        loop {
            let tick = if self.heap.is_some() { TICK } else { HOUSEKEEPING_INTERVAL };
            match requests.recv_timeout(tick.saturating_sub(last_tick.elapsed())) {
                Ok(Request::Remove) | Err(RecvTimeoutError::Disconnected) => break,
                Ok(request) => self.handle(request),
                Err(RecvTimeoutError::Timeout) => {}
            }
            if last_tick.elapsed() >= tick {
                self.heap
                    .iter_mut()
                    .filter(|_| self.is_sampling)
                    .for_each(|heap| heap.regulate(&mut self.placed));
                last_tick = Instant::now();
            }
            if last_housekeeping.elapsed() >= HOUSEKEEPING_INTERVAL {
                self.do_housekeeping();
                last_housekeeping = Instant::now();
            }
        }
        self.placed.close(self.heap.map(|heap| heap.calibration_probes).unwrap_or_default());
    }

    fn do_housekeeping(&mut self) {
        self.placed.remove_exited();
        self.without_first_thread =
            self.without_first_thread.or_else(|| self.placed.one_without_first_thread());
    }

    /// A response cannot be sent only if its requester has given up waiting.
    fn handle(&mut self, request: Request) {
        match request {
            Request::Process { pid, files } => {
                self.late += u64::from(self.probe(pid, &files) && self.is_sampling)
            }
            Request::Command { pid, done } => {
                let files = std::mem::take(&mut self.command_files);
                self.probe(pid, &files);
                let _ = done.send(());
            }
            Request::Start(done) => {
                self.is_sampling = true;
                self.heap.iter_mut().for_each(|heap| heap.start(&mut self.placed));
                let _ = done.send(());
            }
            Request::Stop(outcome) => drop(outcome.send(self.stop())),
            Request::Remove => {}
        }
    }

    /// Returns whether the process lacked any of its probes.
    fn probe(&mut self, pid: u32, files: &[Arc<HeldFile>]) -> bool {
        let mut is_new = false;
        for file in &self.in_every_process {
            is_new |= self.placed.place(pid, file);
        }
        if let Some(heap) = &mut self.heap {
            for (file, allocator) in files.iter().filter_map(|file| self.finder.allocator(file)) {
                heap.note(&file, &allocator);
                is_new |= !file.sites.is_empty() && self.placed.place(pid, &file);
            }
        }
        is_new
    }

    fn stop(&mut self) -> Outcome {
        self.is_sampling = false;
        let mut heap = self.heap.as_mut().map(|heap| heap.stop(&mut self.placed));
        self.do_housekeeping();
        heap.iter_mut().for_each(|heap| heap.saw_every_free &= self.without_first_thread.is_none());
        let late = (self.late > 0).then(|| {
            let message = format!("{} of the processes or allocators came after the start, and what each did in its first milliseconds is missing; a script can start its last program with exec", count(self.late));
            Warning::new("late-probes", message)
        });
        let headless = self.without_first_thread.map(|pid| format!("the first thread of process {pid} has exited, and the kernel knows a process by that"));
        let failed = self.placed.failure.take().or(headless).map(|cause| {
            Warning::new(
                "probes-missing",
                format!(
                    "some calls are missing, because not every process could be probed: {cause}"
                ),
            )
        });
        Outcome {
            heap,
            warnings: late.into_iter().chain(failed).collect(),
            overhead: self.finder.finish(),
        }
    }
}
