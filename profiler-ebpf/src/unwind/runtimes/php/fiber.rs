//! Crosses from the native stack of a fiber to that of the code that started or resumed it.

use super::{Call, Layout, range};
use crate::abi::RuntimeInstance;
use crate::unwind::runtimes::RuntimeStep;
use crate::unwind::{Isa, Memory, Registers};

/// The offsets at which `jump_fcontext` may have saved the return address on x86-64, where `rbx` and
/// `rbp` are just before it. The offset depends on PHP's version and on its use of shadow stacks.
const X86_64_RETURN_OFFSETS: [u64; 3] = [0x38, 0x40, 0x48];
/// The offset at which `jump_fcontext` saves `x29`, `x30` and the return address on arm64, and the
/// size of all that it saves.
const ARM64_FRAME_RECORD: u64 = 0x90;
const ARM64_CONTEXT_BYTES: u64 = 0xb0;

/// `resumer` is the frame of the call to `Fiber::start` or `Fiber::resume`. If its registers cannot be
/// found, the native walk goes on by itself, and fails.
#[inline(always)]
pub(super) fn step_to_resumer(
    isa: Isa,
    instance: &RuntimeInstance,
    resumer: u64,
    registers: &mut Registers,
    memory: &mut impl Memory,
) -> RuntimeStep {
    let Some(saved) = saved_registers(isa, instance, resumer, memory) else {
        return RuntimeStep::HandBack;
    };
    *registers = saved;
    RuntimeStep::Caller
}

#[inline(always)]
fn saved_registers(
    isa: Isa,
    instance: &RuntimeInstance,
    resumer: u64,
    memory: &mut impl Memory,
) -> Option<Registers> {
    let fiber: u64 =
        memory.read_value(resumer.wrapping_add(core::mem::offset_of!(Call, this) as u64))?;
    let context =
        memory.read_value(fiber.wrapping_add(instance.layout::<Layout>().fiber_caller.into()))?;
    // A context starts with the stack pointer at which its registers are saved.
    let start: u64 = memory.read_value(context)?;
    let is_in_switch = |pc| instance.range_holds(range::FIBER_SWITCH as usize, pc);
    if isa == Isa::Arm64 {
        let [fp, extra, pc] = memory.read_value(start.wrapping_add(ARM64_FRAME_RECORD))?;
        let sp = start.wrapping_add(ARM64_CONTEXT_BYTES);
        return is_in_switch(pc).then_some(Registers { pc, sp, fp, extra, flags: 0 });
    }
    for offset in X86_64_RETURN_OFFSETS {
        let [extra, fp, pc] = memory.read_value(start.wrapping_add(offset - 16))?;
        if is_in_switch(pc) {
            return Some(Registers { pc, sp: start.wrapping_add(offset + 8), fp, extra, flags: 0 });
        }
    }
    None
}
