//! Walks the stacks of the current task. `bpf_get_stack` walks the kernel stack. The library's [`Walk`]
//! walks the user stack, with the unwind rules from [`rules`] and the [`memory`] of the task. If a rule
//! is missing, the walk is deferred to userspace with a snapshot of the stack. A process that has a
//! language runtime is walked by the programs in [`runtime`].

mod functions;
mod labels;
mod memory;
mod rules;
pub mod runtime;
mod thread;

use aya_ebpf::bindings::BPF_F_USER_STACK;
use aya_ebpf::helpers::generated;
use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use profiler_ebpf::abi::{
    MAX_USER_FRAMES, SnapshotHeader, UnwindError, WalkEnd, record_kind, sample_flag,
};
use profiler_ebpf::unwind::{Memory, Rule, base};

use crate::kernel::{BtfPtr, ContextPtr, on_this_cpu};
use crate::record::SampleRecord;
use crate::{arch, log, record, ring, task};
use memory::StackCache;
pub use memory::UserMemory;
use runtime::Runtimes;

const FRAME_POINTER: Rule = Rule::from_base(base::FP_FALLBACK);

/// When a process's mappings are outdated, a stack of up to this size is deferred. A larger one is
/// walked by those mappings, because its snapshots would soon fill the ring, or leave frames out.
const MAX_BYTES_TO_DEFER: u64 = 32 << 10;

#[map]
static SCRATCH: PerCpuArray<Scratch> = PerCpuArray::with_max_entries(1, 0);

/// The sample that this CPU is taking. It is far larger than the 512 bytes of a BPF stack, and is how
/// global functions and tail calls get their arguments.
pub struct Scratch {
    pub record: SampleRecord,
    /// Holds the registers of the frame that the walk is at, ready to be sent if it is deferred.
    snapshot: SnapshotHeader,
    stack: StackCache,
    labels: labels::Labels,
    rule: Rule,
    is_32_bit: bool,
    /// Whether the sample wakes userspace even if its walk was not deferred.
    is_urgent: bool,
}

#[inline(always)]
pub fn scratch() -> Option<&'static mut Scratch> {
    on_this_cpu(&SCRATCH)
}

/// Adds the kernel stack to `record`. Returns its depth, or `None` if the helper failed.
#[inline(always)]
pub fn walk_kernel(context: ContextPtr, record: &mut SampleRecord) -> Option<u16> {
    let depth = record.get_stack(context, 0, 0);
    record.header.kernel_frames = depth.unwrap_or(0);
    depth
}

/// Adds the user stack to the record that [`record::begin`] gave, and sends it. This must be the last
/// thing that a probe does, because it does not return if it makes a tail call.
#[inline(always)]
pub fn walk_user_and_send<const MAY_LOG: bool>(context: ContextPtr, runtimes: Runtimes) {
    if !begin_user_stack() {
        // The task has no user stack.
    } else if config!(kernel_walker) != 0 {
        let Some(Scratch { record, .. }) = scratch() else { return };
        let first = record.header.kernel_frames.into();
        record.header.user_frames = record.get_stack(context, first, BPF_F_USER_STACK).unwrap_or(0);
        record.header.flags |= sample_flag::KERNEL_WALKED;
        record.header.walk_end = WalkEnd::Failed(UnwindError::Unexplained).to_byte();
    } else if config!(use_tables) == 0 {
        walk_native();
    } else {
        labels::send_labels();
        if !runtimes.walk(context) {
            walk_native();
        }
    }
    finish::<MAY_LOG>();
}

#[inline(always)]
fn finish<const MAY_LOG: bool>() {
    send_sample();
    if MAY_LOG
        && config!(logs) != 0
        && let Some(Scratch { record, .. }) = scratch()
    {
        log::explain_walk(&record.header);
    }
}

/// The address of the frame at which this CPU's last walk of a user stack stopped.
#[inline(always)]
pub fn last_address() -> Option<u64> {
    Some(scratch()?.snapshot.registers.lookup_address())
}

global_function! {
    /// Starts the walk at the registers that the interrupt or the system call saved. Returns false if
    /// the task has none.
    fn begin_user_stack() -> bool {
        scratch().and_then(|scratch| begin(task::current(), scratch)).is_some()
    }
}

#[inline(always)]
fn begin(task: BtfPtr, scratch: &mut Scratch) -> Option<()> {
    let Scratch { record: SampleRecord { header, .. }, snapshot, .. } = scratch;
    (header.user_frames, header.mappings_sequence, header.frames_before_fallback) = (0, 0, 0);
    (header.walk_end, scratch.is_urgent) = (WalkEnd::Root.to_byte(), false);
    copy_user_registers(task, snapshot)?;
    let registers = snapshot.registers;
    scratch.is_32_bit = arch::is_32_bit(&snapshot.pt_regs);
    scratch.stack.clear();
    // This stands if the loop runs out of iterations.
    header.walk_end = WalkEnd::Failed(UnwindError::TooDeep).to_byte();
    if config!(kernel_walker) != 0 {
        return Some(());
    }
    // An exec, a signal and a restart each change the saved address while the system call is still
    // running, so the instruction before that address is checked too.
    let before = registers.pc.wrapping_sub(arch::SYSTEM_CALL.len() as u64);
    if arch::is_in_system_call(&snapshot.pt_regs)
        && UserMemory.read_value(before) == Some(arch::SYSTEM_CALL)
    {
        header.flags |= sample_flag::AFTER_SYSTEM_CALL;
    }
    if config!(use_tables) != 0 {
        snapshot.generation = task::generation(task).unwrap_or_default();
        let sp = snapshot.registers.sp;
        choose_mappings(scratch, || task::stack_top(task, sp) - sp > MAX_BYTES_TO_DEFER);
    }
    Some(())
}

