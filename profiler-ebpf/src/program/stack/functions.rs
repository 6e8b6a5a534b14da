//! Sends the memory that names a runtime's function, the first time that a sample has the function.
//! Whatever is not sent, userspace reads from the live process.

use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, PerCpuArray};
use bytemuck::Pod;
use profiler_ebpf::abi::{MAX_RUNTIMES, MAX_SPAN_BYTES, RuntimeMemoryRecord, Span, record_kind};
use profiler_ebpf::unwind::Memory;
use profiler_ebpf::unwind::runtimes::{LocateContext, Located, Walker};
use profiler_ebpf::{barrier, opaque_zero};

use super::memory::UserMemory;
use super::runtime::runtime_walk;
use crate::kernel::on_this_cpu;
use crate::ring;

/// This bounds the time of a sample whose functions are all new.
const MAX_FUNCTIONS_A_SAMPLE: u32 = 64;
const CACHE_BITS: u32 = 14;

/// A direct-mapped cache of hashes of the functions that have been sent.
#[map]
static SENT_FUNCTIONS: Array<u64> = Array::with_max_entries(1 << CACHE_BITS, 0);

#[map]
static SPAN_SENDER: PerCpuArray<SpanSender> = PerCpuArray::with_max_entries(1, 0);

struct SpanSender {
    /// How many functions the present sample has sent.
    functions: u32,
    record: RuntimeMemoryRecord,
}

#[inline(always)]
pub fn begin_sample() {
    if let Some(sender) = on_this_cpu(&SPAN_SENDER) {
        sender.functions = 0;
    }
}

/// The current task's memory, of which each piece that is read is also sent.
struct SentMemory;

impl Memory for SentMemory {
    #[inline(always)]
    fn read(&mut self, address: u64, into: &mut [u8]) -> Option<()> {
        send_piece(address, into.len() as u64);
        UserMemory.read(address, into)
    }

    #[inline(always)]
    fn read_value<T: Pod>(&mut self, address: u64) -> Option<T> {
        send_piece(address, size_of::<T>() as u64);
        UserMemory.read_value(address)
    }
}

/// Returns what [`Walker::locate`] needs for the frame that the last step added.
#[inline(always)]
pub fn last_frame() -> Option<LocateContext<'static>> {
    let walk = runtime_walk()?;
    let frame = walk.frames.get_mut(barrier((walk.state.frame_count as usize).wrapping_sub(1)))?;
    let instance = &walk.state.slots[barrier(frame.slot.into()) % MAX_RUNTIMES].instance;
    Some(LocateContext { instance, frame, block: &mut walk.block, spans: &mut walk.spans })
}

global_function! {
    /// Returns whether the function of the last frame is to be sent now.
    pub fn begin_function_if_new() -> bool {
        begin_function().is_some()
    }
}

#[inline(always)]
fn begin_function() -> Option<()> {
    let LocateContext { instance, frame, spans, .. } = last_frame()?;
    let hash = (frame.check ^ instance.sequence << 3).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let cached = SENT_FUNCTIONS.get_ptr_mut((hash >> (64 - CACHE_BITS)) as u32)?;
    // SAFETY: the pointer is to the map's value. If two CPUs race, a function is sent twice.
    if unsafe { cached.read_volatile() } == hash {
        return None;
    }
    let (sender, scratch) = (on_this_cpu(&SPAN_SENDER)?, super::scratch()?);
    if sender.functions >= MAX_FUNCTIONS_A_SAMPLE || !ring::has_room_for_snapshot(false) {
        scratch.is_urgent = true;
        return None;
    }
    sender.functions += 1;
    (sender.record.kind, sender.record.time) =
        (record_kind::RUNTIME_MEMORY.into(), scratch.record.header.time);
    spans.fill(Span::new(opaque_zero(), 0));
    // SAFETY: as above.
    unsafe { cached.write_volatile(hash) };
    Some(())
}

/// Returns whether all of the last frame's function has been located.
#[inline(always)]
pub fn locate<W: Walker>() -> bool {
    last_frame().and_then(|context| W::locate(context, &mut SentMemory)) == Some(Located::All)
}

global_function! {
    pub fn send_spans(is_all_located: u32) -> bool {
        let (Some(walk), Some(scratch)) = (runtime_walk(), super::scratch()) else { return false };
        // Userspace should read whatever is not sent before the function is freed.
        scratch.is_urgent |= is_all_located == 0;
        for span in &walk.spans {
            scratch.is_urgent |= !send_piece(span.start, span.bytes.into());
        }
        true
    }
}

global_function! {
    fn send_piece(start: u64, length: u64) -> bool {
        let Some(SpanSender { record, .. }) = on_this_cpu(&SPAN_SENDER) else { return false };
        let length = barrier(length as usize);
        if length == 0 || length > MAX_SPAN_BYTES {
            return length == 0;
        }
        record.start = start;
        UserMemory.read(start, &mut record.bytes[..length]).is_some()
            && ring::send(record, core::mem::offset_of!(RuntimeMemoryRecord, bytes) + length, false)
    }
}
