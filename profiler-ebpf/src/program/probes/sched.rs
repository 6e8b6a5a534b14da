//! Off-CPU samples, from the scheduler's tracepoints.
//!
//! Every context switch is timed, so each thread's total is exact. A stack can be read only as its
//! thread leaves the CPU, before anyone knows how long it will be away. So stacks are sampled: the
//! faster the switches come, the fewer are walked, and each is weighted by the inverse of its chance.

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::helpers::generated;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::{Array, HashMap, PerCpuArray};
use aya_ebpf::programs::RawTracePointContext;
use profiler_ebpf::abi::{OffCpuRecord, RateLimiter, TrackedThread, blocking_site, record_kind};
use profiler_ebpf::barrier;

use crate::filter::{self, cgroup};
use crate::kernel::{BtfPtr, ContextPtr, ProbeReadPtr, now, on_this_cpu};
use crate::stack::runtime::{Runtimes, TRACEPOINT_RUNTIMES};
use crate::task::{self, TaskIds};
use crate::{arch, record, ring, stack};

/// The position of `SampleType::OffCpu` in the list of sample types.
const SAMPLE_TYPE: u32 = 1;
const TASK_DEAD: u32 = 0x80;
/// Switches are counted in windows of 2^27 ns, about an eighth of a second.
const WINDOW_BITS: u32 = 27;
/// In each window, this many switches at one blocking site of a thread pass its rate limiter before
/// sampling begins.
const SITE_BURST: u32 = 8;
/// In each window, this many switches on one CPU pass its rate limiter before sampling begins.
const CPU_BURST: u32 = 64;

/// The threads that are being tracked, keyed by the address of their `task_struct`.
#[map]
static THREADS: HashMap<u64, TrackedThread> = HashMap::with_max_entries(1, 0);
/// For each CPU, nonzero while the threads that leave it are to be tracked.
#[map]
static TRACKED_CPUS: Array<u32> = Array::with_max_entries(1, 0);
/// The zeros with which a new entry of [`THREADS`] starts. The BPF stack has no room for them.
#[map]
static ZEROED_THREAD: Array<TrackedThread> = Array::with_max_entries(1, 0);
#[map]
static CPU_LIMITER: PerCpuArray<RateLimiter> = PerCpuArray::with_max_entries(1, 0);

#[inline(always)]
fn tracked(task: u64) -> Option<&'static mut TrackedThread> {
    // SAFETY: a task's switches and wake-ups are ordered by the scheduler's locks.
    THREADS.get_ptr_mut(task).map(|thread| unsafe { &mut *thread })
}

#[raw_tracepoint(tracepoint = "sched_wakeup")]
fn on_wakeup(context: RawTracePointContext) -> u32 {
    if let Some(thread) = tracked(context.arg(0)).filter(|thread| thread.record.woken == 0) {
        thread.record.woken = now();
    }
    0
}

#[raw_tracepoint(tracepoint = "sched_switch")]
fn on_switch(context: RawTracePointContext) -> u32 {
    switch_in(&context);
    switch_out::<false>(&context, Runtimes::OnDemand(&TRACEPOINT_RUNTIMES));
    0
}

/// The entry point for `-v`. See [`crate::log`] for why it is separate.
#[raw_tracepoint(tracepoint = "sched_switch")]
fn on_switch_and_log(context: RawTracePointContext) -> u32 {
    switch_in(&context);
    switch_out::<true>(&context, Runtimes::OnDemand(&TRACEPOINT_RUNTIMES));
    0
}

/// The entry point for a kernel without tail calls.
#[cfg(feature = "compat")]
#[raw_tracepoint(tracepoint = "sched_switch")]
fn on_switch_with_runtimes(context: RawTracePointContext) -> u32 {
    switch_in(&context);
    switch_out::<true>(&context, Runtimes::Linked);
    0
}

/// Ends the off-CPU interval of the thread that is about to run, and sends it if its stack was walked.
#[inline(always)]
fn switch_in(context: &RawTracePointContext) {
    if let Some(TrackedThread { record, .. }) = tracked(context.arg(2))
        && record.switch_in(now())
        && record.weight != 0
    {
        ring::send_or_count(record, size_of::<OffCpuRecord>(), false);
    }
}