/// Has a walk start at the task's user registers. Returns `None` if it has none.
#[inline(always)]
pub fn copy_user_registers(task: BtfPtr, snapshot: &mut SnapshotHeader) -> Option<()> {
    let (from, into) = (task::user_registers(task)?.0 as _, snapshot.pt_regs.as_mut_ptr().cast());
    // SAFETY: the helper checks the address, and the registers fit.
    unsafe { generated::bpf_probe_read_kernel(into, arch::REGISTER_BYTES, from) };
    snapshot.registers = arch::registers(&snapshot.pt_regs);
    snapshot.saved.restart(0);
    // The workers of io_uring and vhost are threads of a process that never run its code.
    (snapshot.registers.pc | snapshot.registers.sp != 0).then_some(())
}

/// Has the walk use the process's mappings, if they are current or `accepts_outdated`. Otherwise it will be deferred.
#[inline(always)]
fn choose_mappings(scratch: &mut Scratch, accepts_outdated: impl FnOnce() -> bool) {
    let (header, generation) = (&mut scratch.record.header, &scratch.snapshot.generation);
    let Some(mappings) = rules::mappings_of(header.pid, generation.process_key) else { return };
    if mappings.generation.code_pages != generation.code_pages {
        if !accepts_outdated() {
            return;
        }
        header.flags |= sample_flag::OUTDATED_MAPPINGS;
        scratch.is_urgent = true;
    }
    header.mappings_sequence = mappings.sequence;
}

const _: () = assert!(32 * 32 == MAX_USER_FRAMES);
bounded_loop!(fn walk_native(), native_steps: 32 squared times native_step);

/// Adds the present frame and moves to its caller. Returns whether there is a caller.
#[inline(always)]
fn native_step() -> bool {
    config!(use_tables) != 0 && plain_step() || any_step()
}

global_function! {
    fn plain_step() -> bool {
        let Some(scratch) = scratch().filter(|scratch| !scratch.is_32_bit) else { return false };
        let rule = rules::cached(&scratch.record.header, scratch.snapshot.registers.lookup_address());
        rule.is_some_and(|rule| scratch.walk(arch::NATIVE).try_plain_step(rule))
    }
}

global_function! {
    fn any_step() -> bool {
        let Some(scratch) = scratch() else { return false };
        match (scratch.is_32_bit, arch::COMPAT) {
            (false, _) if config!(use_tables) != 0 => scratch.walk(arch::NATIVE).step(),
            (false, _) => scratch.walk(arch::NATIVE).step_by(&FRAME_POINTER),
            (true, Some(isa)) => scratch.walk(isa).step_by(&FRAME_POINTER),
            (true, None) => scratch.walk(arch::NATIVE).fail(UnwindError::UnsupportedIsa),
        }
    }
}

global_function! {
    fn send_sample() -> bool {
        let (Some(scratch), Some(counters)) = (scratch(), record::counters()) else { return false };
        let header = &scratch.record.header;
        if header.walk_end == WalkEnd::Deferred.to_byte()
            || header.flags & sample_flag::OUTDATED_MAPPINGS != 0
        {
            send_snapshot();
        }
        record::send(&scratch.record, counters, scratch.is_urgent);
        true
    }
}

global_function! {
    /// Sends the stack snapshot from which userspace finishes a deferred walk, or else ends the stack
    /// at the present frame.
    fn send_snapshot() -> bool {
        let Some(scratch) = scratch().filter(|_| config!(use_tables) != 0) else { return false };
        let (header, snapshot) = (&scratch.record.header, &mut scratch.snapshot);
        snapshot.kind = record_kind::SNAPSHOT_HEADER.into();
        // The helper zeroes what it cannot read.
        let _ = UserMemory.read(snapshot.registers.pc.wrapping_sub(1), &mut snapshot.code);
        let is_visible = header.pid != 0;
        let is_sent = is_visible && ring::send_or_count(snapshot, size_of::<SnapshotHeader>(), false);
        if header.walk_end != WalkEnd::Deferred.to_byte() {
            return is_sent;
        } else if !is_sent {
            let error =
                if is_visible { UnwindError::SnapshotLost } else { UnwindError::OutsidePidNamespace };
            return scratch.walk(arch::NATIVE).fail(error);
        }
        let sp = snapshot.registers.sp;
        scratch.stack.begin_snapshot(sp, task::stack_top(task::current(), sp));
        memory::send_stack();
        true
    }
}
