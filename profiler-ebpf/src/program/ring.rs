//! Sends records to userspace. Each CPU has its own ring buffer, because in an NMI the kernel drops a
//! record if another CPU holds the lock of the ring.

use core::ffi::c_void;

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::btf_maps::{ArrayOfMaps, RingBuf};
use aya_ebpf::helpers::generated;
use aya_ebpf::macros::btf_map;
use profiler_ebpf::barrier;

/// Userspace sets the length of this map and makes the rings. The size given here is only that of the
/// template for the inner maps, and is a whole number of pages at every page size.
#[btf_map]
static RINGS: ArrayOfMaps<RingBuf<u64, 65536>, 1> = ArrayOfMaps::new();

/// Returns this CPU's ring, and how many of its bytes are unread.
#[inline(always)]
fn this_cpus_ring() -> Option<(*mut c_void, u64)> {
    // SAFETY: the helper takes no arguments.
    let ring = RINGS.get(unsafe { generated::bpf_get_smp_processor_id() })?;
    let ring = (&raw const *ring).cast_mut().cast();
    // SAFETY: `ring` is a ring buffer map.
    Some((ring, unsafe { generated::bpf_ringbuf_query(ring, BPF_RB_AVAIL_DATA.into()) }))
}

/// Stack snapshots may fill three quarters of the ring, and the rest is kept for samples. The last page
/// of a snapshot may fill a little more, so that large snapshots do not crowd out small ones.
#[inline(always)]
pub fn has_room_for_snapshot(is_last_page: bool) -> bool {
    let sixteenths = if is_last_page { 15 } else { 12 };
    this_cpus_ring()
        .is_some_and(|(_, unread)| 4 * unread < sixteenths * u64::from(config!(wakeup_bytes)))
}

/// Sends the first `bytes` of `record`, and returns whether there was room. Userspace is woken
/// only if the record is `urgent` or the ring is a quarter full.
#[inline(always)]
pub fn send<T>(record: &T, bytes: usize, urgent: bool) -> bool {
    let Some((ring, unread)) = this_cpus_ring() else { return false };
    let bytes = barrier(bytes);
    if bytes > size_of::<T>() {
        return false;
    }
    let wake = urgent || unread + bytes as u64 >= u64::from(config!(wakeup_bytes));
    let flags = if wake { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP };
    let record = (&raw const *record).cast_mut().cast();
    // SAFETY: `bytes` is within the record.
    unsafe { generated::bpf_ringbuf_output(ring, record, bytes as u64, flags.into()) == 0 }
}

/// Like [`send`], and counts a record that finds no room. Samples do not use this, because their
/// losses have a counter of their own.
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
