//! The userspace unwinder. When the BPF program lacks a process's mappings or an unwind table, it
//! sends a snapshot of the stack, and the walk is finished here with the same step function.

use std::collections::VecDeque;
use std::sync::Arc;

use bytemuck::Zeroable;
use profiler_ebpf::abi::{Generation, SampleHeader, SnapshotHeader, UnwindError, WalkEnd};
use profiler_ebpf::unwind::runtimes::{EveryRuntime, RuntimeWalk};
use profiler_ebpf::unwind::{
    CodeWithoutRule, Isa, Memory, Registers, Rule, SKIPPED_FRAME, SampledRegisters, Thread, Walk,
    base, call_site,
};
use rustc_hash::FxHashMap;

use crate::address_space::{AddressSpace, Processes, Region};
use crate::functions::{FunctionCache, FunctionRequest};
use crate::kernel::KernelStack;
use crate::read_ahead::PausedWalk;
use crate::{
    CopiedMemory, Host, JitProcessId, MappedFile, RawSample, RuntimeLabel, ServiceName,
    StackSnapshot,
};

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
    pub service_name: Option<ServiceName>,
}

impl<F: MappedFile + Clone> PartialSample<F> {
    /// Drops the runtimes' frames if the BPF program took one of them for that of an earlier program.
    pub fn drop_stale_runtimes(&mut self) {
        let sequence_at = |address| Some(self.space.as_ref()?.region_at(address)?.sequence);
        self.raw.runtime_stack.take_if(|stack| {
            stack
                .instances()
                .any(|instance| sequence_at(instance.first_address()) != Some(instance.sequence))
        });
    }

    pub fn runtime_label(&self) -> Option<RuntimeLabel> {
        let space = self.space.as_ref()?;
        let walked = self.raw.runtime_stack.iter().flat_map(|stack| stack.instances()).next();
        let walked = walked.and_then(|instance| space.region_at(instance.first_address()));
        let label_of = |region: &Region<F>| region.file.as_ref()?.runtime_label();
        if let Some(region) = walked.or_else(|| Some(space.runtime()?.1)) {
            return label_of(region);
        }
        // The host finds a runtime in a file of another name when a deferred walk meets that file.
        let deferred = self.raw.user_addresses().get(self.raw.walked_in_kernel..)?;
        deferred.iter().find_map(|address| label_of(space.region_at(*address)?))
    }
}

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

/// What a deferred walk needs from its host.
pub trait WalkHost<F> {
    fn rule(&mut self, region: &Region<F>, address: u64) -> Rule;

    /// Returns the eight bytes of code before a return address.
    fn code_before(&mut self, region: &Region<F>, address: u64) -> Option<u64>;

    /// Has [`crate::read_ahead::read_ahead`] run on the live process. `stack` is the memory of the stack snapshot.
    fn read_ahead(&mut self, walk: PausedWalk, stack: &[(u64, Vec<u64>)]) -> CopiedMemory;

    /// Reads the live process, for the walk of a thread that is blocked.
    fn read_live(&mut self, _address: u64, _into: &mut [u8]) -> Option<()> {
        None
    }
}

/// A thread as a stack snapshot shows it.
pub(crate) struct SnapshotThread<'a, F, H> {
    pub isa: Isa,
    pub snapshot: StackSnapshot,
    /// What has been read ahead for the frames of a JIT compiler.
    pub copied: CopiedMemory,
    /// Whether the thread has not run since, so that all its memory is read from the live process.
    pub is_blocked: bool,
    pub space: &'a AddressSpace<F>,
    pub host: &'a mut H,
    pub addresses: &'a mut Vec<u64>,
}

impl<F: MappedFile + Clone, H: WalkHost<F>> SnapshotThread<'_, F, H> {
    fn rule_at(&mut self, address: u64) -> Rule {
        match self.space.region_at(address) {
            Some(region) => self.host.rule(region, address),
            None if address == SKIPPED_FRAME => Rule::from_base(base::FP_FALLBACK),
            None => Rule::from_base(base::UNMAPPED),
        }
    }
}

