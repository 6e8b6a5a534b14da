//! Reads the labels of what a thread is doing: its goroutine's pprof labels, and its OpenTelemetry trace context.

use bytemuck::{Pod, Zeroable};

use super::{Memory, VariablePath};
use crate::abi::{GoLabels, Label, MAX_LABELS, TraceContext, go_label_form};
use crate::barrier;

/// The offset of `m` in Go's struct `g`.
const THREAD_OF_GOROUTINE: u64 = 48;
/// `curg` is at this offset of Go's struct `m` from Go 1.25 on, and in the next word before that.
const GOROUTINE_OF_THREAD: u64 = 184;
/// A bucket of a map has a byte of each slot's hash, then the keys, then the values, and a pointer.
const BUCKET_SLOTS: u64 = 8;
const STRING_BYTES: u64 = 16;
const BUCKET_BYTES: u64 = BUCKET_SLOTS * (1 + 2 * STRING_BYTES) + 8;
/// A lower hash byte marks a slot that is empty.
const MIN_HASH_BYTE: u8 = 5;

/// Fills in `context` if the thread has a valid one.
#[inline(always)]
pub fn read_trace_context(
    variable: &VariablePath,
    thread_pointer: u64,
    context: &mut TraceContext,
    memory: &mut impl Memory,
) -> Option<()> {
    let variable = variable.address(0, thread_pointer, memory).ok()??;
    let record: u64 = memory.read_value(variable).filter(|record| *record != 0)?;
    memory.read(record, bytemuck::bytes_of_mut(context))?;
    (context.valid == 1).then_some(())
}

/// The slots that hold one goroutine's labels.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct LabelSlots {
    start: u64,
    pub count: u32,
    form: u32,
}

impl LabelSlots {
    /// `present` is the thread's present `g`. While the runtime or C code works for a goroutine, that is
    /// another than the goroutine's own.
    #[inline(always)]
    pub fn find(go: &GoLabels, present: u64, memory: &mut impl Memory) -> Option<Self> {
        let thread: u64 = memory.read_value(present.wrapping_add(THREAD_OF_GOROUTINE))?;
        let [newer, older]: [u64; 2] =
            memory.read_value(thread.wrapping_add(GOROUTINE_OF_THREAD))?;
        // The other of the two words is null or a function, and does not point back to the thread.
        let goroutine = if older != 0 { older } else { newer };
        if goroutine != present
            && memory.read_value(goroutine.wrapping_add(THREAD_OF_GOROUTINE)) != Some(thread)
        {
            return None;
        }
        let labels: u64 =
            memory.read_value(goroutine.wrapping_add(go.offset.into())).filter(|at| *at != 0)?;
        let (start, count) = if go.form == go_label_form::MAP {
            let map: u64 = memory.read_value(labels)?;
            let [_, sizes, buckets]: [u64; 3] = memory.read_value(map)?;
            let has_one_bucket = sizes >> 8 & 0xff == 0;
            (buckets, if has_one_bucket { BUCKET_SLOTS } else { MAX_LABELS as u64 })
        } else {
            let [start, length]: [u64; 2] = memory.read_value(labels)?;
            (start, length.min(MAX_LABELS as u64))
        };
        Some(Self { start, count: count as u32, form: go.form })
    }

    /// Returns `None` for a slot that is empty or cannot be read.
    #[inline(always)]
    pub fn read(&self, slot: u64, label: &mut Label, memory: &mut impl Memory) -> Option<()> {
        let (key, to_value) = if self.form == go_label_form::MAP {
            let (bucket, index) =
                (self.start.wrapping_add(slot / BUCKET_SLOTS * BUCKET_BYTES), slot % BUCKET_SLOTS);
            memory
                .read_value(bucket.wrapping_add(index))
                .filter(|hash: &u8| *hash >= MIN_HASH_BYTE)?;
            (bucket.wrapping_add(BUCKET_SLOTS + index * STRING_BYTES), BUCKET_SLOTS * STRING_BYTES)
        } else {
            (self.start.wrapping_add(slot * 2 * STRING_BYTES), STRING_BYTES)
        };
        label.key_length = read_string(key, &mut label.key, memory)?;
        label.value_length = read_string(key.wrapping_add(to_value), &mut label.value, memory)?;
        Some(())
    }
}

/// Copies the start of the Go string whose header is at `address`, and returns its whole length.
#[inline(always)]
fn read_string<const ROOM: usize>(
    address: u64,
    into: &mut [u8; ROOM],
    memory: &mut impl Memory,
) -> Option<u64> {
    let [start, length]: [u64; 2] = memory.read_value(address)?;
    let bytes = barrier((length as usize).min(ROOM));
    memory.read(start, into.get_mut(..bytes)?)?;
    Some(length)
}
