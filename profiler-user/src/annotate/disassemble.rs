//! Disassembles machine code, and finds where each instruction passes control to.

use iced_x86::{FlowControl, Formatter, Mnemonic};
use yaxpeax_arch::{Decoder, U8Reader};
use yaxpeax_arm::armv8::a64::InstDecoder;

#[derive(Clone, Copy, PartialEq)]
pub enum InstructionSet {
    X86 { bits: u32 },
    Arm64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BranchTarget {
    Direct(u64),
    /// The target is the pointer that is stored at this address.
    Slot(u64),
    Computed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flow {
    Next,
    Call(BranchTarget),
    Jump(BranchTarget),
    /// A conditional jump.
    Branch(u64),
    Return,
    SystemCall,
}

#[derive(Debug, PartialEq)]
pub struct Instruction {
    pub address: u64,
    pub text: String,
    pub flow: Flow,
}

impl Instruction {
    pub fn target(&self) -> Option<u64> {
        match self.flow {
            Flow::Call(BranchTarget::Direct(to))
            | Flow::Jump(BranchTarget::Direct(to))
            | Flow::Branch(to) => Some(to),
            _ => None,
        }
    }
}

pub fn all(isa: InstructionSet, code: &[u8], address: u64) -> Vec<Instruction> {
    match isa {
        InstructionSet::X86 { bits } => x86(bits, code, address),
        InstructionSet::Arm64 => (0..)
            .zip(code.as_chunks().0)
            .map(|(index, word)| arm64(*word, address.wrapping_add(4 * index)))
            .collect(),
    }
}

fn x86(bits: u32, code: &[u8], address: u64) -> Vec<Instruction> {
    let mut formatter = iced_x86::GasFormatter::new();
    let options = formatter.options_mut();
    options.set_uppercase_hex(false);
    options.set_branch_leading_zeros(false);
    let convert = |decoded: iced_x86::Instruction| {
        let indirect = if decoded.is_ip_rel_memory_operand() {
            BranchTarget::Slot(decoded.ip_rel_memory_address())
        } else {
            BranchTarget::Computed
        };
        let flow = match decoded.flow_control() {
            _ if matches!(
                decoded.mnemonic(),
                Mnemonic::Syscall | Mnemonic::Sysenter | Mnemonic::Int
            ) =>
            {
                Flow::SystemCall
            }
            FlowControl::Call => Flow::Call(BranchTarget::Direct(decoded.near_branch_target())),
            FlowControl::IndirectCall => Flow::Call(indirect),
            FlowControl::UnconditionalBranch => {
                Flow::Jump(BranchTarget::Direct(decoded.near_branch_target()))
            }
            FlowControl::IndirectBranch => Flow::Jump(indirect),
            FlowControl::ConditionalBranch => Flow::Branch(decoded.near_branch_target()),
            FlowControl::Return => Flow::Return,
            _ => Flow::Next,
        };
        let mut text = String::new();
        formatter.format(&decoded, &mut text);
        Instruction { address: decoded.ip(), text, flow }
    };
    iced_x86::Decoder::with_ip(bits, code, address, iced_x86::DecoderOptions::NONE)
        .into_iter()
        .map(convert)
        .collect()
}

fn arm64(bytes: [u8; 4], address: u64) -> Instruction {
    let word = u32::from_le_bytes(bytes);
    // A branch's distance is a signed count of instructions, in `width` bits that start at bit
    // `low`.
    let to = |low: u32, width: u32| {
        address
            .wrapping_add_signed(i64::from((word << (32 - low - width)) as i32 >> (32 - width)) * 4)
    };
    let flow = match word {
        _ if word >> 26 == 0b10_0101 => Flow::Call(BranchTarget::Direct(to(0, 26))),
        _ if word >> 26 == 0b00_0101 => Flow::Jump(BranchTarget::Direct(to(0, 26))),
        _ if word >> 24 == 0x54 || word >> 25 & 0x3f == 0b01_1010 => Flow::Branch(to(5, 19)),
        _ if word >> 25 & 0x3f == 0b01_1011 => Flow::Branch(to(5, 14)),
        _ if word >> 25 == 0b110_1011 => {
            [Flow::Jump(BranchTarget::Computed), Flow::Call(BranchTarget::Computed), Flow::Return]
                [(word >> 21 & 3).min(2) as usize]
        }
        _ if word & 0xffe0_001f == 0xd400_0001 => Flow::SystemCall,
        _ => Flow::Next,
    };
    let decoded = InstDecoder::default().decode(&mut U8Reader::new(&bytes));
    let text = decoded
        .map_or_else(|_| format!(".inst {word:#010x}"), |instruction| instruction.to_string());
    let mut instruction = Instruction { address, text, flow };
    if let (Some(target), Some(at)) = (instruction.target(), instruction.text.rfind('$')) {
        instruction.text.replace_range(at.., &format!("{target:#x}"));
    }
    instruction
}
