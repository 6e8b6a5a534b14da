//! Walks the stacks of the current task. `bpf_get_stack` walks the kernel stack. For each frame of
//! the user stack, [`rules`] finds the unwind rule and the library's [`step`] applies it to
//! [`memory`]. If a rule is missing, the walk is deferred to userspace with a snapshot of the stack.

mod memory;
mod rules;
pub mod runtime;

use aya_ebpf::bindings::BPF_F_USER_STACK;
use aya_ebpf::helpers::generated;
use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use profiler_ebpf::abi::{
    MAX_USER_FRAMES, SnapshotHeader, UnwindError, WalkEnd, record_kind, sample_flag,
};
use profiler_ebpf::barrier;
use profiler_ebpf::unwind::native::step;
use profiler_ebpf::unwind::{Isa, Memory, Rule, base};

use crate::kernel::{BtfPtr, ProbeReadPtr, on_this_cpu};
use crate::record::SampleRecord;
use crate::verifier::{LoopBody, read_once};
use crate::{arch, ring, task};
use memory::{StackCache, UserMemory};

const FRAME_POINTER: Rule = Rule::from_base(base::FP_FALLBACK);

/// The state of a walk is in a map because the verifier tracks values on the BPF stack but not in
/// maps. It therefore sees every iteration of the walk as the same.
#[map]
static WALK: PerCpuArray<WalkState> = PerCpuArray::with_max_entries(1, 0);

struct WalkState {
    /// Holds the registers of the frame that the walk is at, ready to be sent if it is deferred.
    snapshot: SnapshotHeader,
    stack: StackCache,
    rule: Rule,
}

struct Walk<'a> {
    state: &'a mut WalkState,
    record: &'a mut SampleRecord,
}

impl Walk<'_> {
    /// Adds the current frame to the record. Returns false if there is no room.
    #[inline(always)]
    fn push_frame(&mut self, rule: &Rule) -> bool {
        let index = barrier(self.record.frame_count());
        let Some(frame) = self.record.frames.get_mut(index) else { return false };
        *frame = self.state.snapshot.registers.frame_address(rule);
        self.record.header.user_frames += 1;
        true
    }

    /// Adds the current frame and moves to its caller. Returns whether there is a caller.
    #[inline(always)]
    fn advance(&mut self, isa: Isa, rule: &Rule) -> bool {
        if !self.push_frame(rule) {
            return false;
        }
        let WalkState { snapshot, stack, .. } = self.state;
        let end = match step(isa, rule, &snapshot.registers, stack) {
            Ok(Some(caller)) => {
                snapshot.registers = caller;
                return true;
            }
            Ok(None) => WalkEnd::Root,
            Err(error) => WalkEnd::Failed(error),
        };
        self.record.header.walk_end = end.to_byte();
        false
    }

    /// Adds the current frame as the last one.
    #[inline(always)]
    fn fail(&mut self, error: UnwindError) {
        self.push_frame(&FRAME_POINTER);
        self.record.header.walk_end = WalkEnd::Failed(error).to_byte();
    }
}

struct ByFramePointers<'a, const IS_32_BIT: bool>(Walk<'a>);

impl<const IS_32_BIT: bool> LoopBody for ByFramePointers<'_, IS_32_BIT> {
    #[inline(always)]
    fn iterate(&mut self) -> bool {
        match (IS_32_BIT, arch::COMPAT) {
            (false, _) => self.0.advance(arch::NATIVE, &FRAME_POINTER),
            (true, Some(isa)) => self.0.advance(isa, &FRAME_POINTER),
            (true, None) => {
                self.0.fail(UnwindError::UnsupportedIsa);
                false
            }
        }
    }
}

struct ByTables<'a>(Walk<'a>);

impl LoopBody for ByTables<'_> {
    #[inline(always)]
    fn iterate(&mut self) -> bool {
        let header = &mut self.0.record.header;
        let WalkState { snapshot: SnapshotHeader { registers, .. }, rule: chosen, .. } =
            self.0.state;
        let Some(rule) =
            rules::find(header.pid, header.mappings_sequence, registers.lookup_address())
        else {
            header.walk_end = WalkEnd::Deferred.to_byte();
            return false;
        };
        *chosen = *rule;
        if arch::NATIVE == Isa::X86_64
            && header.user_frames == 0
            && rule.base == base::FP_FALLBACK
            && let Some(code) = UserMemory.read_value(registers.pc.wrapping_sub(1))
        {
            *chosen = rule.adjusted_for_prologue(code);
        }
        let rule = &read_once(chosen);
        if rule.base == base::FP_FALLBACK && header.frames_before_fallback == 0 {
            header.frames_before_fallback = u32::from(header.user_frames) + 1;
        }
        self.0.advance(arch::NATIVE, rule)
    }
}

