//! Sends the labels of a sample's thread, in a process for which userspace has said where they are.

use aya_ebpf::macros::map;
use aya_ebpf::maps::HashMap;
use profiler_ebpf::abi::{
    Label, LabelSources, LabelsHeader, MAX_LABELS, go_label_form, record_kind,
};
use profiler_ebpf::barrier;
use profiler_ebpf::unwind::labels::{LabelSlots, read_trace_context};
use profiler_ebpf::unwind::{Isa, Memory};

use super::{Scratch, UserMemory, scratch};
use crate::kernel::GROWING_MAP;
use crate::verifier::no_unroll;
use crate::{arch, ring, task};

/// Go keeps the present `g` in this register of arm64.
const ARM64_GOROUTINE: usize = 28;

/// Userspace sets the capacity.
#[map]
static LABEL_SOURCES: HashMap<u32, LabelSources> = HashMap::with_max_entries(1, GROWING_MAP);

/// All but `slots` is the record.
#[repr(C)]
pub struct Labels {
    header: LabelsHeader,
    labels: [Label; MAX_LABELS],
    slots: LabelSlots,
}

global_function! {
    pub fn send_labels() -> bool {
        let Some(Scratch { record, snapshot, labels, .. }) = scratch() else { return false };
        // SAFETY: any bytes do, if userspace replaces the value meanwhile.
        let Some(sources) = (unsafe { LABEL_SOURCES.get(record.header.pid) }) else { return false };
        if sources.process_key != snapshot.generation.process_key {
            return false;
        }
        let (header, thread_pointer) = (&mut labels.header, task::thread_pointer(task::current()));
        (header.kind, header.count, header.time) = (record_kind::LABELS, 0, record.header.time);
        let has_trace = sources.has_trace_context != 0
            && read_trace_context(&sources.trace_context, thread_pointer, &mut header.trace, &mut UserMemory).is_some();
        header.trace.valid = has_trace.into();
        if sources.go.form != go_label_form::NONE {
            let present = match arch::NATIVE {
                Isa::Arm64 => Some(snapshot.pt_regs[ARM64_GOROUTINE]),
                _ => UserMemory.read_value(thread_pointer.wrapping_add(sources.go.goroutine)),
            };
            if let Some(slots) = present.and_then(|present| LabelSlots::find(&sources.go, present, &mut UserMemory)) {
                labels.slots = slots;
                read_labels();
            }
        }
        let count = usize::from(labels.header.count);
        (count > 0 || labels.header.trace.valid != 0)
            && ring::send_or_count(labels, size_of::<LabelsHeader>() + count * size_of::<Label>(), false)
    }
}

global_function! {
    fn read_labels() -> bool {
        no_unroll(MAX_LABELS).all(|slot| read_label(slot as u32))
    }
}

global_function! {
    /// Returns whether there may be more.
    fn read_label(slot: u32) -> bool {
        let Some(Scratch { labels: Labels { header, labels, slots }, .. }) = scratch() else { return false };
        let Some(label) = labels.get_mut(barrier(header.count.into())).filter(|_| slot < slots.count) else {
            return false;
        };
        if slots.read(slot.into(), label, &mut UserMemory).is_some() {
            header.count += 1;
        }
        true
    }
}
