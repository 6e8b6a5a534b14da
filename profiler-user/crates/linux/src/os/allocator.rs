//! The allocator of the static binary.
//!
//! musl's own spends most of its time giving small blocks back to the kernel. dlmalloc is fast, but gives back only the top of
//! its heap, so a long-lived process would stay as large as it has ever been. Each therefore gets the blocks that suit it.

use std::alloc::{GlobalAlloc, Layout, System};

use dlmalloc::GlobalDlmalloc;

/// musl gives a block of this size a mapping of its own, which grows without a copy and is unmapped when it is freed.
const LARGE_BYTES: usize = 256 << 10;

pub struct Allocator;

/// Evaluates `$call` with the allocator that has the blocks of this size.
macro_rules! by_size {
    ($size:expr, $($call:tt)*) => {
        if $size < LARGE_BYTES { GlobalDlmalloc.$($call)* } else { System.$($call)* }
    };
}

// SAFETY: a block's size says which allocator it came from, and every call about the block goes to that one.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's duties are the same for both allocators.
        unsafe { by_size!(layout.size(), alloc(layout)) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe { by_size!(layout.size(), alloc_zeroed(layout)) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { by_size!(layout.size(), dealloc(block, layout)) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: the caller ensures that the new size is valid with this alignment, and two live blocks do not overlap.
        unsafe {
            if (layout.size() < LARGE_BYTES) == (new_size < LARGE_BYTES) {
                return by_size!(new_size, realloc(block, layout, new_size));
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(new_size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, layout.size().min(new_size));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}

#[test]
fn a_block_keeps_its_bytes_as_it_moves_between_the_allocators() {
    let layout = |size| Layout::from_size_align(size, 64).unwrap();
    // SAFETY: each call is given the block's present layout, and only its first 100 bytes are used.
    unsafe {
        let (mut block, mut size) = (Allocator.alloc(layout(100)), 100);
        block.write_bytes(7, size);
        for new_size in [LARGE_BYTES - 1, LARGE_BYTES, 9 * LARGE_BYTES, 200, 100] {
            (block, size) = (Allocator.realloc(block, layout(size), new_size), new_size);
            assert_eq!(
                (std::slice::from_raw_parts(block, 100), block.addr() % 64),
                (&[7; 100][..], 0)
            );
        }
        Allocator.dealloc(block, layout(size));
    }
}