/// Starts the off-CPU interval of the thread that is leaving the CPU, and may sample its stack.
#[inline(always)]
fn switch_out<const MAY_LOG: bool>(
    context: &RawTracePointContext,
    runtimes: Runtimes,
) -> Option<()> {
    let (key, task): (u64, _) = (context.arg(1), task::current());
    let state: u32 = task.read(config!(offsets.task_state));
    if state & TASK_DEAD != 0 {
        let off_cpu = &mut tracked(key)?.record;
        // The weight is cleared because the last switch, if it was walked, has been sent already.
        (off_cpu.kind, off_cpu.weight) = (record_kind::THREAD_EXIT.into(), 0);
        ring::send_or_count(off_cpu, size_of::<OffCpuRecord>(), false);
        // The entry was found above, so removing it cannot fail for lack of one.
        let _ = THREADS.remove(key);
        return None;
    }
    // SAFETY: the helper takes no arguments.
    let cpu = unsafe { generated::bpf_get_smp_processor_id() };
    let ids = TaskIds::current();
    if *TRACKED_CPUS.get(cpu)? == 0 || ids.tid == 0 || !filter::pid::allows(ids) {
        return None;
    }
    if config!(filter_by_cgroup) != 0 && cgroup::is_wanted(&cgroup::ids(task)) == Some(false) {
        return None;
    }

    let (time, counters) = (now(), record::counters()?);
    let Some(thread) = tracked(key).or_else(|| start_tracking(key, time)) else {
        counters.untracked_switches += 1;
        return None;
    };
    let is_preempted = state == 0 || context.arg::<u64>(0) as u8 != 0;
    let site = if is_preempted { blocking_site::PREEMPTED } else { find_site(thread, task) };
    let site = barrier(site) % blocking_site::COUNT;
    let limiter = &mut thread.limiters[site];
    // The first switch at a site is always walked, so that the site's time has a stack to go to.
    let is_first = limiter.count == 0;
    let mut weight = sample_weight(limiter, time, SITE_BURST);
    if weight != 0 && !is_first {
        weight = weight.wrapping_mul(sample_weight(on_this_cpu(&CPU_LIMITER)?, time, CPU_BURST));
    }
    let off_cpu = &mut thread.record;
    (off_cpu.tid, off_cpu.weight, off_cpu.site) = (ids.tid, weight, site as u32);
    (off_cpu.switched_out, off_cpu.switched_in) = (time, 0);
    off_cpu.woken = if is_preempted { time } else { 0 };
    if weight == 0 {
        return None;
    }

    // SAFETY: a reference is valid to write. The write is volatile so that a sample taken by NMI sees
    // it before the scratch maps change.
    unsafe { core::ptr::write_volatile(&mut counters.is_busy, 1) };
    let cgroups = cgroup::ids(task);
    if cgroup::allows(&cgroups)
        && let Some(record) = record::begin(task, ids, &cgroups, time)
    {
        // The value is not known until the thread comes back, and then an `OffCpuRecord` has it.
        (record.header.sample_type, record.header.value) = (SAMPLE_TYPE, 0);
        let context = ContextPtr(context.as_ptr());
        stack::walk_kernel(context, record);
        stack::walk_user_and_send::<MAY_LOG>(context, runtimes);
    }
    // SAFETY: a reference is valid to write.
    unsafe { core::ptr::write_volatile(&mut counters.is_busy, 0) };
    Some(())
}

#[inline(always)]
fn start_tracking(key: u64, time: u64) -> Option<&'static mut TrackedThread> {
    // If the map is full, the lookup below fails, and the caller counts that.
    let _ = THREADS.insert(key, ZEROED_THREAD.get(0)?, BPF_NOEXIST.into());
    let thread = tracked(key)?;
    (thread.record.kind, thread.record.tracked_since) = (record_kind::OFF_CPU.into(), time);
    Some(thread)
}

/// Returns the slot of the site at which the thread is blocking. A new site takes the first free slot.
#[inline(always)]
fn find_site(thread: &mut TrackedThread, task: BtfPtr) -> usize {
    let read = |pt_regs: ProbeReadPtr| (pt_regs.read(arch::PC), pt_regs.read(arch::SP));
    let (pc, sp): (u64, u64) = task::user_registers(task).map(read).unwrap_or_default();
    let hash = ((pc ^ sp.rotate_left(17)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32 | 1;
    // The search has no branches, because the verifier would check the whole stack walk again after each.
    let is_zero = |number: u32| barrier((number as usize).wrapping_sub(1)) >> 63;
    let (mut index, mut is_searching) = (1, 1);
    for other in &thread.site_hashes[1..blocking_site::OVERFLOW] {
        is_searching &= !(is_zero(*other) | is_zero(*other ^ hash));
        index += is_searching;
    }
    thread.site_hashes[barrier(index) % blocking_site::COUNT] = hash;
    index
}

/// Counts a switch and decides at random whether to sample it. Returns the inverse of its chance if
/// so, and otherwise 0.
#[inline(always)]
fn sample_weight(limiter: &mut RateLimiter, time: u64, burst: u32) -> u32 {
    let window = (time >> WINDOW_BITS) as u32;
    let count = if limiter.window == window { limiter.count } else { 0 };
    *limiter = RateLimiter { window, count: count + 1 };
    let odds = count / burst + 1;
    // SAFETY: the helper takes no arguments.
    let is_sampled = unsafe { generated::bpf_get_prandom_u32() }.checked_rem(odds) == Some(0);
    if is_sampled { odds } else { 0 }
}
