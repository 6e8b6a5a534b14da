//! The userspace unwinder. When the BPF program lacks a process's mappings or an unwind table, it sends a snapshot of the
//! stack. This stage hands such samples to the host, which calls [`finish_walk`].

mod partial_sample;
mod walk;

use std::collections::VecDeque;
use std::sync::Arc;

use profiler_ebpf::abi::Generation;
use rustc_hash::FxHashMap;

use crate::address_space::{AddressSpace, Processes};
use crate::functions::{FunctionCache, FunctionRequest};
use crate::{Host, MappedFile, RawSample};
pub(crate) use partial_sample::PartialSample;
pub(crate) use walk::SnapshotThread;
pub use walk::{WalkHost, finish_walk};

/// A stack snapshot may take 128 KiB. When this many samples are waiting, a further one loses its
/// snapshot, so its stack ends where the BPF program stopped.
const MAX_WAITING_SNAPSHOTS: usize = 2048;
const MAX_PROCESSES: usize = 4096;

/// A process's mappings in the version that the host may publish to the BPF program.
#[derive(Clone)]
pub struct MappingsVersion<F> {
    /// This sequence number is higher than that of any region in `space`.
    pub sequence: u64,
    pub space: Arc<AddressSpace<F>>,
}

/// A sample whose walk is to be finished, or whose functions are to be read. The host hands the request back when that is done.
pub struct UnwindRequest<F> {
    pub(crate) sample: PartialSample<F>,
    pub mappings: MappingsVersion<F>,
    /// The functions to read from the live process.
    pub functions: Vec<FunctionRequest>,
}

impl<F> UnwindRequest<F> {
    pub fn sample(&self) -> &RawSample {
        &self.sample.raw
    }
}

/// What the host has been told of one process.
struct Submitted<F> {
    /// The mappings of the last request, until the process maps more.
    mappings: Option<MappingsVersion<F>>,
    /// What the BPF program last reported under those mappings.
    generation: Option<Generation>,
}

/// The stage that sends samples to the host's unwinder and takes them back.
pub(crate) struct UnwindStage<F> {
    /// The times of the samples that the host has, oldest first.
    in_flight: VecDeque<u64>,
    submitted: FxHashMap<u32, Submitted<F>>,
}

impl<F: MappedFile + Clone> UnwindStage<F> {
    pub fn new() -> Self {
        Self { in_flight: VecDeque::new(), submitted: FxHashMap::default() }
    }

    fn entry(&mut self, pid: u32, host: &mut impl Host<File = F>) -> &mut Submitted<F> {
        if self.submitted.len() >= MAX_PROCESSES && !self.submitted.contains_key(&pid) {
            self.forget(None, host);
        }
        self.submitted.entry(pid).or_insert(Submitted { mappings: None, generation: None })
    }

    /// Returns whether the process's executable memory has changed without an event to say so.
    pub fn submit(
        &mut self,
        mut sample: PartialSample<F>,
        functions: Vec<FunctionRequest>,
        processes: &mut Processes<F>,
        host: &mut impl Host<File = F>,
    ) -> bool {
        let is_crowded = self.in_flight.len() >= MAX_WAITING_SNAPSHOTS;
        self.in_flight.push_back(sample.raw.header.time);
        let (submitted, mut has_changed) = (self.entry(sample.raw.header.pid, host), false);
        if let Some(snapshot) = &mut sample.raw.stack_snapshot {
            let generation = snapshot.header.generation;
            has_changed =
                submitted.generation.replace(generation).is_some_and(|last| last != generation);
            if is_crowded {
                snapshot.memory = Vec::new();
            }
        }
        let mappings = submitted.mappings.get_or_insert_with(|| {
            let space = sample.space.clone().unwrap_or_default();
            MappingsVersion { sequence: processes.next_sequence(), space }
        });
        host.submit_unwind(UnwindRequest { sample, mappings: mappings.clone(), functions });
        has_changed
    }

    pub fn take_finished(
        &mut self,
        functions: &mut FunctionCache,
        host: &mut impl Host<File = F>,
    ) -> Vec<PartialSample<F>> {
        let finished = host.take_unwound();
        self.in_flight.drain(..finished.len());
        let take = |mut request: UnwindRequest<F>| {
            functions.add_responses(request.functions);
            request.sample.raw.stack_snapshot = None;
            // The walk may have found more frames.
            request
                .sample
                .raw
                .runtime_stack
                .iter_mut()
                .for_each(|stack| functions.learn_copied(stack));
            request.sample
        };
        finished.into_iter().map(take).collect()
    }

    /// Tells the host of a process whose mappings may have a runtime that the BPF program can walk.
    pub fn prepare_runtime(
        &mut self,
        pid: u32,
        space: &Arc<AddressSpace<F>>,
        host: &mut impl Host<File = F>,
    ) {
        if space.runtime().is_some_and(|(runtime, _)| runtime.walker().is_some()) {
            self.entry(pid, host);
            host.prepare_runtime(pid, space);
        }
    }

    /// Tells the host that a process has mapped more since the last request.
    pub fn outdate(&mut self, pid: u32, host: &mut impl Host<File = F>) {
        let Some(submitted) = self.submitted.get_mut(&pid) else { return };
        submitted.generation = None;
        if submitted.mappings.take().is_some() {
            host.outdate_mappings(pid);
        }
    }

    /// Has the host forget a process, or with `None`, all processes.
    pub fn forget(&mut self, pid: Option<u32>, host: &mut impl Host<File = F>) {
        match pid {
            Some(pid) if self.submitted.remove(&pid).is_some() => host.forget_process(pid),
            Some(_) => {}
            None => self.submitted.drain().for_each(|(pid, _)| host.forget_process(pid)),
        }
    }

    /// Returns the time of the oldest sample that has not come back.
    pub fn oldest(&self) -> Option<u64> {
        self.in_flight.front().copied()
    }
}
