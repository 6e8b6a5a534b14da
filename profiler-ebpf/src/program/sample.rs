//! The program that runs on each perf event: filter, fill in one record, send it.

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::perf_event;
use aya_ebpf::programs::PerfEventContext;
use aya_log_ebpf::{debug, warn};
use profiler_ebpf::wire::{Counters, flag};

use crate::kernel::{Typed, now};
use crate::task::{self, Ids};
use crate::{arch, cgroup, interrupts, marks, record, walk};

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
    let counters = record::counters()?;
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
    let record = record::begin(task, ids, &cgroups, now())?;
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
    walk::add_stack(event, precise || !arch::in_user_mode(event), task, record);
    record::send(record, counters);
    Some(())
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
