//! Tells a return address from any other word, by the code before it.

use super::{Isa, Memory};

/// Whether the instruction that ends at `address` may be a call.
#[inline(always)]
pub fn follows_call(isa: Isa, address: u64, memory: &mut impl Memory) -> bool {
    memory.read_value(address.wrapping_sub(8)).is_some_and(|code| ends_in_call(isa, code))
}

/// Returns the machine code that calls `rt_sigreturn`, to which a signal handler returns.
pub const fn sigreturn_trampoline(isa: Isa) -> &'static [u8] {
    match isa {
        Isa::Arm64 => &[0x68, 0x11, 0x80, 0xd2, 0x01, 0, 0, 0xd4],
        _ => &[0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05],
    }
}

#[inline(always)]
pub fn is_sigreturn_trampoline(isa: Isa, address: u64, memory: &mut impl Memory) -> bool {
    let start = sigreturn_trampoline(isa).first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
    memory.read_value(address) == start
}

/// Whether eight bytes of code may end with a call.
#[inline(always)]
pub fn ends_in_call(isa: Isa, code: u64) -> bool {
    if isa == Isa::Arm64 {
        // These are `bl`, and `blr` with or without authentication.
        let word = code >> 32;
        return (word >> 26 == 0x25)
            | (word & 0xffff_fc1f == 0xd63f_0000)
            | (word & 0xfeff_f800 == 0xd63f_0800);
    }
    // An indirect call has 0xff, and then a byte whose middle bits are 2 and whose other bits give its length. This
    // counts the forms that do not match, without a branch for the verifier to follow.
    let differs = |length: u32, mask: u64, kind: u64| {
        let wrong = ((code >> (64 - 8 * length)) & (mask << 8 | 0xff)) ^ (kind << 8 | 0xff);
        wrong.wrapping_add(0xffff) >> 16
    };
    let misses = differs(2, 0x38, 0x10)
        + differs(3, 0xf8, 0x50)
        + differs(3, 0xff, 0x14)
        + differs(4, 0xff, 0x54)
        + differs(6, 0xf8, 0x90)
        + differs(7, 0x7f, 0x14);
    ends_in_call_by_address(code) || crate::barrier(misses as usize) < 6
}

/// Whether eight bytes of x86-64 code end with a call whose target, or the place of that, is in the instruction.
#[inline(always)]
pub fn ends_in_call_by_address(code: u64) -> bool {
    ((code >> 24) as u8 == 0xe8) | ((code >> 16) as u16 == 0x15ff)
}

#[test]
fn every_form_of_call_is_known_and_jumps_are_not() {
    let ends = |isa, instruction: &[u8]| {
        let mut code = [0x90; 8];
        code[8 - instruction.len()..].copy_from_slice(instruction);
        ends_in_call(isa, u64::from_le_bytes(code))
    };
    let calls: [&[u8]; 10] = [
        &[0xe8, 1, 2, 3, 4],
        &[0xff, 0xd0],
        &[0x41, 0xff, 0x13],
        &[0xff, 0x50, 8],
        &[0xff, 0x14, 0xc2],
        &[0xff, 0x54, 0x24, 8],
        &[0xff, 0x15, 1, 2, 3, 4],
        &[0xff, 0x90, 1, 2, 3, 4],
        &[0xff, 0x14, 0xc5, 1, 2, 3, 4],
        &[0xff, 0x94, 0x24, 1, 2, 3, 4],
    ];
    assert!(calls.iter().all(|call| ends(Isa::X86_64, call)));
    let others: [&[u8]; 5] =
        [&[], &[0xc3], &[0xe9, 1, 2, 3, 4], &[0xff, 0xe0], &[0xff, 0x25, 1, 2, 3, 4]];
    assert!(!others.iter().any(|other| ends(Isa::X86_64, other)));
    // These are `bl`, `blr`, `blraaz` and `blrab`, and then `b`, `br` and `ret`.
    let words = [
        0x9400_0001u32,
        0xd63f_0020,
        0xd63f_083f,
        0xd73f_0c22,
        0x1400_0001,
        0xd61f_0020,
        0xd65f_03c0,
    ];
    assert_eq!(
        words.map(|word| ends(Isa::Arm64, &word.to_le_bytes())),
        [true, true, true, true, false, false, false]
    );
}
