//! Finishes a deferred walk on its copy of the stack, with the same step function as in the kernel.

use super::UnwindRequest;
use crate::address_space::{AddressSpace, Region};
use crate::read_ahead::PausedWalk;
use crate::{CopiedMemory, MappedFile, RawSample, StackSnapshot};
use bytemuck::Zeroable;
use profiler_ebpf::abi::{SampleHeader, SnapshotHeader, UnwindError, WalkEnd};
use profiler_ebpf::unwind::runtimes::{EveryRuntime, RuntimeWalk};
use profiler_ebpf::unwind::{
    CodeWithoutRule, Isa, Memory, Registers, Rule, SKIPPED_FRAME, SampledRegisters, Thread, Walk,
    base, call_site,
};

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
