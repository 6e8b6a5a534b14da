//! Reads the current task's user memory, and sends snapshots of its stack.

use aya_ebpf::helpers::generated;
use profiler_ebpf::abi::{NAME_BYTES, SNAPSHOT_PAGE_BYTES as PAGE, SnapshotPage, record_kind};
use profiler_ebpf::barrier;
use profiler_ebpf::unwind::{Memory, SampledRegisters};

use crate::kernel::ProbeReadPtr;
use crate::verifier::LoopBody;
use crate::{arch, ring};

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

    #[inline(always)]
    fn read_string(&mut self, address: u64, into: &mut [u8; NAME_BYTES]) -> Option<usize> {
        let into = into.as_mut_ptr().cast();
        // SAFETY: the helper checks the address, and writes at most `NAME_BYTES` bytes.
        let length =
            unsafe { generated::bpf_probe_read_user_str(into, NAME_BYTES as u32, address as _) };
        (length > 0).then_some(length as usize)
    }
}

/// A copy of one page of the user stack, so that one helper call serves many frames.
pub struct StackCache {
    pub pt_regs: ProbeReadPtr,
    page: SnapshotPage,
    /// The address at which the snapshot that is being sent ends.
    top: u64,
    pages_tried: u32,
}

impl StackCache {
    /// Empties the cache, for a walk of the task whose registers are at `pt_regs`.
    #[inline(always)]
    pub fn reset(&mut self, pt_regs: ProbeReadPtr) {
        (self.pt_regs, self.page.length) = (pt_regs, 0);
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

    /// Sends the stack from `sp` upwards. It stops at `top`, at the stack's last readable page, or
    /// at the limit on the size of a snapshot.
    #[inline(always)]
    pub fn send_snapshot(&mut self, sp: u64, top: u64) {
        (self.top, self.pages_tried) = (top, 0);
        // Each page starts where the previous one ends, so an empty one sets the starting point.
        (self.page.start, self.page.length) = (sp.wrapping_sub(LOOK_BACK_BYTES) & !7, 0);
        self.page.kind = record_kind::SNAPSHOT_PAGE.into();
        SendPages(self).repeat(INNER_PAGES + OUTER_PAGES);
    }
}

struct SendPages<'a>(&'a mut StackCache);

impl LoopBody for SendPages<'_> {
    #[inline(always)]
    fn iterate(&mut self) -> bool {
        let stack = &mut *self.0;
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

impl Memory for StackCache {
    #[inline(always)]
    fn read(&mut self, address: u64, into: &mut [u8]) -> Option<()> {
        UserMemory.read(address, into)
    }

    #[inline(always)]
    fn read_stack_word(&mut self, address: u64) -> Option<u64> {
        if address.wrapping_sub(self.page.start) >= self.page.length && !self.fill(address) {
            return None;
        }
        let index = barrier((address.wrapping_sub(self.page.start) / 8) as usize);
        Some(self.page.words[index % self.page.words.len()])
    }
}

impl SampledRegisters for StackCache {
    #[inline(always)]
    fn register(&mut self, index: u8) -> Option<u64> {
        let offset = u32::from(index) * 8;
        (offset < arch::REGISTER_BYTES).then(|| self.pt_regs.read(offset))
    }
}
