//! The records that the BPF program sends through the rings.

use bytemuck::{Pod, Zeroable};

use super::{CgroupIds, Generation, NAME_BYTES, WalkEnd};
use crate::unwind::{Registers, SavedPlaces};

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
    pub const WAIT: u8 = 6;
    /// A thread's last [`crate::abi::WaitRecord`], whose `switched_out` is when it exited.
    pub const THREAD_EXIT: u8 = 7;
    pub const RUNTIME_MEMORY: u8 = 8;
    pub const LABELS: u8 = 9;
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
    /// The process's executable memory has changed since its mappings were published, and the walk
    /// used them all the same, because the stack is too large to defer.
    pub const OUTDATED_MAPPINGS: u8 = 16;
    /// The CPU was running a KVM guest. The user stack is that of the thread that runs the guest.
    pub const IN_GUEST: u8 = 32;
    /// An NMI landed in the kernel's entry or exit code. On the way in, the saved user registers are
    /// still those of the task's previous entry.
    pub const AT_KERNEL_BOUNDARY: u8 = 64;
}

/// Decides [`sample_flag::AT_KERNEL_BOUNDARY`], from the stack pointer `sp` of the interrupted kernel
/// code and the address of the task's `pt_regs`.
///
/// The entry code pushes `pt_regs` on the top of the task's kernel stack, so they are complete once
/// `sp` is just below them. Interrupt handlers have a stack of their own, and are told apart by their
/// depth: the entry code has at most two frames, after a precise event's context marker.
#[inline(always)]
pub fn is_at_kernel_boundary(kernel_frames: u16, sp: u64, pt_regs: u64) -> bool {
    (1..=3).contains(&kernel_frames) && pt_regs.wrapping_sub(sp) >= SNAPSHOT_PAGE_BYTES
}

#[test]
fn only_a_shallow_stack_away_from_the_saved_registers_is_at_the_boundary() {
    const PT_REGS: u64 = 0xffff_c900_0000_3f58;
    let (on_user_stack, half_pushed, on_irq_stack) =
        (0x7ffc_0000, PT_REGS + 80, PT_REGS - (1 << 20));
    let at_boundary = |(frames, sp)| is_at_kernel_boundary(frames, sp, PT_REGS);
    assert_eq!([(1, on_user_stack), (2, half_pushed)].map(at_boundary), [true; 2]);
    assert_eq!([(1, PT_REGS), (2, PT_REGS - 64), (6, on_irq_stack)].map(at_boundary), [false; 3]);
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

/// How many words of `pt_regs` a walk reads, on the architecture that has the most.
pub const PT_REGS_WORDS: usize = 36;
/// The smallest page size. A read that stays within one page succeeds or fails as a whole.
pub const SNAPSHOT_PAGE_BYTES: u64 = 4096;

/// The start of a stack snapshot, from which userspace finishes a deferred walk. [`SnapshotPage`]s
/// follow it in the ring, and then the sample that it belongs to. A walk by outdated mappings sends
/// this header alone, so that userspace can publish them again.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct SnapshotHeader {
    pub kind: u64,
    pub generation: Generation,
    /// The registers of the frame at which the walk stopped.
    pub registers: Registers,
    pub saved: SavedPlaces,
    /// The registers of the innermost frame, in the order of the kernel's `pt_regs`.
    pub pt_regs: [u64; PT_REGS_WORDS],
    /// The code from one byte before the instruction at which the walk stopped, or zeros if it is unreadable.
    pub code: [u8; 8],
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
