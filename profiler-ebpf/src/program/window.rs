//! Reads a user stack a page at a time, so that one read serves many frames.

use aya_ebpf::helpers::generated;
use profiler_ebpf::unwind::Thread;
use profiler_ebpf::wire::{STACK_PART_BYTES, StackPart, kind};

use crate::kernel::{Loop, Untyped, opaque};
use crate::{arch, ring};

/// A frame's saved registers lie a little below its return address, and a function that has popped
/// them is still said to have them below the stack pointer.
const LOOK_BACK_BYTES: u64 = 128;

/// A top that is further away than this is not that of the stack that we are on.
const MAX_STACK_BYTES: u64 = 8 << 20;

/// Of a larger stack, the innermost and the outermost 64 KiB are sent. What is between them is
/// often one frame's buffer: rustc has one of 540 KB.
const INNER_PARTS: u32 = 17;
const OUTER_PARTS: u32 = 17;

pub struct Window {
    /// The task's `pt_regs`.
    pub saved: Untyped,
    part: StackPart,
    /// Where sending stops.
    top: u64,
    parts_tried: u32,
}

impl Window {
    #[inline(always)]
    pub fn open(&mut self, saved: Untyped) {
        (self.saved, self.part.length) = (saved, 0);
    }

    /// Copies the rest of the page at `address`, and returns whether it could be read.
    #[inline(never)]
    fn fill(&mut self, address: u64) -> bool {
        let start = address.saturating_sub(LOOK_BACK_BYTES).max(address & !(STACK_PART_BYTES - 1));
        let length = STACK_PART_BYTES - (opaque(start as usize) as u64 & (STACK_PART_BYTES - 1));
        let into = self.part.words.as_mut_ptr().cast();
        // SAFETY: the helper checks the address, and `length` is at most the window's size.
        let read = unsafe { generated::bpf_probe_read_user(into, length as u32, start as _) } == 0;
        (self.part.start, self.part.length) = (start, if read { length } else { 0 });
        read
    }

    /// Sends the stack from `sp` up to `top`, its last page or the limit.
    #[inline(always)]
    pub fn send_from(&mut self, sp: u64, top: u64) {
        (self.top, self.parts_tried) = (top, 0);
        // The next part starts where this one ends.
        (self.part.start, self.part.length) = (sp.wrapping_sub(LOOK_BACK_BYTES) & !7, 0);
        self.part.kind = kind::STACK.into();
        Sending(self).repeat(INNER_PARTS + OUTER_PARTS);
    }
}

struct Sending<'a>(&'a mut Window);

impl Loop for Sending<'_> {
    #[inline(always)]
    fn round(&mut self) -> bool {
        let (window, unused) = (&mut *self.0, STACK_PART_BYTES as usize);
        let (mut next, is_first) =
            (window.part.start + window.part.length, window.parts_tried == 0);
        if window.parts_tried == INNER_PARTS {
            if window.top.wrapping_sub(next) >= MAX_STACK_BYTES {
                return false;
            }
            let outer = window.top.saturating_sub(u64::from(OUTER_PARTS - 1) * STACK_PART_BYTES);
            next = next.max(outer & !(STACK_PART_BYTES - 1));
        }
        window.parts_tried += 1;
        if !window.fill(next) {
            // There may be no page yet just below the stack pointer, or within a large frame.
            (window.part.start, window.part.length) = (next | (STACK_PART_BYTES - 1), 1);
            return is_first || window.top.wrapping_sub(next) < MAX_STACK_BYTES;
        }
        let left = window.top.saturating_sub(window.part.start).saturating_add(8) & !7;
        let bytes = size_of::<StackPart>() - unused + window.part.length.min(left) as usize;
        if !ring::has_room_for_stack(left <= STACK_PART_BYTES) {
            ring::count_lost_record();
            return false;
        }
        ring::send_or_count(&window.part, bytes, false) && left > window.part.length
    }
}

impl Thread for Window {
    #[inline(always)]
    fn word(&mut self, address: u64) -> Option<u64> {
        if address.wrapping_sub(self.part.start) >= self.part.length && !self.fill(address) {
            return None;
        }
        let index = opaque((address.wrapping_sub(self.part.start) / 8) as usize);
        Some(self.part.words[index % self.part.words.len()])
    }

    #[inline(always)]
    fn register(&mut self, index: u8) -> Option<u64> {
        let offset = u32::from(index) * 8;
        (offset < arch::SAVED_BYTES).then(|| self.saved.read(offset))
    }
}
