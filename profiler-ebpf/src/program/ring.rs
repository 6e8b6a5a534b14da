//! The way out: one ring for each CPU, since in an NMI a ring that is contended drops the record.

use core::ffi::c_void;

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::btf_maps::{ArrayOfMaps, RingBuf};
use aya_ebpf::helpers::generated;
use aya_ebpf::macros::btf_map;

/// Userspace sets the length and makes the rings. The inner size here is only the template's, and
/// is a whole page at every page size.
#[btf_map]
static RINGS: ArrayOfMaps<RingBuf<u64, 65536>, 1> = ArrayOfMaps::new();

/// This CPU's ring, and how many of its bytes are unread.
#[inline(always)]
fn own() -> Option<(*mut c_void, u64)> {
    // SAFETY: the helper takes no arguments.
    let ring = RINGS.get(unsafe { generated::bpf_get_smp_processor_id() })?;
    let ring = (&raw const *ring).cast_mut().cast();
    // SAFETY: `ring` is a ring buffer map.
    Some((ring, unsafe { generated::bpf_ringbuf_query(ring, BPF_RB_AVAIL_DATA.into()) }))
}

/// Stacks may fill three quarters of the ring, and the ends of stacks a little more, so that large
/// ones do not crowd out small ones. The rest is kept for samples.
#[inline(always)]
pub fn has_room_for_stack(is_small: bool) -> bool {
    let sixteenths = if is_small { 15 } else { 12 };
    own().is_some_and(|(_, unread)| 4 * unread < sixteenths * u64::from(config!(wake_bytes)))
}

/// Sends the first `bytes` of `record`, and returns whether there was room. Unless it is
/// `urgent`, userspace sleeps on until the ring is filling.
#[inline(always)]
pub fn send<T>(record: &T, bytes: usize, urgent: bool) -> bool {
    let Some((ring, unread)) = own() else { return false };
    let bytes = crate::kernel::opaque(bytes);
    if bytes > size_of::<T>() {
        return false;
    }
    let wake = urgent || unread + bytes as u64 >= u64::from(config!(wake_bytes));
    let flags = if wake { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP };
    let record = (&raw const *record).cast_mut().cast();
    // SAFETY: `bytes` is within the record.
    unsafe { generated::bpf_ringbuf_output(ring, record, bytes as u64, flags.into()) == 0 }
}

/// As [`send`], for every record but a sample, whose loss has a counter of its own.
#[inline(always)]
pub fn send_or_count<T>(record: &T, bytes: usize, urgent: bool) -> bool {
    let is_sent = send(record, bytes, urgent);
    if !is_sent {
        count_lost_record();
    }
    is_sent
}

#[inline(always)]
pub fn count_lost_record() {
    if let Some(counters) = crate::record::counters() {
        counters.lost_records += 1;
    }
}
