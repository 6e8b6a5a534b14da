//! Follows interrupt handlers by their tracepoints: to time them, and to tell whose a sample is
//! when its kernel frames have no names.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::{Array, PerCpuArray, PerCpuHashMap};
use aya_ebpf::programs::RawTracePointContext;
use profiler_ebpf::wire::{HandlerTimes, SampleHeader, flag, source};

use crate::kernel::{fresh, now, on_this_cpu};
use crate::task::{self, Ids};
use crate::{cgroup, marks};

/// A hard interrupt handler may run those of the devices behind it.
const MAX_NESTING: usize = 4;

#[map]
static OPEN: PerCpuArray<Open> = PerCpuArray::with_max_entries(1, 0);

#[map]
static HANDLERS: PerCpuHashMap<u32, HandlerTimes> = PerCpuHashMap::with_max_entries(1, 0);

/// Nonzero while sampling, so that times and samples cover the same stretch.
#[map]
static TIMING: Array<u32> = Array::with_max_entries(1, 0);

/// The handlers that this CPU is in. A hard interrupt can land in the softirq programs, which is
/// safe because each kind writes only its own fields.
struct Open {
    softirq: Entry,
    hardirqs: [Entry; MAX_NESTING],
    depth: usize,
    /// All time in hard interrupt handlers so far.
    hard_nanoseconds: u64,
}

#[derive(Clone, Copy)]
struct Entry {
    /// A key of [`HANDLERS`], or 0 for no handler or one that does not count.
    key: u32,
    /// On the clock of [`Open::own_time`].
    start: u64,
}

impl Open {
    /// A clock that does not count hard interrupt handlers that have ended.
    #[inline(always)]
    fn own_time(&self) -> u64 {
        if config!(time_interrupts) == 0 {
            return 0;
        }
        let hard = || fresh(&self.hard_nanoseconds);
        let (before, time) = (hard(), now());
        if hard() == before { time - before } else { now() - hard() }
    }

    #[inline(always)]
    fn enter(&self, kind: u32, number: u32) -> Entry {
        Entry { key: kind << source::SHIFT | number, start: self.own_time() }
    }

    /// Returns the handler's own time.
    #[inline(always)]
    fn leave(&self, entry: Entry) -> u64 {
        let nanoseconds = self.own_time().saturating_sub(entry.start);
        if config!(time_interrupts) != 0 && entry.key != 0 && counts() {
            add(entry.key, nanoseconds);
        }
        nanoseconds
    }
}

/// Whether a sample would be kept now.
#[inline(always)]
fn counts() -> bool {
    TIMING.get(0).is_some_and(|on| *on != 0)
        && marks::allow(Ids::current())
        && (config!(filter_by_cgroup) == 0
            || cgroup::is_wanted(&cgroup::ids(task::current())) == Some(true))
}

#[inline(always)]
fn add(key: u32, nanoseconds: u64) {
    let times = HANDLERS.get_ptr_mut(key).or_else(|| {
        let _ = HANDLERS.insert(key, HandlerTimes::default(), BPF_NOEXIST.into());
        HANDLERS.get_ptr_mut(key)
    });
    // SAFETY: the value is this CPU's, and a handler does not interrupt itself.
    if let Some(times) = times.map(|times| unsafe { &mut *times }) {
        times.count += 1;
        times.nanoseconds += nanoseconds;
        times.longest = times.longest.max(nanoseconds);
    }
}

/// Keeps the interrupt that took this sample out of the times.
#[inline(always)]
pub fn disown_sampler() {
    if config!(time_interrupts) != 0
        && config!(samples_by_nmi) == 0
        && let Some(open) = on_this_cpu(&OPEN)
    {
        open.hardirqs.iter_mut().for_each(|entry| entry.key = 0);
    }
}

#[inline(always)]
pub fn note_in(header: &mut SampleHeader) {
    if config!(follow_interrupts) != 0
        && let Some(open) = on_this_cpu(&OPEN)
    {
        header.softirq = if open.softirq.key == 0 { 0 } else { open.softirq.key as u8 + 1 };
        if config!(samples_by_nmi) != 0 && open.depth > 0 {
            header.flags |= flag::IN_HARDIRQ;
        }
    }
}

#[raw_tracepoint(tracepoint = "softirq_entry")]
fn softirq_entry(context: RawTracePointContext) -> u32 {
    if let Some(open) = on_this_cpu(&OPEN) {
        open.softirq = open.enter(source::SOFTIRQ, context.arg(0));
    }
    0
}

#[raw_tracepoint(tracepoint = "softirq_exit")]
fn softirq_exit(_: RawTracePointContext) -> u32 {
    if let Some(open) = on_this_cpu(&OPEN) {
        let entry = open.softirq;
        // SAFETY: a reference is valid to write. A sample must see the handler end before we go on.
        unsafe { core::ptr::write_volatile(&mut open.softirq.key, 0) };
        open.leave(entry);
    }
    0
}

#[inline(always)]
fn hardirq_entry(kind: u32, number: u32) -> u32 {
    if let Some(open) = on_this_cpu(&OPEN) {
        open.hardirqs[open.depth % MAX_NESTING] = open.enter(kind, number);
        open.depth += 1;
    }
    0
}

#[raw_tracepoint(tracepoint = "irq_handler_entry")]
fn device_entry(context: RawTracePointContext) -> u32 {
    hardirq_entry(source::DEVICE, context.arg(0))
}

#[raw_tracepoint(tracepoint = "local_timer_entry")]
fn system_entry(context: RawTracePointContext) -> u32 {
    hardirq_entry(source::SYSTEM, context.arg(0))
}

/// Serves every kind of hard interrupt.
#[raw_tracepoint(tracepoint = "irq_handler_exit")]
fn hardirq_exit(_: RawTracePointContext) -> u32 {
    // The handler may have been entered before the tracepoints were attached.
    if let Some(open) = on_this_cpu(&OPEN).filter(|open| open.depth > 0) {
        open.depth -= 1;
        open.hard_nanoseconds += open.leave(open.hardirqs[open.depth % MAX_NESTING]);
    }
    0
}
