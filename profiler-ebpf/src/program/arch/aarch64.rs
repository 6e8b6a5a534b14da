use profiler_ebpf::unwind::{Isa, Registers};

use crate::kernel::Typed;

// Offsets in `struct user_pt_regs`, which are ABI.
const X29: u32 = 29 * 8;
const X30: u32 = 30 * 8;
const SP: u32 = 31 * 8;
pub const PC: u32 = 32 * 8;
const PSTATE: u32 = 33 * 8;
/// How much of it holds general registers.
pub const SAVED_BYTES: u32 = 32 * 8;
/// In `struct bpf_perf_event_data`, the period follows the registers.
pub const PERIOD: u32 = 34 * 8;
/// In the kernel's own `struct pt_regs`, this follows them and the first argument.
const SYSTEM_CALL_NUMBER: u32 = 35 * 8;

const PSTATE_LEVEL: u64 = 0xf;
const PSTATE_32_BIT: u64 = 0x10;

/// `svc 0`
pub const SYSTEM_CALL: [u8; 4] = [0x01, 0, 0, 0xd4];

pub const NATIVE: Isa = Isa::Arm64;
/// What a 32-bit task's stack is walked as, if it can be. 32-bit Arm has no one frame layout.
pub const COMPAT: Option<Isa> = None;

#[inline(always)]
pub fn in_user_mode(event: Typed) -> bool {
    event.read::<u64>(PSTATE) & PSTATE_LEVEL == 0
}

#[inline(always)]
pub fn is_in_system_call(saved: Typed) -> bool {
    saved.read::<i32>(SYSTEM_CALL_NUMBER) >= 0
}

#[inline(always)]
pub fn is_32_bit(saved: Typed) -> bool {
    saved.read::<u64>(PSTATE) & PSTATE_32_BIT != 0
}

#[inline(always)]
pub fn registers(saved: Typed) -> Registers {
    Registers {
        pc: saved.read(PC),
        sp: saved.read(SP),
        fp: saved.read(X29),
        extra: saved.read(X30),
        flags: Registers::SAMPLED | Registers::INTERRUPTED,
    }
}
