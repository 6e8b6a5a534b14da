//! CPU samples. This probe runs each time that a perf event overflows.

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::perf_event;
use aya_ebpf::programs::PerfEventContext;
use profiler_ebpf::abi::{is_at_kernel_boundary, sample_flag};
use profiler_ebpf::unwind::Memory;

use super::irq;
use crate::filter::{self, cgroup};
use crate::kernel::{ContextPtr, now};
use crate::stack::runtime::{PERF_EVENT_RUNTIMES, Runtimes};
use crate::task::{self, TaskIds};
use crate::{arch, log, record, stack};

/// The position of `SampleType::Cpu` in the list of sample types.
const SAMPLE_TYPE: u32 = 0;

#[perf_event]
fn sample(context: PerfEventContext) -> u32 {
    take_sample::<false>(&context, Runtimes::OnDemand(&PERF_EVENT_RUNTIMES));
    // Returning zero tells perf not to write a sample of its own.
    0
}

/// The entry point for `-v`. See [`log`] for why it is separate.
#[perf_event]
fn sample_and_log(context: PerfEventContext) -> u32 {
    take_sample::<true>(&context, Runtimes::OnDemand(&PERF_EVENT_RUNTIMES));
    0
}

/// The entry point for a kernel without tail calls.
#[cfg(feature = "compat")]
#[perf_event]
fn sample_with_runtimes(context: PerfEventContext) -> u32 {
    take_sample::<true>(&context, Runtimes::Linked);
    0
}

#[inline(always)]
fn take_sample<const MAY_LOG: bool>(context: &PerfEventContext, runtimes: Runtimes) -> Option<()> {
    let event = ContextPtr(context.as_ptr());
    let period: u64 = event.read(arch::PERIOD);
    let counters = record::counters()?;
    counters.runs += 1;
    counters.periods += period;
    irq::exclude_sampling_interrupt();

    let ids = TaskIds::current();
    // While another probe is walking a stack, a sample would measure only bpfprof's own work.
    if record::has_interrupted_probe(counters) || !filter::pid::allows(ids) {
        return None;
    } else if counters.is_busy != 0 {
        counters.dropped += 1;
        return None;
    }
    let (task, in_kernel) = (task::current(), !arch::in_user_mode(event));
    if config!(offsets.task_uprobe_state) != 0 && is_in_uprobe(in_kernel) {
        return None;
    }
    let cgroups = cgroup::ids(task);
    if !cgroup::allows(&cgroups) {
        return None;
    }

    if MAY_LOG && config!(logs) != 0 {
        log::ring_state(counters, ids.pid);
    }
    let record = record::begin(task, ids, &cgroups, now())?;
    let header = &mut record.header;
    (header.sample_type, header.value) = (SAMPLE_TYPE, period);
    header.flags = if task::is_idle() { sample_flag::IDLE } else { 0 };
    irq::label_sample(header, config!(samples_by_nmi) != 0);
    // With `precise_ip`, the event's registers are those of the exact instruction. The stack belongs to
    // the interrupt that came a little later, when the CPU may have entered or left the kernel.
    let precise = config!(precise) != 0;
    if precise {
        header.exact_address = event.read(arch::PC);
    }
    // The kernel declines to give a stack while it runs a guest.
    let is_declined = (precise || in_kernel) && stack::walk_kernel(event, record) == Some(0);
    if is_declined && in_kernel {
        record.header.flags |= sample_flag::IN_GUEST;
    }
    if config!(samples_by_nmi) != 0
        && in_kernel
        && let Some(pt_regs) = task::user_registers(task)
        && is_at_kernel_boundary(record.header.kernel_frames, event.read(arch::SP), pt_regs.0)
    {
        record.header.flags |= sample_flag::AT_KERNEL_BOUNDARY;
    }
    stack::walk_user_and_send::<MAY_LOG>(event, runtimes);
    Some(())
}

/// Whether the kernel is handling a uprobe of the current task, whose program counter is then not that of its own code.
#[inline(always)]
fn is_in_uprobe(in_kernel: bool) -> bool {
    let state = task::current_for_probe_read().follow(config!(offsets.task_uprobe_state));
    if state.0 == 0 {
        return false;
    }
    let is_at_breakpoint = |breakpoint: u8| {
        let pc: u64 = task::user_registers(task::current())?.read(arch::PC);
        let [before, at]: [u8; 2] = stack::UserMemory.read_value(pc.wrapping_sub(1))?;
        (before == breakpoint || at == breakpoint).then_some(())
    };
    state.follow(config!(offsets.uprobe_being_stepped)).0 != 0
        || in_kernel
            && config!(kernel_walker) == 0
            && arch::BREAKPOINT.and_then(is_at_breakpoint).is_some()
}
