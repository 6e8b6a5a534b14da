//! The record of one sample, which every probe that takes samples fills in and sends.

use aya_ebpf::helpers::generated;
use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use profiler_ebpf::abi::{
    CgroupIds, CpuCounters, MAX_KERNEL_FRAMES, MAX_USER_FRAMES, SampleHeader, WalkEnd, record_kind,
};
use profiler_ebpf::barrier;

use crate::kernel::{BtfPtr, now, on_this_cpu};
use crate::ring;
use crate::task::{self, TaskIds};

#[map]
static COUNTERS: PerCpuArray<CpuCounters> = PerCpuArray::with_max_entries(1, 0);

/// A record is built in a map, because it is far larger than the 512 bytes of a BPF stack.
#[map]
static RECORD: PerCpuArray<SampleRecord> = PerCpuArray::with_max_entries(1, 0);

#[repr(C)]
pub struct SampleRecord {
    pub header: SampleHeader,
    pub frames: [u64; MAX_KERNEL_FRAMES + MAX_USER_FRAMES],
}

impl SampleRecord {
    #[inline(always)]
    pub fn frame_count(&self) -> usize {
        usize::from(self.header.kernel_frames) + usize::from(self.header.user_frames)
    }

    /// Has `bpf_get_stack` write the kernel stack or the user stack to the frames from index `first`
    /// on. Returns how many frames it found.
    #[inline(always)]
    pub fn get_stack(&mut self, context: BtfPtr, first: usize, flags: u32) -> u16 {
        let first = barrier(first);
        if first > MAX_KERNEL_FRAMES {
            return 0;
        }
        let into = self.frames.as_mut_ptr().wrapping_add(first).cast();
        let room = MAX_KERNEL_FRAMES as u32 * 8;
        // SAFETY: `room` bytes from `first` are within the frames.
        let bytes = unsafe { generated::bpf_get_stack(context.0 as _, into, room, flags.into()) };
        (bytes.max(0) as u64 / 8) as u16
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
    let record = on_this_cpu(&RECORD)?;
    let header = &mut record.header;
    (header.kind, header.time) = (record_kind::SAMPLE, time);
    (header.flags, header.softirq, header.exact_address) = (0, 0, 0);
    (header.pid, header.tid, header.cgroups) = (ids.pid, ids.tid, *cgroups);
    task::copy_name(task, &mut header.thread_name);
    task::copy_name(task.follow(config!(offsets.task_group_leader))?, &mut header.process_name);
    Some(record)
}

/// Sends the record and counts it. A deferred sample wakes userspace, so that the missing tables
/// arrive soon.
#[inline(always)]
pub fn send(record: &SampleRecord, counters: &mut CpuCounters) {
    let deferred = record.header.walk_end == WalkEnd::Deferred.to_byte();
    counters.deferred += u64::from(deferred);
    if ring::send(record, size_of::<SampleHeader>() + record.frame_count() * 8, deferred) {
        counters.sent += 1;
    } else {
        counters.dropped += 1;
    }
    counters.nanoseconds += now() - record.header.time;
}
