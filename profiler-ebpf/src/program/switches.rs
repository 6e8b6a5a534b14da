//! Time off the CPU. Every switch is timed, so each thread's total is exact. A stack can be read
//! only as its thread leaves, before anyone knows for how long, so only some are walked: fewer as
//! switches come faster, each standing for as many as were passed over.

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::helpers::generated;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::{Array, HashMap, PerCpuArray};
use aya_ebpf::programs::RawTracePointContext;
use profiler_ebpf::wire::{Blocked, Followed, Pace, flag, kind, place};

use crate::kernel::{Typed, now, on_this_cpu, opaque};
use crate::task::{self, Ids};
use crate::{arch, cgroup, marks, record, ring, walk};

const TASK_DEAD: u32 = 0x80;
/// Switches are counted in windows of 2^27 ns, about an eighth of a second.
const WINDOW_BITS: u32 = 27;
/// In each window, this many are always walked: for each place in a thread, and on each CPU.
const FREE_FOR_A_PLACE: u32 = 8;
const FREE_FOR_A_CPU: u32 = 64;

/// By the address of the task.
#[map]
static THREADS: HashMap<u64, Followed> = HashMap::with_max_entries(1, 0);
/// By CPU: nonzero while the threads that leave it are followed.
#[map]
static FOLLOWING: Array<u32> = Array::with_max_entries(1, 0);
#[map]
static EMPTY: Array<Followed> = Array::with_max_entries(1, 0);
#[map]
static CPU_PACE: PerCpuArray<Pace> = PerCpuArray::with_max_entries(1, 0);

#[inline(always)]
fn followed(task: u64) -> Option<&'static mut Followed> {
    // SAFETY: a task's switches and wake-ups are ordered by the scheduler's locks.
    THREADS.get_ptr_mut(task).map(|thread| unsafe { &mut *thread })
}

#[raw_tracepoint(tracepoint = "sched_wakeup")]
fn on_wakeup(context: RawTracePointContext) -> u32 {
    if let Some(thread) = followed(context.arg(0)).filter(|it| it.blocked.times[1] == 0) {
        thread.blocked.times[1] = now();
    }
    0
}

#[raw_tracepoint(tracepoint = "sched_switch")]
fn on_switch(context: RawTracePointContext) -> u32 {
    if let Some(Followed { blocked, .. }) = followed(context.arg(2))
        && blocked.come_back(now())
        && blocked.weight != 0
    {
        ring::send_or_count(blocked, size_of::<Blocked>(), false);
    }
    leave(&context);
    0
}

#[inline(always)]
fn leave(context: &RawTracePointContext) -> Option<()> {
    let (key, task): (u64, _) = (context.arg(1), task::current());
    let state: u32 = task.read(config!(layout.task_state));
    if state & TASK_DEAD != 0 {
        let blocked = &mut followed(key)?.blocked;
        // Its last switch has been sent already, if that was walked.
        (blocked.kind, blocked.weight) = (kind::THREAD_EXIT.into(), 0);
        ring::send_or_count(blocked, size_of::<Blocked>(), false);
        return THREADS.remove(key).ok();
    }
    // SAFETY: the helper takes no arguments.
    let cpu = unsafe { generated::bpf_get_smp_processor_id() };
    let ids = Ids::current();
    (*FOLLOWING.get(cpu)? != 0 && ids.tid != 0 && marks::allow(ids)).then_some(())?;
    (config!(filter_by_cgroup) == 0 || cgroup::is_wanted(&cgroup::ids(task)) != Some(false))
        .then_some(())?;

    let (time, counters) = (now(), record::counters()?);
    let Some(thread) = followed(key).or_else(|| follow(key, time)) else {
        counters.unfollowed += 1;
        return None;
    };
    let is_preempted = state == 0 || context.arg::<u64>(0) as u8 != 0;
    let index = opaque(if is_preempted { place::PREEMPTED } else { find_place(thread, task) })
        % place::COUNT;
    let pace = &mut thread.paces[index];
    // The first at a place is always walked, so that the place's time has a stack to go to.
    let is_first = pace.count == 0;
    let mut weight = draw(pace, time, FREE_FOR_A_PLACE);
    if weight != 0 && !is_first {
        weight = weight.wrapping_mul(draw(on_this_cpu(&CPU_PACE)?, time, FREE_FOR_A_CPU));
    }
    let blocked = &mut thread.blocked;
    (blocked.tid, blocked.weight, blocked.place) = (ids.tid, weight, index as u32);
    blocked.times = [time, if is_preempted { time } else { 0 }, 0];
    (weight != 0).then_some(())?;

    // SAFETY: a reference is valid to write. An NMI must see this before the scratch memory changes.
    unsafe { core::ptr::write_volatile(&mut counters.is_busy, 1) };
    let cgroups = cgroup::ids(task);
    if cgroup::allow(&cgroups)
        && let Some(record) = record::begin(task, ids, &cgroups, time)
    {
        (record.header.flags, record.header.period, record.header.exact_address) =
            (flag::OFF_CPU, 0, 0);
        walk::add_stack(Typed(context.as_ptr().cast()), true, task, record);
        record::send(record, counters);
    }
    // SAFETY: as above.
    unsafe { core::ptr::write_volatile(&mut counters.is_busy, 0) };
    Some(())
}

#[inline(always)]
fn follow(key: u64, time: u64) -> Option<&'static mut Followed> {
    // The stack has no room for a value.
    let _ = THREADS.insert(key, EMPTY.get(0)?, BPF_NOEXIST.into());
    let thread = followed(key)?;
    (thread.blocked.kind, thread.blocked.serial) = (kind::BLOCKED.into(), time);
    Some(thread)
}

#[inline(always)]
fn find_place(thread: &mut Followed, task: Typed) -> usize {
    let registers = task::user_registers(task).map(arch::registers).unwrap_or_default();
    let hash = ((registers.pc ^ registers.sp.rotate_left(17)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        >> 32) as u32
        | 1;
    // Without branches, since the verifier would check the whole walk after each.
    let is_zero = |number: u32| opaque((number as usize).wrapping_sub(1)) >> 63;
    let (mut index, mut is_further) = (1, 1);
    for other in &thread.hashes[1..place::OTHERS] {
        is_further &= !(is_zero(*other) | is_zero(*other ^ hash));
        index += is_further;
    }
    thread.hashes[opaque(index) % place::COUNT] = hash;
    index
}

/// Counts a switch, and returns the inverse of its chance if it is drawn, or else 0.
#[inline(always)]
fn draw(pace: &mut Pace, time: u64, free: u32) -> u32 {
    let window = (time >> WINDOW_BITS) as u32;
    let count = if pace.since == window { pace.count } else { 0 };
    *pace = Pace { since: window, count: count + 1 };
    let odds = count / free + 1;
    // SAFETY: the helper takes no arguments.
    let is_drawn = unsafe { generated::bpf_get_prandom_u32() }.checked_rem(odds) == Some(0);
    if is_drawn { odds } else { 0 }
}
