//! Off-CPU samples, from the scheduler's tracepoints.
//!
//! Every context switch is timed. A thread's stack does not change while it is off the CPU, so it is walked as the
//! thread comes back, when the length of the wait is known. A thread that has not come back is found by [`listing`].

mod listing;
mod threads;

use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::generated;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{PerCpuArray, PerfEventArray};
use aya_ebpf::programs::RawTracePointContext;
use profiler_ebpf::abi::{CpuCounters, TrackedThread, WaitRecord, WalkEnd, record_kind, wait_flag};

use super::irq;
use crate::filter::cgroup;
use crate::kernel::{ContextPtr, ProbeReadPtr, now, on_this_cpu};
use crate::record::{SampleRecord, with_scratch};
use crate::stack::runtime::Runtimes;
use crate::task::{self, TaskIds};
use crate::{arch, record, ring, stack};
use threads::{TASK_DEAD, tracked};

/// The position of `SampleType::OffCpu` in the list of sample types.
const SAMPLE_TYPE: u32 = 1;
/// The time on the CPU of a thread that lives for less than this is left to its samples.
const MIN_LIFE_NANOSECONDS: u64 = 200_000_000;

/// The keys of threads, for one CPU.
#[repr(C)]
struct LastSwitch {
    /// The thread that the last switch which the probe saw went to.
    running: u64,
    /// The thread that has just come back from a wait that is reported, until its stack has been walked.
    resuming: u64,
}

#[map]
static LAST_SWITCH: PerCpuArray<LastSwitch> = PerCpuArray::with_max_entries(1, 0);

/// Before Linux 6.16, no tracepoint follows a context switch in the new thread. A write to one of these perf events then
/// has the CPU interrupt itself, which happens as soon as that thread enables interrupts, still within the scheduler.
/// On a later kernel the map is empty.
#[map]
static SELF_INTERRUPTS: PerfEventArray<u32> = PerfEventArray::new(0);

probe_function! {
    fn on_switch(context) {
        let Some(LastSwitch { running, resuming }) = on_this_cpu(&LAST_SWITCH) else { return };
        if *resuming != 0 {
            send_without_stack(core::mem::take(resuming));
        }
        let (leaving, key) = (leaving_thread(context.arg(1)), context.arg(2));
        *running = key;
        let coming = tracked(key).filter(|thread| thread.wait.is_open());
        if leaving.is_none() && coming.is_none() {
            return;
        }
        let time = now();
        if let Some(thread) = leaving {
            threads::switch_out(thread, task::current(), time, context.arg::<u64>(0) as u8 != 0);
        }
        if let Some(thread) = coming
            && thread.switch_in(time)
        {
            *resuming = key;
            SELF_INTERRUPTS.output(context, 0, 0);
        }
    }
}

/// Returns the current thread, if its time off the CPU is wanted. One that is exiting is forgotten.
#[inline(always)]
fn leaving_thread(key: u64) -> Option<&'static mut TrackedThread> {
    let task = task::current();
    if task.read::<u32>(config!(offsets.task_state)) & TASK_DEAD == 0 {
        // SAFETY: the helper takes no arguments.
        return threads::wanted(key, task, TaskIds::current(), unsafe {
            generated::bpf_get_smp_processor_id()
        });
    }
    let (wait, time) = (&mut tracked(key)?.wait, now());
    if time - wait.born >= MIN_LIFE_NANOSECONDS {
        (wait.kind, wait.time_on_cpu, wait.switched_out) =
            (record_kind::THREAD_EXIT, wait.time_on_cpu_at(time), time);
        ring::send_or_count(wait, size_of::<WaitRecord>(), false);
    }
    threads::forget(key);
    None
}

global_function! {
    fn send_without_stack(key: u64) -> bool {
        let Some((thread, counters)) = tracked(key).zip(record::counters()) else { return false };
        thread.wait.flags |= wait_flag::NOT_WALKED;
        with_scratch(counters, #[inline(always)] |counters| {
            if let Some(record) = begin_resumed(thread, counters) {
                (record.header.user_frames, record.header.walk_end) = (0, WalkEnd::Root.to_byte());
                record::send(record, counters, false);
            }
        });
        true
    }
}

