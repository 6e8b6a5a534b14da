//! The record of one stack, which a sample and a switch of tasks both fill in and send.

use aya_ebpf::helpers::generated;
use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use profiler_ebpf::config::CgroupIds;
use profiler_ebpf::unwind::WalkEnd;
use profiler_ebpf::wire::{Counters, MAX_KERNEL_FRAMES, MAX_USER_FRAMES, SampleHeader, kind};

use crate::kernel::{Typed, now, on_this_cpu, opaque};
use crate::ring;
use crate::task::{self, Ids};

#[map]
static COUNTERS: PerCpuArray<Counters> = PerCpuArray::with_max_entries(1, 0);

/// A record is far larger than the 512 bytes of a BPF stack.
#[map]
static RECORD: PerCpuArray<Record> = PerCpuArray::with_max_entries(1, 0);

#[repr(C)]
pub struct Record {
    pub header: SampleHeader,
    pub frames: [u64; MAX_KERNEL_FRAMES + MAX_USER_FRAMES],
}

impl Record {
    #[inline(always)]
    pub fn frame_count(&self) -> usize {
        usize::from(self.header.kernel_frames) + usize::from(self.header.user_frames)
    }

    /// Has the kernel walk one half into the frames from `first` on, and returns how many it found.
    #[inline(always)]
    pub fn walk_in_kernel(&mut self, event: Typed, first: usize, flags: u32) -> u16 {
        let first = opaque(first);
        if first > MAX_KERNEL_FRAMES {
            return 0;
        }
        let into = self.frames.as_mut_ptr().wrapping_add(first).cast();
        let room = MAX_KERNEL_FRAMES as u32 * 8;
        // SAFETY: `room` bytes from `first` are within the frames.
        let bytes = unsafe { generated::bpf_get_stack(event.0 as _, into, room, flags.into()) };
        (bytes.max(0) as u64 / 8) as u16
    }
}

#[inline(always)]
pub fn counters() -> Option<&'static mut Counters> {
    on_this_cpu(&COUNTERS)
}

/// This CPU's record, with who the task is.
#[inline(always)]
pub fn begin(task: Typed, ids: Ids, cgroups: &CgroupIds, time: u64) -> Option<&'static mut Record> {
    let record = on_this_cpu(&RECORD)?;
    let header = &mut record.header;
    (header.kind, header.time) = (kind::SAMPLE, time);
    (header.pid, header.tid, header.cgroups) = (ids.pid, ids.tid, *cgroups);
    task::copy_name(task, &mut header.thread_name);
    task::copy_name(task.follow(config!(layout.task_group_leader))?, &mut header.process_name);
    Some(record)
}

#[inline(always)]
pub fn send(record: &Record, counters: &mut Counters) {
    let deferred = record.header.walk_end == WalkEnd::Deferred as u8;
    counters.deferred += u64::from(deferred);
    if ring::send(record, size_of::<SampleHeader>() + record.frame_count() * 8, deferred) {
        counters.sent += 1;
    } else {
        counters.dropped += 1;
    }
    counters.nanoseconds += now() - record.header.time;
}
