//! The records that the BPF program sends through the rings.

use bytemuck::{Pod, Zeroable};

use super::{CgroupIds, NAME_BYTES, WalkEnd};
use crate::unwind::Registers;

/// The default of `perf_event_max_stack`, which limits `bpf_get_stack`.
pub const MAX_KERNEL_FRAMES: usize = 127;
/// Of a user stack that is deeper than this, the innermost frames are kept.
pub const MAX_USER_FRAMES: usize = 1024;

/// The first byte of every record.
pub mod record_kind {
    pub const SAMPLE: u8 = 1;
    pub const CGROUP: u8 = 2;
    pub const SNAPSHOT_HEADER: u8 = 3;
    pub const SNAPSHOT_PAGE: u8 = 4;
    pub const RUNTIME_FRAMES: u8 = 5;
    pub const OFF_CPU: u8 = 6;
    /// A thread's last [`super::OffCpuRecord`], which has its final totals.
    pub const THREAD_EXIT: u8 = 7;
}

/// The bits of [`SampleHeader::flags`].
pub mod sample_flag {
    /// The CPU was running its idle task.
    pub const IDLE: u8 = 1;
    /// `bpf_get_stack` walked the user stack. It has its own limit on depth, and does not say why
    /// it stopped.
    pub const KERNEL_WALKED: u8 = 2;
    /// The tracepoints saw the CPU enter a hard interrupt handler, and did not see it leave.
    pub const IN_HARDIRQ: u8 = 4;
    /// The thread is in a system call, and the innermost user address is that of the next
    /// instruction.
    pub const AFTER_SYSTEM_CALL: u8 = 8;
}

/// The start of a sample. The addresses of the kernel stack follow it, and then those of the user
/// stack, each innermost first. Our unwinder gives a caller as an address within its call
/// instruction, and `bpf_get_stack` gives the return address.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct SampleHeader {
    pub kind: u8,
    pub flags: u8,
    /// Why the walk of the user stack stopped, as [`WalkEnd::to_byte`] gives it.
    pub walk_end: u8,
    /// One more than the softirq vector that the tracepoints saw running, or 0 for none.
    pub softirq: u8,
    pub kernel_frames: u16,
    pub user_frames: u16,
    /// The [`super::ProcessMappings::sequence`] that the walk used, or 0 if it had no mappings.
    pub mappings_sequence: u64,
    /// How many user frames had been found when the walk first fell back on the frame pointer, or 0
    /// if it never did. The frames after those may be wrong.
    pub frames_before_fallback: u32,
    /// What the sample measures, as an index into the profile's list of sample types.
    pub sample_type: u32,
    /// Nanoseconds on `CLOCK_MONOTONIC`.
    pub time: u64,
    /// What the sample stands for, in the unit of its type. For a CPU sample, this is its period.
    pub value: u64,
    /// The pid and the tid are both 0 for a task outside the profiler's pid namespace.
    pub pid: u32,
    pub tid: u32,
    pub cgroups: CgroupIds,
    /// The instruction that an event with `precise_ip` reports, or 0.
    pub exact_address: u64,
    pub process_name: [u8; 16],
    pub thread_name: [u8; 16],
}

impl SampleHeader {
    /// Why the walk of the user stack stopped.
    pub fn end(&self) -> WalkEnd {
        WalkEnd::from_byte(self.walk_end)
    }
}

/// How many words of `pt_regs` hold user registers, on the architecture that has the most.
pub const PT_REGS_WORDS: usize = 32;
/// The smallest page size. A read that stays within one page succeeds or fails as a whole.
pub const SNAPSHOT_PAGE_BYTES: u64 = 4096;

/// The start of a stack snapshot, from which userspace finishes a deferred walk. [`SnapshotPage`]s
/// follow it in the ring, and then the sample that it belongs to.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct SnapshotHeader {
    pub kind: u64,
    /// The process's present [`super::ProcessMappings::generation`].
    pub generation: u64,
    /// The registers of the frame at which the walk stopped.
    pub registers: Registers,
    /// The registers of the innermost frame, in the order of the kernel's `pt_regs`.
    pub pt_regs: [u64; PT_REGS_WORDS],
}

