//! Walks the stack of a thread that is off its CPU, from outside. The thread is not stopped. If it runs meanwhile, what has
//! been read is dropped, and the BPF program reports the wait.

use bytemuck::Zeroable;
use profiler_ebpf::abi::{
    RuntimeInstance, RuntimeWalkState, SampleHeader, UnwindError, WalkEnd, wait_flag,
};
use profiler_ebpf::unwind::runtimes::{EveryRuntime, RuntimeWalk};
use profiler_ebpf::unwind::{Isa, Rule, Walk, base};

use crate::unwind::{SnapshotThread, UnwindRequest, WalkHost};
use crate::{MappedFile, RawSample, RuntimeStack};

/// Gives the request's sample its user frames, in place of any that an earlier call gave it. `instances` are the
/// runtimes of its process.
pub fn walk<F: MappedFile + Clone>(
    isa: Isa,
    request: &mut UnwindRequest<F>,
    instances: &[RuntimeInstance],
    host: &mut impl WalkHost<F>,
) {
    let RawSample {
        header,
        addresses,
        stack_snapshot: Some(snapshot),
        runtime_stack,
        wait: Some(wait),
        ..
    } = &mut *request.sample.raw
    else {
        return;
    };
    addresses.truncate(header.kernel_frames.into());
    // The end stands if the walk runs out of steps.
    let (walk_end, mappings_sequence) =
        (WalkEnd::Failed(UnwindError::TooDeep).to_byte(), request.mappings.sequence);
    *header = SampleHeader {
        walk_end,
        mappings_sequence,
        user_frames: 0,
        frames_before_fallback: 0,
        ..*header
    };
    let mut state = RuntimeWalkState::zeroed();
    state.slots.iter_mut().zip(instances).for_each(|(slot, instance)| slot.instance = *instance);
    state.begin(wait.thread_pointer, header.time);
    let (registers, saved) = (&mut { snapshot.header.registers }, &mut { snapshot.header.saved });
    let (snapshot, space) = ((**snapshot).clone(), &*request.mappings.space);
    let thread = SnapshotThread {
        isa,
        snapshot,
        copied: Default::default(),
        is_blocked: true,
        space,
        host,
        addresses,
    };
    let mut walk = Walk { isa, header, registers, saved, thread };
    if wait.record.has(wait_flag::IS_32_BIT) {
        (walk.isa, walk.header.mappings_sequence) = (Isa::X86, 0);
        while walk.step_by(&Rule::from_base(base::FP_FALLBACK)) {}
    } else if instances.is_empty() {
        while walk.step() {}
    } else {
        let mut runtimes = RuntimeWalk { state, ..RuntimeWalk::zeroed() };
        runtimes.run::<EveryRuntime, _>(&mut walk, |_, _| {});
        // A runtime may have taken frames back.
        walk.thread.addresses.truncate(
            usize::from(walk.header.kernel_frames) + usize::from(walk.header.user_frames),
        );
        let frames = runtimes.frames[..runtimes.state.frame_count as usize].to_vec();
        *runtime_stack =
            Some(RuntimeStack { state: runtimes.state, frames, ..RuntimeStack::default() }.into());
    }
}
