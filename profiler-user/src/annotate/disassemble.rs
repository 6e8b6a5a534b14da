//! Machine code as text, and where each instruction leads.

use iced_x86::{FlowControl, Formatter, Mnemonic};
use yaxpeax_arch::{Decoder, U8Reader};
use yaxpeax_arm::armv8::a64::InstDecoder;

#[derive(Clone, Copy, PartialEq)]
pub enum Isa {
    X86 { bits: u32 },
    Arm64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    Direct(u64),
    /// Through the pointer at this address.
    Slot(u64),
    Computed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flow {
    Next,
    Call(Target),
    Jump(Target),
    /// A jump that may not be taken.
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
            Flow::Call(Target::Direct(to)) | Flow::Jump(Target::Direct(to)) | Flow::Branch(to) => {
                Some(to)
            }
            _ => None,
        }
    }
}

pub fn all(isa: Isa, code: &[u8], address: u64) -> Vec<Instruction> {
    match isa {
        Isa::X86 { bits } => x86(bits, code, address),
        Isa::Arm64 => (0..)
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
    let convert = |it: iced_x86::Instruction| {
        let indirect = if it.is_ip_rel_memory_operand() {
            Target::Slot(it.ip_rel_memory_address())
        } else {
            Target::Computed
        };
        let flow = match it.flow_control() {
            _ if matches!(
                it.mnemonic(),
                Mnemonic::Syscall | Mnemonic::Sysenter | Mnemonic::Int
            ) =>
            {
                Flow::SystemCall
            }
            FlowControl::Call => Flow::Call(Target::Direct(it.near_branch_target())),
            FlowControl::IndirectCall => Flow::Call(indirect),
            FlowControl::UnconditionalBranch => Flow::Jump(Target::Direct(it.near_branch_target())),
            FlowControl::IndirectBranch => Flow::Jump(indirect),
            FlowControl::ConditionalBranch => Flow::Branch(it.near_branch_target()),
            FlowControl::Return => Flow::Return,
            _ => Flow::Next,
        };
        let mut text = String::new();
        formatter.format(&it, &mut text);
        Instruction { address: it.ip(), text, flow }
    };
    iced_x86::Decoder::with_ip(bits, code, address, iced_x86::DecoderOptions::NONE)
        .into_iter()
        .map(convert)
        .collect()
}

fn arm64(bytes: [u8; 4], address: u64) -> Instruction {
    let word = u32::from_le_bytes(bytes);
    // A signed count of instructions, in `width` bits from bit `low`.
    let to = |low: u32, width: u32| {
        address
            .wrapping_add_signed(i64::from((word << (32 - low - width)) as i32 >> (32 - width)) * 4)
    };
    let flow = match word {
        _ if word >> 26 == 0b10_0101 => Flow::Call(Target::Direct(to(0, 26))),
        _ if word >> 26 == 0b00_0101 => Flow::Jump(Target::Direct(to(0, 26))),
        _ if word >> 24 == 0x54 || word >> 25 & 0x3f == 0b01_1010 => Flow::Branch(to(5, 19)),
        _ if word >> 25 & 0x3f == 0b01_1011 => Flow::Branch(to(5, 14)),
        _ if word >> 25 == 0b110_1011 => {
            [Flow::Jump(Target::Computed), Flow::Call(Target::Computed), Flow::Return]
                [(word >> 21 & 3).min(2) as usize]
        }
        _ if word & 0xffe0_001f == 0xd400_0001 => Flow::SystemCall,
        _ => Flow::Next,
    };
    let decoded = InstDecoder::default().decode(&mut U8Reader::new(&bytes));
    let text = decoded.map_or_else(|_| format!(".inst {word:#010x}"), |it| it.to_string());
    let mut instruction = Instruction { address, text, flow };
    if let (Some(target), Some(at)) = (instruction.target(), instruction.text.rfind('$')) {
        instruction.text.replace_range(at.., &format!("{target:#x}"));
    }
    instruction
}
