//! Recognizes the x86-64 instructions with which HotSpot's code builds a frame, removes it, and calls.

use super::compiled::Built;
use crate::unwind::Memory;
use crate::unwind::runtimes::Block;
use crate::unwind::runtimes::machine_code::{Pattern, SEARCHED_BYTES, find_first};

/// The indexes of registers in `pt_regs`.
pub(super) const RAX: u8 = 10;
pub(super) const RBX: u8 = 5;
pub(super) const R13: u8 = 2;

pub(super) const PUSH_RBP: u8 = 0x55;
pub(super) const POP_R13: [u8; 2] = [0x41, 0x5d];
const POP_RBP: u8 = 0x5d;
const RET: u8 = 0xc3;
/// The entry barrier is all that follows the building of the frame in a prologue, and is no longer than this.
const MAX_BARRIER_BYTES: u64 = 32;

/// Returns how much of its frame a method has at `pc`, or `None` if that is not an instruction of a prologue
/// or an epilogue. `prologue_left` is the number of bytes from there to the end of the prologue.
#[inline(always)]
pub(super) fn built(pc: u64, prologue_left: u64, memory: &mut impl Memory) -> Option<Built> {
    let [a, b, c, last, code @ ..]: [u8; 20] = memory.read_value(pc.wrapping_sub(4))?;
    let is_before_ret = |distance: usize| (code[distance] == RET).then_some(Built::Nothing);
    match code {
        [PUSH_RBP | RET, ..] => Some(Built::Nothing),
        // These are `mov %rsp, %rbp` and `pop %rbp`.
        [0x48, 0x8b, 0xec, ..] if last == PUSH_RBP => Some(Built::Record),
        [POP_RBP, ..] => Some(Built::Record),
        // This is `sub $N, %rsp`, which may follow the push or the move.
        [0x48, 0x81 | 0x83, 0xec, ..] if prologue_left != 0 => {
            let is_pushed = last == PUSH_RBP || [a, b, c, last] == [PUSH_RBP, 0x48, 0x8b, 0xec];
            Some(if is_pushed { Built::Record } else { Built::Nothing })
        }
        // These are `mov %rbp, N(%rsp)`, and the store that touches the stack's guard page.
        [0x48, 0x89, 0x6c | 0xac, 0x24, ..] if prologue_left != 0 => Some(Built::Space),
        [0x89, 0x84, 0x24, ..] if prologue_left != 0 => Some(Built::Nothing),
        _ if prologue_left > MAX_BARRIER_BYTES => Some(Built::Nothing),
        // Between `pop %rbp` and `ret`, a method polls for a safepoint. From JDK 16 it compares and jumps.
        [0x49, 0x3b, 0xa7, ..] => is_before_ret(13),
        [0x49, 0x3b, 0x67, ..] => is_before_ret(10),
        [0x0f, 0x85 | 0x87, ..] => is_before_ret(6),
        // Before that it reads a page, whose address it may load first.
        [0x85, 0x05, ..] => is_before_ret(6),
        [0x41, 0x85, 0x02, ..] => is_before_ret(3),
        [0x4d, 0x8b, 0x97, _, _, _, _, 0x41, 0x85, ..] => is_before_ret(10),
        [0x49, 0xba, _, _, _, _, _, _, _, _, 0x41, 0x85, ..] => is_before_ret(13),
        // The wrapper of a native method checks for an exception after `leave`.
        [0x49, 0x81 | 0x83, 0x7f, ..] if last == 0xc9 => Some(Built::Nothing),
        // A method that rethrows jumps away after `add $N, %rsp; pop %rbp`.
        [0xe9, ..] if [a, b, last] == [0x83, 0xc4, POP_RBP] => Some(Built::Nothing),
        _ => None,
    }
}

/// Returns how many bytes a slow path, such as that of a collector's barrier, has put below the method's frame at
/// `pc`. If it has any, the next instruction that moves the stack pointer is an `add` outside an epilogue.
#[inline(always)]
pub(super) fn spilled(pc: u64, block: &mut Block, memory: &mut impl Memory) -> Option<u64> {
    // This finds `add`, `sub` and `and` of a constant and `%rsp`.
    let next = find_first(pc, [Pattern([0x48, 0x83, 0xec], [0, 0x02, 0x28])], block, memory)?;
    match memory.read_value::<[u8; 8]>(next)? {
        [_, 0x83, 0xc4, bytes, after, ..] if after != POP_RBP => Some(bytes.into()),
        [_, 0x81, 0xc4, low, high, 0, 0, after] if after != POP_RBP => {
            Some(u16::from_le_bytes([low, high]).into())
        }
        _ => None,
    }
}

/// Whether an adapter has run its `mov %rsp, %r13` or `lea 8(%rsp), %r13` shortly before `pc`.
#[inline(always)]
pub(super) fn has_set_sender_sp(pc: u64, block: &mut Block, memory: &mut impl Memory) -> bool {
    let start = pc.wrapping_sub(SEARCHED_BYTES + 2);
    find_first(start, [Pattern([0x4c, 0x8f, 0xec], [0, 0x06, 0x80])], block, memory).is_some()
}

/// Returns the target of the call that ends at `address`, if its instructions have the target.
#[inline(always)]
pub(super) fn call_target(address: u64, memory: &mut impl Memory) -> Option<u64> {
    let [before, last]: [u64; 2] = memory.read_value(address.wrapping_sub(16))?;
    // The second form is `movabs $TARGET, %r10; call *%r10`.
    if (before >> 24) as u16 == 0xba49 && last >> 40 == 0xd2_ff41 {
        return Some(before >> 40 | last << 24);
    }
    ((last >> 24) as u8 == 0xe8).then(|| address.wrapping_add_signed(last as i64 >> 32))
}

/// Whether the instruction that ends at `address` may be a call through a register or through memory.
#[inline(always)]
pub(super) fn follows_indirect_call(address: u64, memory: &mut impl Memory) -> bool {
    matches!(
        memory.read_value::<[u8; 6]>(address.wrapping_sub(6)),
        Some([.., 0xff, 0x10..=0x17 | 0xd0..=0xd7] | [.., 0xff, 0x50..=0x57, _] | [0xff, 0x15, ..])
    )
}