global_function! {
    /// Some kernels run no probe while certain tasks are current, and so none at a switch away from one.
    fn end_wait_after_unseen_switch() -> bool {
        let (Some(last), key) = (on_this_cpu(&LAST_SWITCH), task::current().0 as u64) else { return false };
        let is_reported = tracked(key).is_some_and(|thread| thread.wait.is_open() && thread.switch_in(now()));
        *last = LastSwitch { running: key, resuming: if is_reported { key } else { 0 } };
        true
    }
}

probe_function! {
    fn on_waking(context) {
        threads::wake(context.arg(0), false);
    }
}

sampling_probe!(sample_waker, TRACEPOINT_RUNTIMES);
sampling_probe!(sample_resumed, TRACEPOINT_RUNTIMES);

/// Takes the place of `on_waking`, and also samples the current thread or interrupt if the sleep that it ends is reported.
#[inline(always)]
fn sample_waker<const MAY_LOG: bool>(
    context: &RawTracePointContext,
    runtimes: Runtimes,
) -> Option<()> {
    let (wait, counters) = (&mut threads::wake(context.arg(0), true)?.wait, record::counters()?);
    if record::has_interrupted_probe(counters) {
        wait.flags |= wait_flag::WOKEN_IN_PROBE;
        return None;
    }
    with_scratch(
        counters,
        #[inline(always)]
        |counters| {
            wait.flags |= wait_flag::WAKER;
            let record = begin(wait, wait.woken, counters);
            wait.flags &= !wait_flag::WAKER;
            if let Some(record) = record {
                irq::label_task_or_interrupt(&mut record.header);
                walk::<MAY_LOG>(context, record, runtimes);
            }
        },
    );
    Some(())
}

/// Samples the current thread, if it has just come back from a wait that is reported.
#[inline(always)]
fn sample_resumed<const MAY_LOG: bool>(
    context: &RawTracePointContext,
    runtimes: Runtimes,
) -> Option<()> {
    let LastSwitch { running, resuming } = on_this_cpu(&LAST_SWITCH)?;
    // Of the tracepoints that run this, only `sched_exit_tp` after a switch has 1 as its first argument.
    if context.arg::<u64>(0) == 1 && *running != task::current().0 as u64 {
        end_wait_after_unseen_switch();
    }
    if *resuming == 0 {
        return None;
    }
    with_scratch(
        record::counters()?,
        #[inline(always)]
        |counters| {
            if let Some(record) = tracked(core::mem::take(resuming))
                .and_then(|thread| begin_resumed(thread, counters))
            {
                walk::<MAY_LOG>(context, record, runtimes);
            }
        },
    );
    Some(())
}

#[inline(always)]
fn begin_resumed(
    thread: &mut TrackedThread,
    counters: &mut CpuCounters,
) -> Option<&'static mut SampleRecord> {
    let task = task::current();
    // The entry may be that of a thread which exited while it was being listed.
    if thread.wait.born != task.read(config!(offsets.task_start_time))
        || !cgroup::allows(&cgroup::ids(task))
    {
        return None;
    }
    thread.date_unseen_wake(threads::run_delay(task));
    threads::note_throttling(thread);
    let futex = |registers: ProbeReadPtr| {
        let is_futex = registers.read::<u32>(arch::SYSTEM_CALL_NUMBER) == arch::FUTEX;
        if is_futex { registers.read(arch::FIRST_ARGUMENT) } else { 0 }
    };
    thread.wait.futex = task::user_registers(task).map_or(0, futex);
    begin(&thread.wait, thread.wait.switched_in, counters)
}

/// Sends `wait`, and begins the current task's sample that follows it.
#[inline(always)]
fn begin(
    wait: &WaitRecord,
    time: u64,
    counters: &mut CpuCounters,
) -> Option<&'static mut SampleRecord> {
    if !ring::send(wait, size_of::<WaitRecord>(), false) {
        counters.dropped += 1;
        return None;
    }
    let task = task::current();
    let record = record::begin(task, TaskIds::current(), &cgroup::ids(task), time)?;
    (record.header.sample_type, record.header.value) = (SAMPLE_TYPE, 0);
    Some(record)
}

#[inline(always)]
fn walk<const MAY_LOG: bool>(
    context: &RawTracePointContext,
    record: &mut SampleRecord,
    runtimes: Runtimes,
) {
    let context = ContextPtr(context.as_ptr());
    stack::walk_kernel(context, record);
    stack::walk_user_and_send::<MAY_LOG>(context, runtimes);
}