impl<F, H: WalkHost<F>> Memory for SnapshotThread<'_, F, H> {
    fn read(&mut self, address: u64, into: &mut [u8]) -> Option<()> {
        if self.is_blocked {
            return self.host.read_live(address, into);
        }
        self.snapshot.read(address, into).or_else(|| self.copied.read(address, into))
    }

    fn read_stack_word(&mut self, address: u64) -> Option<u64> {
        if self.is_blocked {
            self.read_value(address)
        } else {
            self.snapshot.read_stack_word(address)
        }
    }
}

impl<F, H> SampledRegisters for SnapshotThread<'_, F, H> {
    const IS_LATE: bool = true;

    fn register(&mut self, index: u8) -> Option<u64> {
        self.snapshot.header.pt_regs.get(usize::from(index)).copied()
    }
}

impl<F: MappedFile + Clone, H: WalkHost<F>> Thread for SnapshotThread<'_, F, H> {
    fn find_rule(&mut self, header: &SampleHeader, registers: &Registers) -> Option<Rule> {
        let rule = self.rule_at(registers.lookup_address());
        let [a, b, c, d, ..] = self.snapshot.header.code;
        Some(match rule.may_be_in_prologue(self.isa, header) {
            true => rule.adjusted_for_prologue([a, b, c, d]),
            false => rule,
        })
    }

    fn code_without_rule(&mut self, _: &SampleHeader, address: u64) -> Option<CodeWithoutRule> {
        self.rule_at(address).code_without_rule()
    }

    fn is_return_address(&mut self, isa: Isa, address: u64) -> bool {
        let call = address.wrapping_sub(1);
        let Some(region) = self.space.region_at(call) else { return false };
        self.host
            .code_before(region, address)
            .is_some_and(|code| call_site::ends_in_call(isa, code))
            || matches!(self.host.rule(region, call).base, base::SIGNAL | base::BEFORE_FUNCTION)
    }

    fn store_frame(&mut self, _: &SampleHeader, address: u64) {
        self.addresses.push(address);
    }
}

/// Goes on with a deferred walk, and adds the native frames and those of runtimes to its sample.
pub fn finish_walk<F: MappedFile + Clone>(
    isa: Isa,
    request: &mut UnwindRequest<F>,
    host: &mut impl WalkHost<F>,
) {
    let RawSample { header, addresses, stack_snapshot, runtime_stack, .. } =
        &mut *request.sample.raw;
    let Some(snapshot) = stack_snapshot.take().filter(|_| header.end() == WalkEnd::Deferred) else {
        return;
    };
    if header.mappings_sequence == 0 {
        header.mappings_sequence = request.mappings.sequence;
    }
    // This stands if the walk runs out of steps.
    header.walk_end = WalkEnd::Failed(UnwindError::TooDeep).to_byte();
    let (registers, space) = (&mut { snapshot.header.registers }, &*request.mappings.space);
    let (saved, snapshot, copied) =
        (&mut { snapshot.header.saved }, *snapshot, CopiedMemory::default());
    let thread =
        SnapshotThread { isa, snapshot, copied, is_blocked: false, space, host, addresses };
    let mut walk = Walk { isa, header, registers, saved, thread };
    let Some(stack) = runtime_stack
        .as_mut()
        .filter(|stack| stack.state.slots.iter().any(|slot| slot.is_open != 0))
    else {
        while walk.step() {}
        return;
    };
    let mut runtimes = RuntimeWalk { state: stack.state, ..RuntimeWalk::zeroed() };
    runtimes.state.resume();
    let mut was_in_jit_code = false;
    runtimes.run::<EveryRuntime, _>(&mut walk, |state, Walk { registers, thread, .. }| {
        if !std::mem::replace(&mut was_in_jit_code, state.is_in_jit_code()) && was_in_jit_code {
            let snapshot = SnapshotHeader { registers: **registers, ..thread.snapshot.header };
            thread.copied = thread
                .host
                .read_ahead(PausedWalk { state: *state, snapshot }, &thread.snapshot.memory);
        }
    });
    // A runtime may have taken frames back.
    let depth = usize::from(walk.header.kernel_frames) + usize::from(walk.header.user_frames);
    walk.thread.addresses.truncate(depth);
    let found = stack.state.frame_count as usize..runtimes.state.frame_count as usize;
    stack.frames.extend(runtimes.frames.get(found).unwrap_or_default());
    stack.state = runtimes.state;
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
