//! The userspace unwinder. When the BPF program lacks a process's mappings or an unwind table, it
//! sends a snapshot of the stack, and the walk is finished here with the same step function.

use std::collections::VecDeque;
use std::sync::Arc;

use profiler_ebpf::abi::{MAX_USER_FRAMES, UnwindError, WalkEnd};
use profiler_ebpf::unwind::native::step;
use profiler_ebpf::unwind::{Isa, Rule, SKIPPED_FRAME, base};
use rustc_hash::FxHashMap;

use crate::address_space::{AddressSpace, Processes, Region};
use crate::kernel::KernelStack;
use crate::{Host, JitProcessId, MappedFile, RawSample};

/// A stack snapshot may take 128 KiB. When this many samples are waiting, a further one loses its
/// snapshot, so its stack ends where the BPF program stopped.
const MAX_WAITING_SNAPSHOTS: usize = 2048;
const MAX_PROCESSES: usize = 4096;

/// A sample on its way through the stages, with all that was known at the time when it was taken.
pub(crate) struct PartialSample<F> {
    pub raw: Box<RawSample>,
    pub kernel: KernelStack,
    /// The address space is `None` if the process's mappings are not known.
    pub space: Option<Arc<AddressSpace<F>>>,
    pub jit_process: Option<JitProcessId>,
}

/// A process's mappings in the version that the host may publish to the BPF program.
#[derive(Clone)]
pub struct MappingsVersion<F> {
    /// This sequence number is higher than that of any region in `space`.
    pub sequence: u64,
    pub space: Arc<AddressSpace<F>>,
}

/// A sample whose walk is to be finished. The host hands the request back when that is done.
pub struct UnwindRequest<F> {
    sample: PartialSample<F>,
    pub mappings: MappingsVersion<F>,
}

impl<F> UnwindRequest<F> {
    pub fn sample(&self) -> &RawSample {
        &self.sample.raw
    }
}

/// Walks the request's stack snapshot, and adds the frames to its sample. `find_rule` returns the
/// unwind rule for an address in a region.
pub fn finish_walk<F: MappedFile + Clone>(
    isa: Isa,
    request: &mut UnwindRequest<F>,
    mut find_rule: impl FnMut(&Region<F>, u64) -> Rule,
) {
    let RawSample { header, addresses, stack_snapshot, .. } = &mut *request.sample.raw;
    let Some(mut snapshot) = stack_snapshot.take() else { return };
    let mut registers = snapshot.header.registers;
    let end = loop {
        if usize::from(header.user_frames) >= MAX_USER_FRAMES {
            break WalkEnd::Failed(UnwindError::TooDeep);
        }
        let address = registers.lookup_address();
        let rule = match request.mappings.space.region_at(address) {
            Some(region) => find_rule(region, address),
            None if address == SKIPPED_FRAME => Rule::from_base(base::FP_FALLBACK),
            None => Rule::from_base(base::UNMAPPED),
        };
        addresses.push(registers.frame_address(&rule));
        header.user_frames += 1;
        if rule.base == base::FP_FALLBACK && header.frames_before_fallback == 0 {
            header.frames_before_fallback = header.user_frames.into();
        }
        match step(isa, &rule, &registers, &mut *snapshot) {
            Ok(Some(caller)) => registers = caller,
            Ok(None) => break WalkEnd::Root,
            Err(error) => break WalkEnd::Failed(error),
        }
    };
    header.walk_end = end.to_byte();
    if header.mappings_sequence == 0 {
        header.mappings_sequence = request.mappings.sequence;
    }
}

/// The stage that sends samples to the host's unwinder and takes them back.
pub(crate) struct UnwindStage<F> {
    /// The times of the samples that the host has, oldest first.
    in_flight: VecDeque<u64>,
    /// For each pid, the mappings that were last submitted and the generation that the BPF program
    /// last reported. An entry is removed when the process's mappings change.
    submitted: FxHashMap<u32, (MappingsVersion<F>, u64)>,
}

impl<F: MappedFile + Clone> UnwindStage<F> {
    pub fn new() -> Self {
        Self { in_flight: VecDeque::new(), submitted: FxHashMap::default() }
    }

    /// Returns whether the process's executable memory has changed without an event to say so.
    pub fn submit(
        &mut self,
        mut sample: PartialSample<F>,
        processes: &mut Processes<F>,
        host: &mut impl Host<File = F>,
    ) -> bool {
        let (pid, mut generation) = (sample.raw.header.pid, 0);
        if let Some(snapshot) = &mut sample.raw.stack_snapshot {
            generation = snapshot.header.generation;
            if self.in_flight.len() >= MAX_WAITING_SNAPSHOTS {
                snapshot.memory = Vec::new();
            }
        }
        if self.submitted.len() >= MAX_PROCESSES {
            self.retract(None, host);
        }
        let (mappings, last_generation) = self.submitted.entry(pid).or_insert_with(|| {
            let space = sample.space.clone().unwrap_or_default();
            (MappingsVersion { sequence: processes.next_sequence(), space }, generation)
        });
        self.in_flight.push_back(sample.raw.header.time);
        host.submit_unwind(UnwindRequest { sample, mappings: mappings.clone() });
        std::mem::replace(last_generation, generation) != generation
    }

    pub fn take_finished(&mut self, host: &mut impl Host<File = F>) -> Vec<PartialSample<F>> {
        let finished = host.take_unwound();
        self.in_flight.drain(..finished.len());
        finished.into_iter().map(|request| request.sample).collect()
    }

    /// Tells the host that the mappings which it was given for a process are out of date, so that the
    /// BPF program stops walking by them. `None` stands for all processes.
    pub fn retract(&mut self, pid: Option<u32>, host: &mut impl Host<File = F>) {
        match pid {
            Some(pid) if self.submitted.remove(&pid).is_some() => host.retract_mappings(pid),
            Some(_) => {}
            None => self.submitted.drain().for_each(|(pid, _)| host.retract_mappings(pid)),
        }
    }

    /// Returns the time of the oldest sample that has not come back.
    pub fn oldest(&self) -> Option<u64> {
        self.in_flight.front().copied()
    }
}
