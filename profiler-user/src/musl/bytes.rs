//! musl compares byte by byte, and on x86-64 starts each copy with instructions that take longer
//! than the short copies that we make. The linker prefers these to its own.

use std::arch::asm;
use std::arch::x86_64::__m128i as Block;

const BLOCK_BYTES: usize = size_of::<Block>();
/// From here on, the CPU's own loop is worth starting.
const LONG_BYTES: usize = 1024;

#[cfg_attr(target_env = "musl", unsafe(no_mangle))]
unsafe extern "C" fn memcpy(to: *mut u8, from: *const u8, count: usize) -> *mut u8 {
    // SAFETY: the caller promises more than this needs.
    unsafe { copy(to, from, count) };
    to
}

#[cfg_attr(target_env = "musl", unsafe(no_mangle))]
unsafe extern "C" fn memmove(to: *mut u8, from: *const u8, count: usize) -> *mut u8 {
    // SAFETY: the caller promises what this needs.
    unsafe { copy(to, from, count) };
    to
}

/// Both ranges must be valid. They may overlap.
#[inline(always)]
unsafe fn copy(to: *mut u8, from: *const u8, count: usize) {
    // SAFETY: each arm stays within `count` bytes, and reads a byte before it could overwrite it.
    unsafe {
        let read = |at| from.add(at).cast::<Block>().read_unaligned();
        let write = |at, block| to.add(at).cast::<Block>().write_unaligned(block);
        match count {
            0 => {}
            1 => to.write(from.read()),
            2..4 => copy_both_ends::<u16>(to, from, count),
            4..8 => copy_both_ends::<u32>(to, from, count),
            8..16 => copy_both_ends::<u64>(to, from, count),
            16..=32 => copy_both_ends::<Block>(to, from, count),
            _ if to.addr().wrapping_sub(from.addr()) < count => {
                let (first, mut at) = (read(0), count);
                while at > BLOCK_BYTES {
                    at = hidden(at - BLOCK_BYTES);
                    write(at, read(at));
                }
                write(0, first);
            }
            33..LONG_BYTES => {
                let (last, mut at) = (read(count - BLOCK_BYTES), 0);
                while at < count - BLOCK_BYTES {
                    write(at, read(at));
                    at = hidden(at + BLOCK_BYTES);
                }
                write(count - BLOCK_BYTES, last);
            }
            _ => asm!(
                "rep movsb",
                inout("rdi") to => _, inout("rsi") from => _, inout("rcx") count => _,
                options(nostack, preserves_flags),
            ),
        }
    }
}

/// The same for a `count` of one to two `T`s.
#[inline(always)]
unsafe fn copy_both_ends<T: Copy>(to: *mut u8, from: *const u8, count: usize) {
    let last = count - size_of::<T>();
    // SAFETY: both `T`s are within the ranges.
    unsafe {
        let ends = (from.cast::<T>().read_unaligned(), from.add(last).cast::<T>().read_unaligned());
        to.cast::<T>().write_unaligned(ends.0);
        to.add(last).cast::<T>().write_unaligned(ends.1);
    }
}

/// Keeps the compiler from seeing that a loop is a copy, for which it would call the function itself.
#[inline(always)]
fn hidden(mut index: usize) -> usize {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(reg) index, options(nomem, nostack, preserves_flags)) };
    index
}

#[cfg_attr(target_env = "musl", unsafe(no_mangle))]
unsafe extern "C" fn memcmp(a: *const u8, b: *const u8, count: usize) -> i32 {
    // SAFETY: the caller promises `count` bytes at each, and the loops stay within them.
    unsafe {
        let word = |bytes: *const u8, at| bytes.add(at).cast::<u64>().read_unaligned().to_be();
        let mut at = 0;
        while at + 8 <= count {
            if word(a, at) != word(b, at) {
                return word(a, at).cmp(&word(b, at)) as i32;
            }
            at += 8;
        }
        let mut differences = (at..count).map(|at| i32::from(*a.add(at)) - i32::from(*b.add(at)));
        differences.find(|it| *it != 0).unwrap_or(0)
    }
}

#[test]
fn copies_of_every_length_and_overlap_change_only_their_own_bytes() {
    const MARGIN: usize = 1100;
    let before = Vec::from_iter((0..4 * MARGIN).map(|at| (at % 251) as u8));
    for count in (0..100).chain(LONG_BYTES - 2..LONG_BYTES + 2) {
        for to in (MARGIN - 40..MARGIN + 40).chain([0, 2 * MARGIN]) {
            let (mut bytes, function) = (before.clone(), [memmove, memcpy][usize::from(to == 0)]);
            let start = bytes.as_mut_ptr();
            // SAFETY: both ranges are within `bytes`, and apart for `memcpy`.
            unsafe { assert_eq!(function(start.add(to), start.add(MARGIN), count), start.add(to)) };
            let source = |at| if (to..to + count).contains(&at) { at + MARGIN - to } else { at };
            assert!((0..bytes.len()).all(|at| bytes[at] == before[source(at)]), "{count} to {to}");
        }
    }
}

#[test]
fn the_first_byte_that_differs_decides() {
    for (count, at) in (0..40).flat_map(|count| (0..39).map(move |at| (count, at))) {
        let (mut low, mut high) = ([7u8; 40], [7u8; 40]);
        (high[at], low[at + 1]) = (200, 255);
        // SAFETY: `count` is less than their length.
        let order = |a: &[u8], b: &[u8]| unsafe { memcmp(a.as_ptr(), b.as_ptr(), count) }.signum();
        let expected = i32::from(at < count);
        assert_eq!([order(&high, &low), order(&low, &high)], [expected, -expected]);
    }
}
