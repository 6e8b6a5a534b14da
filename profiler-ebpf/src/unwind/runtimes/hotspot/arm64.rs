//! Recognizes the arm64 instructions with which HotSpot's code builds a frame, removes it, and calls.

use super::compiled::Built;
use crate::barrier;
use crate::unwind::Memory;
use crate::unwind::runtimes::Block;

/// The registers in which the interpreter has the method and the address of the bytecode.
pub(super) const METHOD: u8 = 12;
pub(super) const BYTECODE: u8 = 22;

pub(super) const RET: u32 = 0xd65f_03c0;
/// `mov x29, sp`.
pub(super) const SET_FP: u32 = 0x9100_03fd;
/// `stp x29, x30, [sp, #-16]!` and `ldp x29, x30, [sp], #16`.
const PUSH_RECORD: u32 = 0xa9bf_7bfd;
const POP_RECORD: u32 = 0xa8c1_7bfd;

/// These lack their offsets: `stp x29, x30, [sp, #N]`, the same `ldp`, `sub sp, sp, #N` and the same `add`.
const STORE_RECORD: u32 = 0xa900_7bfd;
const LOAD_RECORD: u32 = 0xa940_7bfd;
const LOWER_SP: u32 = 0xd100_03ff;
const RAISE_SP: u32 = 0x9100_03ff;
const WITHOUT_PAIR_OFFSET: u32 = 0xffc0_7fff;
const WITHOUT_IMMEDIATE: u32 = 0xff80_03ff;

/// No prologue or epilogue has more instructions than this between two that tell of the frame.
const LOOK_AHEAD: usize = 6;

/// Returns how much of its frame a method has at `pc`, from the next instruction that builds or removes a
/// frame. Returns `None` if there is none near. `prologue_left` is the number of bytes to the prologue's end.
#[inline(always)]
pub(super) fn built(pc: u64, prologue_left: u64, memory: &mut impl Memory) -> Option<Built> {
    let code: [u32; LOOK_AHEAD + 1] = memory.read_value(pc)?;
    for index in 0..LOOK_AHEAD {
        let (this, next) = (code[index], code[index + 1]);
        let is_in_prologue = 4 * (index as u64) < prologue_left;
        return Some(match this {
            RET => Built::Nothing,
            PUSH_RECORD if is_in_prologue => Built::Nothing,
            POP_RECORD => Built::Record,
            _ if is_in_prologue && this & WITHOUT_PAIR_OFFSET == STORE_RECORD => Built::Space,
            _ if is_in_prologue && this & WITHOUT_IMMEDIATE == LOWER_SP => {
                let is_first = next & WITHOUT_PAIR_OFFSET == STORE_RECORD;
                if is_first { Built::Nothing } else { Built::Record }
            }
            _ if this & WITHOUT_PAIR_OFFSET == LOAD_RECORD => Built::All,
            _ if this & WITHOUT_IMMEDIATE == RAISE_SP => {
                let before: u32 = memory.read_value(pc.wrapping_sub(4))?;
                let is_loaded = index == 0 && before & WITHOUT_PAIR_OFFSET == LOAD_RECORD;
                if is_loaded { Built::Space } else { Built::All }
            }
            // What follows a jump or a call is other code.
            _ if this & 0x7c00_0000 == 0x1400_0000 || this >> 24 == 0xd6 => return None,
            _ => continue,
        });
    }
    None
}

/// Returns how many bytes a method has pushed for the call of native code that returns to `pc`. It removes them
/// at once, by `add sp, sp, #16` or by a load of two registers.
#[inline(always)]
pub(super) fn pushed_around_call(pc: u64, memory: &mut impl Memory) -> u64 {
    let next: u32 = memory.read_value(pc).unwrap_or(0);
    if next == 0x9100_43ff || next & 0xffff_83e0 == 0xa8c1_03e0 { 16 } else { 0 }
}

/// Whether an adapter has copied the stack pointer to `register` shortly before `pc`.
#[inline(always)]
pub(super) fn has_set_sender_sp(
    pc: u64,
    register: u16,
    block: &mut Block,
    memory: &mut impl Memory,
) -> bool {
    const INSTRUCTIONS: u16 = 32;
    let is_copy = |block: &Block, index: usize| {
        block.at(4 * index as u16) as u32 == 0x9100_03e0 | u32::from(register)
    };
    block.load(memory, pc.wrapping_sub(4 * u64::from(INSTRUCTIONS)), 4 * INSTRUCTIONS).is_ok()
        && (0..barrier(INSTRUCTIONS.into())).any(|index| is_copy(block, index))
}

/// Returns the register from which an `and sp, xN, #-16` takes the stack pointer.
#[inline(always)]
pub(super) fn source_of_sp(instruction: u32) -> Option<u8> {
    (instruction & 0xffff_fc1f == 0x927c_ec1f).then_some((instruction >> 5) as u8 % 32)
}
