//! Reads the current task's user memory, and sends snapshots of its stack.

use core::mem::MaybeUninit;

use aya_ebpf::helpers::generated;
use bytemuck::Pod;
use profiler_ebpf::abi::{SNAPSHOT_PAGE_BYTES as PAGE, SnapshotPage, record_kind};
use profiler_ebpf::barrier;
use profiler_ebpf::unwind::Memory;

use crate::ring;

/// A read of the stack starts this far below the wanted address. A frame's saved registers lie a
/// little below its return address, and after a function has popped them, its unwind table may
/// still place them below the stack pointer.
const LOOK_BACK_BYTES: u64 = 128;

/// A stack top that is further away than this belongs to some other stack.
const MAX_STACK_BYTES: u64 = 8 << 20;

/// The snapshot of a large stack has its innermost 64 KiB and its outermost 64 KiB. What lies between
/// them is often a buffer in a single frame: rustc has one of 540 KB.
const INNER_PAGES: u32 = 17;
const OUTER_PAGES: u32 = 17;

/// The memory of the current task. Each read calls a helper.
pub struct UserMemory;

impl Memory for UserMemory {
    #[inline(always)]
    fn read(&mut self, address: u64, into: &mut [u8]) -> Option<()> {
        let (length, into) = (into.len() as u32, into.as_mut_ptr().cast());
        // SAFETY: the helper checks the address, and writes `length` bytes.
        (unsafe { generated::bpf_probe_read_user(into, length, address as _) } == 0).then_some(())
    }

    /// This does not clear the value first, which the compiler would do one byte at a time.
    #[inline(always)]
    fn read_value<T: Pod>(&mut self, address: u64) -> Option<T> {
        let mut value = MaybeUninit::<T>::uninit();
        let (into, length) = (value.as_mut_ptr().cast(), size_of::<T>() as u32);
        // SAFETY: the helper checks the address, and writes all of the value if it returns zero.
        unsafe {
            (generated::bpf_probe_read_user(into, length, address as _) == 0)
                .then(|| value.assume_init())
        }
    }
}

/// A copy of one page of the user stack, so that one helper call serves many frames.
pub struct StackCache {
    page: SnapshotPage,
    /// The address at which the snapshot that is being sent ends.
    top: u64,
    pages_tried: u32,
}

impl StackCache {
    #[inline(always)]
    pub fn clear(&mut self) {
        self.page.length = 0;
    }

    /// Reads the word at an address that is a multiple of eight.
    #[inline(always)]
    pub fn read_word(&mut self, address: u64) -> Option<u64> {
        if address.wrapping_sub(self.page.start) >= self.page.length && !self.fill(address) {
            return None;
        }
        let index = barrier((address.wrapping_sub(self.page.start) / 8) as usize);
        Some(self.page.words[index % self.page.words.len()])
    }

    /// Copies the rest of the page at `address`, and returns whether it could be read.
    #[inline(never)]
    fn fill(&mut self, address: u64) -> bool {
        let start = address.saturating_sub(LOOK_BACK_BYTES).max(address & !(PAGE - 1));
        let length = PAGE - (barrier(start as usize) as u64 & (PAGE - 1));
        let into = self.page.words.as_mut_ptr().cast();
        // SAFETY: the helper checks the address, and `length` is at most the size of the page.
        let read = unsafe { generated::bpf_probe_read_user(into, length as u32, start as _) } == 0;
        (self.page.start, self.page.length) = (start, if read { length } else { 0 });
        read
    }

    /// Has [`send_stack`] send the stack from `sp` upwards. That stops at `top`, at the stack's last
    /// readable page, or at the limit on the size of a snapshot.
    #[inline(always)]
    pub fn begin_snapshot(&mut self, sp: u64, top: u64) {
        (self.top, self.pages_tried) = (top, 0);
        // Each page starts where the previous one ends, so an empty one sets the starting point.
        (self.page.start, self.page.length) = (sp.wrapping_sub(LOOK_BACK_BYTES) & !7, 0);
        self.page.kind = record_kind::SNAPSHOT_PAGE.into();
    }
}

bounded_loop!(pub fn send_stack(), send_stack_pages: 6 squared times send_stack_page);

global_function! {
    fn send_stack_page() -> bool {
        let Some(super::Scratch { stack, .. }) = super::scratch() else { return false };
        if stack.pages_tried == INNER_PAGES + OUTER_PAGES {
            return false;
        }
        let (mut next, is_first) = (stack.page.start + stack.page.length, stack.pages_tried == 0);
        if stack.pages_tried == INNER_PAGES {
            if stack.top.wrapping_sub(next) >= MAX_STACK_BYTES {
                return false;
            }
            let outer = stack.top.saturating_sub(u64::from(OUTER_PAGES - 1) * PAGE);
            next = next.max(outer & !(PAGE - 1));
        }
        stack.pages_tried += 1;
        if !stack.fill(next) {
            // The page is skipped, since one just below the stack pointer or within a large frame
            // may never have been touched.
            (stack.page.start, stack.page.length) = (next | (PAGE - 1), 1);
            return is_first || stack.top.wrapping_sub(next) < MAX_STACK_BYTES;
        }
        let left = stack.top.saturating_sub(stack.page.start).saturating_add(8) & !7;
        let bytes =
            core::mem::offset_of!(SnapshotPage, words) + stack.page.length.min(left) as usize;
        if !ring::has_room_for_snapshot(left <= PAGE) {
            ring::count_lost_record();
            return false;
        }
        ring::send_or_count(&stack.page, bytes, false) && left > stack.page.length
    }
}
