//! The record of one sample, which every probe that takes samples fills in and sends.

use aya_ebpf::helpers::generated;
use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use profiler_ebpf::abi::{
    CgroupIds, CpuCounters, MAX_KERNEL_FRAMES, MAX_USER_FRAMES, SampleHeader, WalkEnd, record_kind,
};
use profiler_ebpf::barrier;

use crate::kernel::{BtfPtr, ContextPtr, now, on_this_cpu};
use crate::task::{self, TaskIds};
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
    if ring::send(record, size_of::<SampleHeader>() + record.frame_count() * 8, deferred | urgent) {
        counters.sent += 1;
    } else {
        counters.dropped += 1;
    }
    counters.nanoseconds += now() - record.header.time;
}