/// Adds the task's kernel stack, if `in_kernel`, and its user stack to `record`. `context` is the
/// probe's context.
#[inline(always)]
pub fn walk(context: BtfPtr, in_kernel: bool, task: BtfPtr, record: &mut SampleRecord) {
    record.header.kernel_frames = if in_kernel { record.get_stack(context, 0, 0) } else { 0 };
    let header = &mut record.header;
    (header.user_frames, header.mappings_sequence, header.frames_before_fallback) = (0, 0, 0);
    header.walk_end = WalkEnd::Root.to_byte();

    let Some(pt_regs) = task::user_registers(task) else { return };
    if config!(kernel_walker) == 0 {
        walk_user_stack(task, pt_regs, record);
    } else {
        let first = record.header.kernel_frames.into();
        record.header.user_frames = record.get_stack(context, first, BPF_F_USER_STACK);
        record.header.flags |= sample_flag::KERNEL_WALKED;
        record.header.walk_end = WalkEnd::Failed(UnwindError::Unexplained).to_byte();
    }
}

/// The address of the frame at which this CPU's last walk of a user stack stopped.
#[inline(always)]
pub fn last_address() -> Option<u64> {
    Some(on_this_cpu(&WALK)?.snapshot.registers.lookup_address())
}

/// Adds the user frames to `record`, starting from the registers that the interrupt or the system
/// call saved.
#[inline(always)]
fn walk_user_stack(task: BtfPtr, pt_regs: BtfPtr, record: &mut SampleRecord) {
    let Some(state) = on_this_cpu(&WALK) else { return };
    state.snapshot.registers = arch::registers(pt_regs);
    // An exec, a signal and a restart each change the saved address while the system call is still
    // running, so the instruction before that address is checked too.
    let before = state.snapshot.registers.pc.wrapping_sub(arch::SYSTEM_CALL.len() as u64);
    if arch::is_in_system_call(pt_regs) && UserMemory.read_value(before) == Some(arch::SYSTEM_CALL)
    {
        record.header.flags |= sample_flag::AFTER_SYSTEM_CALL;
    }
    state.stack.reset(ProbeReadPtr(pt_regs.0 as u64));
    // This stands if the loop runs out of iterations.
    record.header.walk_end = WalkEnd::Failed(UnwindError::TooDeep).to_byte();
    let max_frames = MAX_USER_FRAMES as u32;
    if arch::is_32_bit(pt_regs) {
        ByFramePointers::<true>(Walk { state, record }).repeat(max_frames);
    } else if config!(use_tables) == 0 {
        ByFramePointers::<false>(Walk { state, record }).repeat(max_frames);
    } else {
        state.snapshot.generation = task::mappings_generation(task).unwrap_or(0);
        let mappings = rules::current_mappings(record.header.pid, state.snapshot.generation);
        record.header.mappings_sequence = mappings.map_or(0, |mappings| {
            runtime::send_frames(&mappings.interpreter, record.header.time);
            mappings.sequence
        });
        ByTables(Walk { state, record }).repeat(max_frames);
        if record.header.walk_end == WalkEnd::Deferred.to_byte() {
            defer(task, state, record);
        }
    }
}

/// Sends the stack snapshot from which userspace finishes the walk, or else ends the stack at the
/// current frame. Inlining this function would nearly double the verifier's time.
#[inline(never)]
fn defer(task: BtfPtr, state: &mut WalkState, record: &mut SampleRecord) {
    let (snapshot, pt_regs) = (&mut state.snapshot, state.stack.pt_regs.0);
    snapshot.kind = record_kind::SNAPSHOT_HEADER.into();
    // SAFETY: the helper checks the address, and the registers fit.
    unsafe {
        generated::bpf_probe_read_kernel(
            snapshot.pt_regs.as_mut_ptr().cast(),
            arch::REGISTER_BYTES,
            pt_regs as _,
        )
    };
    let error = if record.header.pid == 0 {
        UnwindError::OutsidePidNamespace
    } else if ring::send_or_count(snapshot, size_of::<SnapshotHeader>(), false) {
        let sp = snapshot.registers.sp;
        return state.stack.send_snapshot(sp, task::stack_top(task, sp));
    } else {
        UnwindError::SnapshotLost
    };
    Walk { state, record }.fail(error);
}
