use profiler_ebpf::unwind::{Isa, Registers};

use super::{SavedRegisters, Words};
use crate::kernel::ContextPtr;

// Offsets in `struct user_pt_regs`, which are part of the kernel's ABI.
pub const RESULT: u32 = 0;
const X29: u32 = 29 * 8;
const X30: u32 = 30 * 8;
pub const SP: u32 = 31 * 8;
pub const PC: u32 = 32 * 8;
const PSTATE: u32 = 33 * 8;
/// How many bytes at the start of `pt_regs` a walk reads.
pub const REGISTER_BYTES: u32 = 36 * 8;
/// The offset of the period in `struct bpf_perf_event_data`, where it follows the registers.
pub const PERIOD: u32 = 34 * 8;
/// The offsets of `orig_x0` and `syscallno` in the kernel's `struct pt_regs`, after the user registers.
pub const FIRST_ARGUMENT: u32 = 34 * 8;
pub const SYSTEM_CALL_NUMBER: u32 = 35 * 8;

const PSTATE_LEVEL: u64 = 0xf;
const PSTATE_32_BIT: u64 = 0x10;

/// The bytes of the instruction `svc 0`.
pub const SYSTEM_CALL: [u8; 4] = [0x01, 0, 0, 0xd4];

/// The number of the `futex` system call.
pub const FUTEX: u32 = 98;

pub const NATIVE: Isa = Isa::Arm64;
/// The instruction set of a 32-bit task, if its stack can be walked. 32-bit Arm has no single frame layout.
pub const COMPAT: Option<Isa> = None;

#[inline(always)]
pub fn in_user_mode(event: ContextPtr) -> bool {
    event.read::<u64>(PSTATE) & PSTATE_LEVEL == 0
}

#[inline(always)]
pub fn is_in_system_call(pt_regs: &SavedRegisters) -> bool {
    pt_regs.word(SYSTEM_CALL_NUMBER) as i32 >= 0
}

#[inline(always)]
pub fn is_32_bit(pt_regs: &SavedRegisters) -> bool {
    pt_regs.word(PSTATE) & PSTATE_32_BIT != 0
}

#[inline(always)]
pub fn registers(pt_regs: &SavedRegisters) -> Registers {
    Registers {
        pc: pt_regs.word(PC),
        sp: pt_regs.word(SP),
        fp: pt_regs.word(X29),
        extra: pt_regs.word(X30),
        flags: Registers::AT_SAMPLE,
    }
}

/// Whether the kernel emulates a `ret` that has a uprobe, and need not single-step it.
pub const EMULATES_RETURNS: bool = true;
/// The byte of a breakpoint, if the program counter is past it when it traps.
pub const BREAKPOINT: Option<u8> = None;

/// Returns the first arguments of the function that a uprobe is at the start of.
#[inline(always)]
pub fn arguments(registers: ContextPtr) -> [u64; 3] {
    [registers.read(0), registers.read(8), registers.read(16)]
}

#[inline(always)]
pub fn link_register(registers: ContextPtr) -> Option<u64> {
    Some(registers.read(X30))
}
