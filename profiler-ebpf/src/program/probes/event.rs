//! Samples of the tracepoint or the uprobe that `-e` names.

use aya_ebpf::EbpfContext;
use aya_ebpf::programs::RawTracePointContext;

use crate::kernel::{ContextPtr, now};
use crate::stack::runtime::Runtimes;
use crate::{filter, record, stack};

/// The position of `SampleType::Cpu` in the list of sample types. Its unit is that of the event.
const SAMPLE_TYPE: u32 = 0;

sampling_probe!(sample_kernel_event, TRACE_EVENT_RUNTIMES);
sampling_probe!(sample_user_event, TRACE_EVENT_RUNTIMES);
sampling_probe!(sample_uprobe, UPROBE_RUNTIMES);

use sample_user_event as sample_uprobe;

#[inline(always)]
fn sample_kernel_event<const MAY_LOG: bool>(context: &RawTracePointContext, runtimes: Runtimes) {
    take_sample::<MAY_LOG>(ContextPtr(context.as_ptr()), runtimes, true);
}

#[inline(always)]
fn sample_user_event<const MAY_LOG: bool>(context: &RawTracePointContext, runtimes: Runtimes) {
    take_sample::<MAY_LOG>(ContextPtr(context.as_ptr()), runtimes, false);
}

#[inline(always)]
fn take_sample<const MAY_LOG: bool>(
    context: ContextPtr,
    runtimes: Runtimes,
    in_kernel: bool,
) -> Option<()> {
    let counters = record::counters().filter(|_| filter::may_allow_current())?;
    counters.hits_since_sample += 1;
    if counters.hits_since_sample < config!(period) {
        return None;
    }
    counters.hits_since_sample = 0;
    counters.runs += 1;
    record::with_scratch(
        counters,
        #[inline(always)]
        |_| {
            let Some(record) = record::begin_if_wanted(now()) else { return };
            (record.header.sample_type, record.header.value) = (SAMPLE_TYPE, config!(period));
            if in_kernel {
                super::irq::label_task_or_interrupt(&mut record.header);
                stack::walk_kernel(context, record);
            }
            stack::walk_user_and_send::<MAY_LOG>(context, runtimes);
        },
    );
    Some(())
}
