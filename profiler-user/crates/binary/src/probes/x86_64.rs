//! Which x86-64 instructions make cheap uprobes. The kernel emulates a few, and single-steps the rest, which takes a second
//! trap. In a virtual machine, that trap is the hypervisor's, and a hit costs up to ten times as much.

use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, OpAccess,
    Register,
};

const ARGUMENTS: [Register; 3] = [Register::RDI, Register::RSI, Register::RDX];
const MAX_SKIPPED_INSTRUCTIONS: usize = 16;

fn decoder(code: &[u8], address: u64) -> Decoder<'_> {
    Decoder::with_ip(
        64,
        &code[..code.len().min(16 * MAX_SKIPPED_INSTRUCTIONS)],
        address,
        DecoderOptions::NONE,
    )
}

/// The kernel emulates calls too. A breakpoint on one would hide it from the unwinder's check of a return address.
fn can_be_emulated(instruction: &Instruction) -> bool {
    instruction.code() == Code::Push_r64
        || instruction.is_jcc_short_or_near()
        || instruction.is_jmp_short_or_near()
}

pub fn is_emulated(code: &[u8]) -> bool {
    can_be_emulated(&decoder(code, 0).decode())
}

/// Returns the distance to the first emulated instruction, unless one before it changes the first `arguments`, or with
/// `needs_stack` the stack pointer.
pub fn first_emulated(code: &[u8], arguments: usize, needs_stack: bool) -> Option<u64> {
    let mut effects = InstructionInfoFactory::new();
    let is_needed = |register: Register| {
        ARGUMENTS[..arguments].contains(&register) || needs_stack && register == Register::RSP
    };
    for instruction in decoder(code, 0).into_iter().take(MAX_SKIPPED_INSTRUCTIONS) {
        if can_be_emulated(&instruction) {
            return Some(instruction.ip());
        }
        let mut written = effects
            .info(&instruction)
            .used_registers()
            .iter()
            .filter(|used| !matches!(used.access(), OpAccess::Read | OpAccess::CondRead));
        if instruction.flow_control() != FlowControl::Next
            || written.any(|used| is_needed(used.register().full_register()))
        {
            break;
        }
    }
    None
}

/// Returns the address of the slot that an indirect jump takes its target from.
pub fn slot_of_jump(code: &[u8], address: u64) -> Option<u64> {
    Some(decoder(code, address).decode())
        .filter(Instruction::is_ip_rel_memory_operand)
        .map(|jump| jump.ip_rel_memory_address())
}

#[test]
fn a_probe_moves_only_past_instructions_that_keep_what_it_reads() {
    let (endbr64, push_rbx, je) = (&[0xf3, 0x0f, 0x1e, 0xfa][..], &[0x53][..], &[0x74, 0x10][..]);
    let (clear_esi, sub_rsp, ret) = (&[0x31, 0xf6][..], &[0x48, 0x83, 0xec, 0x18][..], &[0xc3][..]);
    assert_eq!(first_emulated(&[endbr64, push_rbx].concat(), 3, true), Some(4));
    assert_eq!(
        [1, 2].map(|arguments| first_emulated(&[clear_esi, je].concat(), arguments, true)),
        [Some(2), None]
    );
    assert_eq!(
        [false, true].map(|needs_stack| first_emulated(&[sub_rsp, je].concat(), 1, needs_stack)),
        [Some(4), None]
    );
    assert_eq!(first_emulated(&[ret, push_rbx].concat(), 0, false), None);
}