/// A copy of a user stack from `start` to the end of that page. The record ends after at most
/// `length` bytes of `words`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SnapshotPage {
    pub kind: u64,
    pub start: u64,
    pub length: u64,
    pub words: [u64; SNAPSHOT_PAGE_BYTES as usize / 8],
}

/// The walk of a runtime's stack stops once its frames take this many bytes.
pub const MAX_RUNTIME_FRAME_BYTES: usize = 16 << 10;

/// The start of the record of a runtime's own frames, which comes before its sample in the ring.
///
/// The frames follow, innermost first. Each is a byte of [`frame_flag`] bits, then a class name and
/// a function name, which both end in a NUL. The names are copied when the sample is taken, because
/// the runtime may free them at any time.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct RuntimeFramesHeader {
    pub kind: u32,
    /// Why the walk of the runtime's stack stopped, as [`WalkEnd::to_byte`] gives it.
    pub walk_end: u32,
    /// The time of the sample that the frames belong to.
    pub time: u64,
    /// See [`super::Interpreter::evaluator`].
    pub evaluator: [u64; 2],
}

impl RuntimeFramesHeader {
    /// Why the walk of the runtime's stack stopped.
    pub fn end(&self) -> WalkEnd {
        WalkEnd::from_byte(self.walk_end as u8)
    }
}

/// The bits of the first byte of each frame after a [`RuntimeFramesHeader`].
pub mod frame_flag {
    /// The frame is the outermost of those that one native call to the evaluator runs.
    pub const ENTRY: u8 = 1;
    /// The frame is code outside any function, and its name is the path of its file.
    pub const FILE: u8 = 2;
}

/// The slots in which a thread's off-CPU time is totalled. A blocking site is the user instruction
/// pointer and stack pointer at which the thread went to sleep.
pub mod blocking_site {
    pub const COUNT: usize = 8;
    /// The slot for all preemptions, wherever they happen.
    pub const PREEMPTED: usize = 0;
    /// The slot that further sites share, once the six slots before it are taken.
    pub const OVERFLOW: usize = COUNT - 1;
}

/// One thread's off-CPU time. The program sends it when the thread comes back from a context switch
/// whose stack was walked, and when the thread exits.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct OffCpuRecord {
    pub kind: u32,
    pub tid: u32,
    /// When the program first saw the thread. This tells apart threads that have had the same tid.
    pub tracked_since: u64,
    /// When the thread last left its CPU.
    pub switched_out: u64,
    /// When the thread became runnable again, or 0 until then.
    pub woken: u64,
    /// When the thread ran again, or 0 until then.
    pub switched_in: u64,
    /// How many context switches the stack of the last one stands for, or 0 if it was not walked.
    pub weight: u32,
    /// The [`blocking_site`] slot of the last context switch.
    pub site: u32,
    /// For each blocking site, the nanoseconds asleep and the nanoseconds waiting for a CPU. A
    /// context switch is added when the thread comes back from it.
    pub totals: [[u64; 2]; blocking_site::COUNT],
}

impl OffCpuRecord {
    /// Ends the thread's off-CPU interval at `now`, and adds it to the totals. Returns false if the
    /// thread was not off its CPU.
    #[inline(always)]
    pub fn switch_in(&mut self, now: u64) -> bool {
        if self.switched_out == 0 || self.switched_in != 0 {
            return false;
        }
        let woken = if self.woken == 0 { now } else { self.woken };
        (self.woken, self.switched_in) = (woken, now);
        let totals = &mut self.totals[self.site as usize % blocking_site::COUNT];
        totals[0] += woken.saturating_sub(self.switched_out);
        totals[1] += now.saturating_sub(woken);
        true
    }
}

/// One component of the path of a cgroup that is not yet in the `CGROUP_FILTER` map.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct CgroupRecord {
    pub kind: u8,
    /// An index into [`super::Config::hierarchies`].
    pub hierarchy: u8,
    pub padding: [u8; 6],
    pub id: u64,
    /// The id of the parent cgroup, or 0 for the root.
    pub parent: u64,
    pub name: [u8; NAME_BYTES],
}
