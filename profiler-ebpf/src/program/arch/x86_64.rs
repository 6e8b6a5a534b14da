use profiler_ebpf::unwind::{Isa, Registers};

use crate::kernel::Typed;

// Offsets in `struct pt_regs`, which are ABI.
const BP: u32 = 4 * 8;
const BX: u32 = 5 * 8;
const ORIGINAL_AX: u32 = 15 * 8;
pub const PC: u32 = 16 * 8;
const CS: u32 = 17 * 8;
const SP: u32 = 19 * 8;
/// How much of it holds general registers.
pub const SAVED_BYTES: u32 = 21 * 8;
/// In `struct bpf_perf_event_data`, the period follows the registers.
pub const PERIOD: u32 = 21 * 8;

const USER32_CS: u16 = 0x23;

/// `syscall`
pub const SYSTEM_CALL: [u8; 2] = [0x0f, 0x05];

pub const NATIVE: Isa = Isa::X86_64;
/// What a 32-bit task's stack is walked as, if it can be.
pub const COMPAT: Option<Isa> = Some(Isa::X86);

#[inline(always)]
pub fn in_user_mode(event: Typed) -> bool {
    event.read::<u64>(CS) & 3 != 0
}

#[inline(always)]
pub fn is_in_system_call(saved: Typed) -> bool {
    saved.read::<i64>(ORIGINAL_AX) >= 0
}

#[inline(always)]
pub fn is_32_bit(saved: Typed) -> bool {
    saved.read::<u16>(CS) == USER32_CS
}

#[inline(always)]
pub fn registers(saved: Typed) -> Registers {
    Registers {
        pc: saved.read(PC),
        sp: saved.read(SP),
        fp: saved.read(BP),
        extra: saved.read(BX),
        flags: Registers::SAMPLED | Registers::INTERRUPTED,
    }
}
