//! The threads whose waits are timed.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::helpers::generated;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap};
use profiler_ebpf::abi::{LONG_WAIT, TrackedThread, record_kind, wait_flag};

use crate::filter::{self, cgroup};
use crate::kernel::{BtfPtr, ProbeReadPtr, now};
use crate::record;
use crate::task::TaskIds;

pub const TASK_DEAD: u32 = 0x80;
const TASK_UNINTERRUPTIBLE: u32 = 2;
/// With this bit too, an uninterruptible kernel thread is only idle.
const TASK_NOLOAD: u32 = 0x400;
/// After a shorter sleep, throttling counts from its start, which saves a read.
const MIN_SLEEP_TO_READ_THROTTLING: u64 = LONG_WAIT / 10;

#[map]
static THREADS: HashMap<u64, TrackedThread> = HashMap::with_max_entries(1, 0);
/// The zeros with which a new entry of [`THREADS`] starts. The BPF stack has no room for them.
#[map]
static ZEROED_THREAD: Array<TrackedThread> = Array::with_max_entries(1, 0);

#[inline(always)]
pub fn tracked(key: u64) -> Option<&'static mut TrackedThread> {
    // SAFETY: the scheduler's locks order a task's switches. A wake-up may overlap the task's switch out, and whichever
    // of their writes stand, the wait is then dated as one whose wake-up was not seen.
    THREADS.get_ptr_mut(key).map(|thread| unsafe { &mut *thread })
}

#[inline(always)]
pub fn forget(key: u64) {
    // This fails only if the thread is not tracked.
    let _ = THREADS.remove(key);
}

#[inline(always)]
pub fn is_rejected(task: BtfPtr) -> bool {
    config!(filter_by_cgroup) != 0 && cgroup::is_wanted(&cgroup::ids(task)) == Some(false)
}

/// Returns a thread that passes the filters. One that was not tracked starts as if it had just got its CPU.
#[inline(always)]
pub fn wanted(
    key: u64,
    task: BtfPtr,
    ids: TaskIds,
    cpu: u32,
) -> Option<&'static mut TrackedThread> {
    if !filter::cpu::allows(cpu) || ids.tid == 0 || !filter::pid::allows(ids) || is_rejected(task) {
        return None;
    }
    let thread = tracked(key).or_else(|| start_tracking(key, task))?;
    (thread.wait.tid, thread.wait.cpu) = (ids.tid, cpu.into());
    Some(thread)
}

#[inline(always)]
fn start_tracking(key: u64, task: BtfPtr) -> Option<&'static mut TrackedThread> {
    // If the map is full, the lookup below fails.
    let _ = THREADS.insert(key, ZEROED_THREAD.get(0)?, BPF_NOEXIST.into());
    let Some(thread) = tracked(key) else {
        record::counters()?.untracked_switches += 1;
        return None;
    };
    let wait = &mut thread.wait;
    (wait.kind, wait.born, wait.switched_in) =
        (record_kind::WAIT, task.read(config!(offsets.task_start_time)), now());
    wait.time_on_cpu = task.read(config!(offsets.task_runtime));
    // SAFETY: the helper takes no arguments.
    thread.until_sampled = [unsafe { generated::bpf_get_prandom_u32() } % LONG_WAIT as u32; 2];
    Some(thread)
}

#[inline(always)]
pub fn switch_out(thread: &mut TrackedThread, task: BtfPtr, time: u64, is_preempted: bool) {
    let state: u32 = task.read(config!(offsets.task_state));
    let is_uninterruptible = state & (TASK_UNINTERRUPTIBLE | TASK_NOLOAD) == TASK_UNINTERRUPTIBLE;
    thread.switch_out(
        time,
        is_preempted || state == 0,
        if is_uninterruptible { wait_flag::UNINTERRUPTIBLE } else { 0 },
    );
    thread.run_delay_before = run_delay(task);
    if config!(offsets.run_queue_throttled_time) != 0
        && let Some(run_queue) = task.follow(config!(offsets.task_run_queue))
    {
        (thread.run_queue, thread.throttled_before) =
            (run_queue.0 as u64, run_queue.read(config!(offsets.run_queue_throttled_time)));
    }
}

#[inline(always)]
pub fn run_delay(task: BtfPtr) -> u64 {
    match config!(offsets.task_run_delay) {
        0 => 0,
        offset => task.read(offset),
    }
}

/// Ends a thread's sleep, and returns the thread if that sleep is reported.
#[inline(always)]
pub fn wake(key: u64, has_wakers: bool) -> Option<&'static mut TrackedThread> {
    let (thread, time) =
        (tracked(key).filter(|thread| thread.wait.is_open() && thread.wait.woken == 0)?, now());
    if time - thread.wait.switched_out >= MIN_SLEEP_TO_READ_THROTTLING {
        thread.throttled_before = throttled_time(thread);
    }
    thread.wake(time, has_wakers).then_some(thread)
}

/// The run queue adds up its throttled time as each throttling ends.
#[inline(always)]
fn throttled_time(thread: &TrackedThread) -> u64 {
    match config!(offsets.run_queue_throttled_time) {
        0 => 0,
        offset => ProbeReadPtr(thread.run_queue).read(offset),
    }
}

#[inline(always)]
pub fn is_throttled(thread: &TrackedThread) -> bool {
    config!(offsets.task_run_queue) != 0
        && ProbeReadPtr(thread.run_queue).read::<u32>(config!(offsets.run_queue_throttle_count))
            != 0
}

#[inline(always)]
pub fn note_throttling(thread: &mut TrackedThread) {
    let runnable = thread.wait.switched_in - thread.wait.woken;
    if runnable >= LONG_WAIT {
        thread.wait.throttled =
            throttled_time(thread).saturating_sub(thread.throttled_before).min(runnable);
    }
}
