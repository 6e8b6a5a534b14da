//! Tracks interrupt handlers through their tracepoints. This times the handlers, and tells which one
//! a sample landed in even when the kernel's symbols are hidden.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::{Array, PerCpuArray, PerCpuHashMap};
use aya_ebpf::programs::RawTracePointContext;
use profiler_ebpf::abi::{HandlerTimes, SampleHeader, irq_kind, sample_flag};

use crate::filter::{self, cgroup};
use crate::kernel::{now, on_this_cpu};
use crate::task::{self, TaskIds};
use crate::verifier::read_once;

/// Hard interrupt handlers nest when one calls the handlers of the devices behind it.
const MAX_NESTING: usize = 4;

#[map]
static IRQ_STATE: PerCpuArray<IrqState> = PerCpuArray::with_max_entries(1, 0);

/// The totals of each handler, keyed as [`irq_kind`] describes.
#[map]
static HANDLERS: PerCpuHashMap<u32, HandlerTimes> = PerCpuHashMap::with_max_entries(1, 0);

/// The value is nonzero while sampling is on, so that times and samples cover the same interval.
#[map]
static TIMING: Array<u32> = Array::with_max_entries(1, 0);

/// The handlers that this CPU is in. A hard interrupt can land in the softirq programs, which is
/// safe because each kind of interrupt writes only its own fields.
struct IrqState {
    softirq: RunningHandler,
    hardirqs: [RunningHandler; MAX_NESTING],
    depth: usize,
    /// The total time in the hard interrupt handlers that have ended.
    hard_nanoseconds: u64,
}

#[derive(Clone, Copy)]
struct RunningHandler {
    /// The handler's key in [`HANDLERS`], or 0 if there is no handler or it is not to be timed.
    key: u32,
    /// When the handler started, on the clock of [`IrqState::self_time`].
    start: u64,
}

impl IrqState {
    /// Reads a clock that leaves out the time of the hard interrupt handlers that have ended.
    #[inline(always)]
    fn self_time(&self) -> u64 {
        if config!(time_interrupts) == 0 {
            return 0;
        }
        let hard = || read_once(&self.hard_nanoseconds);
        let (before, time) = (hard(), now());
        if hard() == before { time - before } else { now() - hard() }
    }

    #[inline(always)]
    fn enter(&self, kind: u32, number: u32) -> RunningHandler {
        RunningHandler { key: kind << irq_kind::SHIFT | number, start: self.self_time() }
    }

    /// Adds the handler's self time to its totals, and returns that time.
    #[inline(always)]
    fn leave(&self, handler: RunningHandler) -> u64 {
        let nanoseconds = self.self_time().saturating_sub(handler.start);
        if config!(time_interrupts) != 0 && handler.key != 0 && is_counted() {
            add_time(handler.key, nanoseconds);
        }
        nanoseconds
    }
}

/// Returns whether a sample taken now would be kept, and so whether a handler's time counts.
#[inline(always)]
fn is_counted() -> bool {
    TIMING.get(0).is_some_and(|on| *on != 0)
        && filter::pid::allows(TaskIds::current())
        && (config!(filter_by_cgroup) == 0
            || cgroup::is_wanted(&cgroup::ids(task::current())) == Some(true))
}

#[inline(always)]
fn add_time(key: u32, nanoseconds: u64) {
    let times = HANDLERS.get_ptr_mut(key).or_else(|| {
        // If the map is full, the lookup below fails, and this handler is not timed.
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

/// Keeps the interrupt that is taking this sample out of the handlers' times.
#[inline(always)]
pub fn exclude_sampling_interrupt() {
    if config!(time_interrupts) != 0
        && config!(samples_by_nmi) == 0
        && let Some(state) = on_this_cpu(&IRQ_STATE)
    {
        state.hardirqs.iter_mut().for_each(|handler| handler.key = 0);
    }
}

/// Records in a sample which interrupt handlers this CPU is in. A sample that a hard interrupt takes cannot see another.
#[inline(always)]
pub fn label_sample(header: &mut SampleHeader, sees_hardirqs: bool) {
    if config!(track_interrupts) != 0
        && let Some(state) = on_this_cpu(&IRQ_STATE)
    {
        header.softirq = if state.softirq.key == 0 { 0 } else { state.softirq.key as u8 + 1 };
        if sees_hardirqs && state.depth > 0 {
            header.flags |= sample_flag::IN_HARDIRQ;
        }
    }
}

/// Labels the sample of a tracepoint, which may be in any interrupt, or in the idle task.
#[inline(always)]
pub fn label_task_or_interrupt(header: &mut SampleHeader) {
    header.flags = if crate::task::is_idle() { sample_flag::IDLE } else { 0 };
    label_sample(header, true);
}

#[raw_tracepoint(tracepoint = "softirq_entry")]
fn softirq_entry(context: RawTracePointContext) -> u32 {
    if let Some(state) = on_this_cpu(&IRQ_STATE) {
        state.softirq = state.enter(irq_kind::SOFTIRQ, context.arg(0));
    }
    0
}

#[raw_tracepoint(tracepoint = "softirq_exit")]
fn softirq_exit(_: RawTracePointContext) -> u32 {
    if let Some(state) = on_this_cpu(&IRQ_STATE) {
        let handler = state.softirq;
        // SAFETY: a reference is valid to write. The write is volatile so that a sample
        // that interrupts the lines below sees that the handler has ended.
        unsafe { core::ptr::write_volatile(&mut state.softirq.key, 0) };
        state.leave(handler);
    }
    0
}

#[inline(always)]
fn hardirq_entry(kind: u32, number: u32) -> u32 {
    if let Some(state) = on_this_cpu(&IRQ_STATE) {
        state.hardirqs[state.depth % MAX_NESTING] = state.enter(kind, number);
        state.depth += 1;
    }
    0
}

#[raw_tracepoint(tracepoint = "irq_handler_entry")]
fn device_entry(context: RawTracePointContext) -> u32 {
    hardirq_entry(irq_kind::DEVICE, context.arg(0))
}

#[raw_tracepoint(tracepoint = "local_timer_entry")]
fn system_entry(context: RawTracePointContext) -> u32 {
    hardirq_entry(irq_kind::SYSTEM, context.arg(0))
}

/// Userspace attaches this program to the exit tracepoint of every kind of hard interrupt.
#[raw_tracepoint(tracepoint = "irq_handler_exit")]
fn hardirq_exit(_: RawTracePointContext) -> u32 {
    // The handler may have been entered before the tracepoints were attached.
    if let Some(state) = on_this_cpu(&IRQ_STATE).filter(|state| state.depth > 0) {
        state.depth -= 1;
        state.hard_nanoseconds += state.leave(state.hardirqs[state.depth % MAX_NESTING]);
    }
    0
}
