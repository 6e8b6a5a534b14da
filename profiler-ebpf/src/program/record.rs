//! The record of one sample, which every probe that takes samples fills in and sends.

use aya_ebpf::helpers::{bpf_get_current_pid_tgid, generated};
use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use profiler_ebpf::abi::{
    CgroupIds, CpuCounters, MAX_KERNEL_FRAMES, MAX_USER_FRAMES, SampleHeader, WalkEnd, record_kind,
};
use profiler_ebpf::barrier;

use crate::filter::cgroup;
use crate::kernel::{BtfPtr, ContextPtr, now, on_this_cpu};
use crate::task::{self, TaskIds};
use crate::verifier::read_once;
use crate::{ring, stack};

/// The callchain of a precise event starts with a context marker, which userspace removes.
const CALLCHAIN_WORDS: usize = MAX_KERNEL_FRAMES + 1;

#[map]
static COUNTERS: PerCpuArray<CpuCounters> = PerCpuArray::with_max_entries(1, 0);

#[repr(C)]
pub struct SampleRecord {
    pub header: SampleHeader,
    pub frames: [u64; CALLCHAIN_WORDS + MAX_USER_FRAMES],
}

impl SampleRecord {
    #[inline(always)]
    pub fn frame_count(&self) -> usize {
        usize::from(self.header.kernel_frames) + usize::from(self.header.user_frames)
    }

    /// Has `bpf_get_stack` write the kernel stack or the user stack to the frames from index `first`
    /// on. Returns how many frames it found, or `None` if it failed.
    #[inline(always)]
    pub fn get_stack(&mut self, context: ContextPtr, first: usize, flags: u32) -> Option<u16> {
        let first = barrier(first);
        if first > CALLCHAIN_WORDS {
            return None;
        }
        let into = self.frames.as_mut_ptr().wrapping_add(first).cast();
        let room = CALLCHAIN_WORDS as u32 * 8;
        // SAFETY: `room` bytes from `first` are within the frames.
        let bytes = unsafe { generated::bpf_get_stack(context.0, into, room, flags.into()) };
        (bytes >= 0).then_some((bytes as u64 / 8) as u16)
    }
}

#[inline(always)]
pub fn counters() -> Option<&'static mut CpuCounters> {
    on_this_cpu(&COUNTERS)
}

/// Runs `work` and keeps other probes from the scratch maps meanwhile. If one is using them, the sample is counted as lost.
/// `work` must be inlined if it makes a tail call, which older verifiers refuse in a function that returns nothing.
#[inline(always)]
pub fn with_scratch(counters: &mut CpuCounters, work: impl FnOnce(&mut CpuCounters)) {
    add_to_busy(counters, 1);
    if read_once(&counters.is_busy) == 1 {
        counters.busy_task = current_task();
        work(counters);
        release_scratch(counters);
    } else {
        counters.dropped += 1;
        add_to_busy(counters, -1);
    }
}

/// Ends the work of [`with_scratch`], which a tail call does not return to. Returns false if there is none to end.
#[inline(always)]
pub fn release_scratch(counters: &mut CpuCounters) -> bool {
    let is_held = read_once(&counters.busy_task) == current_task();
    if is_held {
        counters.busy_task = 0;
        add_to_busy(counters, -1);
    }
    is_held
}

/// A number that is never 0, not even for an idle task.
#[inline(always)]
fn current_task() -> u64 {
    bpf_get_current_pid_tgid() + 1
}

#[inline(always)]
fn add_to_busy(counters: &mut CpuCounters, amount: i64) {
    // SAFETY: the address is that of a map's value. No other task can run in the middle of this addition.
    unsafe {
        core::arch::asm!("lock *(u64 *)({0} + 0) += {1}", in(reg) &raw mut counters.is_busy, in(reg) amount)
    };
}

/// Whether this probe runs in an interrupt of another one, which is using the scratch maps.
#[inline(always)]
pub fn has_interrupted_probe(counters: &CpuCounters) -> bool {
    counters.is_busy != 0 && (counters.busy_task == 0 || counters.busy_task == current_task())
}

/// Like [`begin`], for the current task if the cgroup filter allows it.
#[inline(always)]
pub fn begin_if_wanted(time: u64) -> Option<&'static mut SampleRecord> {
    let task = task::current();
    let cgroups = cgroup::ids(task);
    if !cgroup::allows(&cgroups) {
        return None;
    }
    begin(task, TaskIds::current(), &cgroups, time)
}

/// Returns this CPU's record, with the time and the task's ids, names and cgroups filled in.
#[inline(always)]
pub fn begin(
    task: BtfPtr,
    ids: TaskIds,
    cgroups: &CgroupIds,
    time: u64,
) -> Option<&'static mut SampleRecord> {
    let record = &mut stack::scratch()?.record;
    begin_header(&mut record.header, task, ids, cgroups, time)?;
    Some(record)
}

#[inline(always)]
pub fn begin_header(
    header: &mut SampleHeader,
    task: BtfPtr,
    ids: TaskIds,
    cgroups: &CgroupIds,
    time: u64,
) -> Option<()> {
    (header.kind, header.time) = (record_kind::SAMPLE, time);
    (header.flags, header.softirq, header.exact_address, header.kernel_frames) = (0, 0, 0, 0);
    (header.pid, header.tid, header.cgroups) = (ids.pid, ids.tid, *cgroups);
    task::copy_name(task, &mut header.thread_name);
    task::copy_name(task.follow(config!(offsets.task_group_leader))?, &mut header.process_name);
    Some(())
}

/// Sends the record and counts it. A deferred sample wakes userspace, so that the missing tables
/// arrive soon, and so does one that is `urgent`.
#[inline(always)]
pub fn send(record: &SampleRecord, counters: &mut CpuCounters, urgent: bool) {
    let deferred = record.header.walk_end == WalkEnd::Deferred.to_byte();
    counters.deferred += u64::from(deferred);
    // This comes first, because userspace may preempt a uprobe's program as soon as it is woken.
    counters.nanoseconds += now() - record.header.time;
    if ring::send(record, size_of::<SampleHeader>() + record.frame_count() * 8, deferred | urgent) {
        counters.sent += 1;
    } else {
        counters.dropped += 1;
    }
}
