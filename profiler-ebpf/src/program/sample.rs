//! The program that runs on each perf event: filter, fill in one record, send it.

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::BPF_F_USER_STACK;
use aya_ebpf::helpers::generated;
use aya_ebpf::macros::{map, perf_event};
use aya_ebpf::maps::PerCpuArray;
use aya_ebpf::programs::PerfEventContext;
use aya_log_ebpf::{debug, warn};
use profiler_ebpf::config::CgroupIds;
use profiler_ebpf::unwind::WalkEnd;
use profiler_ebpf::wire::{Counters, MAX_KERNEL_FRAMES, MAX_USER_FRAMES, SampleHeader, flag, kind};

use crate::kernel::{Typed, now, on_this_cpu, opaque};
use crate::task::{self, Ids};
use crate::{arch, cgroup, interrupts, marks, ring, walk};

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
    fn walk_in_kernel(&mut self, event: Typed, first: usize, flags: u32) -> u16 {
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

#[perf_event]
fn sample(context: PerfEventContext) -> u32 {
    take::<false>(&context);
    // Zero tells perf not to write a sample of its own.
    0
}

/// The same for `-v`. Logging is a third of the code, which the verifier reads even if it is off.
#[perf_event]
fn sample_and_log(context: PerfEventContext) -> u32 {
    take::<true>(&context);
    0
}

#[inline(always)]
fn take<const LOGS: bool>(context: &PerfEventContext) -> Option<()> {
    let event = Typed(context.as_ptr().cast());
    let period: u64 = event.read(arch::PERIOD);
    let counters = counters()?;
    counters.runs += 1;
    counters.periods += period;
    interrupts::disown_sampler();

    let ids = Ids::current();
    // A sample within the walk of a switch would be of our own work.
    if counters.is_busy != 0 || !marks::allow(ids) {
        return None;
    }
    let task = task::current();
    let cgroups = cgroup::ids(task);
    if !cgroup::allow(&cgroups) {
        return None;
    }

    if LOGS {
        log(context, counters, ids.pid);
    }
    let record = begin(task, ids, &cgroups, now())?;
    let header = &mut record.header;
    header.period = period;
    header.flags = if task::is_idle() { flag::IDLE } else { 0 };
    interrupts::note_in(header);
    // A precise event's registers are those of the exact instruction, and the interrupt, which the
    // stack belongs to, may have come in the other mode.
    let precise = config!(precise) != 0;
    if precise {
        header.exact_address = event.read(arch::PC);
    }
    add_stack(event, precise || !arch::in_user_mode(event), task, record);
    send(record, counters);
    Some(())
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

/// Before the walk, the verifier checks this once. After it, once for each way that it can end.
#[inline(never)]
fn log(context: &PerfEventContext, counters: &mut Counters, pid: u32) {
    if counters.sent == 0 {
        debug!(context, "first sample on this CPU: pid {}", pid);
    } else if counters.dropped > 2 * counters.logged_drops {
        counters.logged_drops = counters.dropped;
        warn!(context, "this CPU's ring is full: {} samples dropped", counters.dropped);
    }
}

#[inline(always)]
pub fn add_stack(event: Typed, in_kernel: bool, task: Typed, record: &mut Record) {
    record.header.kernel_frames = if in_kernel { record.walk_in_kernel(event, 0, 0) } else { 0 };
    (record.header.user_frames, record.header.view, record.header.sure_frames) = (0, 0, 0);
    record.header.walk_end = WalkEnd::Root as u8;

    let Some(saved) = task::user_registers(task) else { return };
    if config!(kernel_walker) == 0 {
        walk::user_half(task, saved, record);
    } else {
        let first = record.header.kernel_frames.into();
        record.header.user_frames = record.walk_in_kernel(event, first, BPF_F_USER_STACK);
        record.header.flags |= flag::KERNEL_WALKED;
        record.header.walk_end = WalkEnd::Lost as u8;
    }
}
