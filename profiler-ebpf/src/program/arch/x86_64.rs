use profiler_ebpf::unwind::{Isa, Registers};

use super::{SavedRegisters, Words};
use crate::kernel::ContextPtr;

// Offsets in `struct pt_regs`, which are part of the kernel's ABI.
const BP: u32 = 4 * 8;
const BX: u32 = 5 * 8;
pub const RESULT: u32 = 10 * 8;
const DX: u32 = 12 * 8;
const SI: u32 = 13 * 8;
pub const FIRST_ARGUMENT: u32 = 14 * 8;
pub const SYSTEM_CALL_NUMBER: u32 = 15 * 8;
pub const PC: u32 = 16 * 8;
const CS: u32 = 17 * 8;
pub const SP: u32 = 19 * 8;
/// How many bytes at the start of `pt_regs` a walk reads.
pub const REGISTER_BYTES: u32 = 21 * 8;
/// The offset of the period in `struct bpf_perf_event_data`, where it follows the registers.
pub const PERIOD: u32 = 21 * 8;

const USER32_CS: u16 = 0x23;

/// The bytes of the instruction `syscall`.
pub const SYSTEM_CALL: [u8; 2] = [0x0f, 0x05];

/// The number of the `futex` system call.
pub const FUTEX: u32 = 202;

pub const NATIVE: Isa = Isa::X86_64;
/// The instruction set of a 32-bit task, if its stack can be walked.
pub const COMPAT: Option<Isa> = Some(Isa::X86);

#[inline(always)]
pub fn in_user_mode(event: ContextPtr) -> bool {
    event.read::<u64>(CS) & 3 != 0
}

#[inline(always)]
pub fn is_in_system_call(pt_regs: &SavedRegisters) -> bool {
    pt_regs.word(SYSTEM_CALL_NUMBER) as i64 >= 0
}

#[inline(always)]
pub fn is_32_bit(pt_regs: &SavedRegisters) -> bool {
    pt_regs.word(CS) as u16 == USER32_CS
}

#[inline(always)]
pub fn registers(pt_regs: &SavedRegisters) -> Registers {
    Registers {
        pc: pt_regs.word(PC),
        sp: pt_regs.word(SP),
        fp: pt_regs.word(BP),
        extra: pt_regs.word(BX),
        flags: Registers::AT_SAMPLE,
    }
}

/// Whether the kernel emulates a `ret` that has a uprobe, and need not single-step it.
pub const EMULATES_RETURNS: bool = false;
/// The byte of a breakpoint, if the program counter is past it when it traps.
pub const BREAKPOINT: Option<u8> = Some(0xcc);

/// Returns the first arguments of the function that a uprobe is at the start of.
#[inline(always)]
pub fn arguments(registers: ContextPtr) -> [u64; 3] {
    [registers.read(FIRST_ARGUMENT), registers.read(SI), registers.read(DX)]
}

#[inline(always)]
pub fn link_register(_: ContextPtr) -> Option<u64> {
    None
}
