//! What arm64 instructions do to the flow of control, the registers and the stack.

use profiler_ebpf::unwind::Isa;
use yaxpeax_arch::{Decoder as _, U8Reader};
use yaxpeax_arm::armv8::a64::{self, InstDecoder, Opcode, Operand, SizeCode};

use super::instruction::{Abi, Callee, Condition, Decoder, Flow, Instruction};
use super::state::{State, Value};

const FP: usize = 29;
const LR: usize = 30;
const SP: usize = 31;
const ABI: &Abi = &Abi {
    isa: Isa::Arm64,
    sp: SP,
    fp: FP,
    preserved: &[LR, FP, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28],
    entry_offset: 0,
};
const NOP: u32 = 0xd503_201f;
/// The mask and the bits of `addvl sp` and `addpl sp`, which make room for vectors of a length that varies.
const ADD_VECTOR_LENGTHS: (u32, u32) = (0xffa0_f01f, 0x0420_501f);

pub struct Arm64<'a> {
    code: &'a [u8],
    address: u64,
    offset: usize,
    word: u32,
    /// This is `None` for an instruction that the decoder lacks, such as those of SVE.
    last: Option<a64::Instruction>,
    /// The last `adrp`: its register, and the page that it gave.
    page: (u16, u64),
}

/// Returns the number of a general register, unless it is the zero register.
fn register(operand: Operand) -> Option<usize> {
    match operand {
        Operand::Register(_, number @ ..31) | Operand::RegisterOrSP(_, number) => {
            Some(number.into())
        }
        _ => None,
    }
}

fn read(operand: Operand, state: &State) -> Value {
    match operand {
        Operand::Register(_, 31) | Operand::RegShift(_, _, _, 31) => Value::Constant(0),
        Operand::Register(SizeCode::X, number)
        | Operand::RegisterOrSP(SizeCode::X, number)
        | Operand::RegShift(_, 0, SizeCode::X, number) => state.registers[usize::from(number)],
        Operand::Immediate(value) => Value::Constant(0).plus(value.into()),
        Operand::ImmShift(value, shift) if shift < 32 => {
            Value::Constant(0).plus(i64::from(value) << shift)
        }
        _ => Value::Unknown,
    }
}

impl<'a> Arm64<'a> {
    pub fn new(code: &'a [u8], address: u64) -> Self {
        Self { code, address, offset: 0, word: 0, last: None, page: (u16::MAX, 0) }
    }

    /// Follows an instruction whose operand with this index is in memory.
    fn access(&self, last: &a64::Instruction, index: usize, state: &mut State) {
        let (base, offset, step) = match last.operands[index] {
            Operand::RegPreIndex(base, offset, writes) => {
                (base, Some(offset), writes.then_some(offset))
            }
            Operand::RegPostIndex(base, offset) => (base, Some(0), Some(offset)),
            Operand::RegPostIndexReg(base, _) => {
                return state.set(ABI, base.into(), Value::Unknown);
            }
            _ => (SP as u16, None, None),
        };
        let (base, operands) = (usize::from(base), &last.operands[..index]);
        if offset.is_some() {
            state.use_as_address(base);
        }
        let old = state.registers[base];
        let start = offset.map_or(Value::Unknown, |offset| old.plus(offset.into()));
        let is_whole = |operand| matches!(operand, Operand::Register(SizeCode::X, _));
        let words = (0..).map(|word| start.plus(8 * word)).zip(operands.iter().copied());
        match last.opcode {
            Opcode::STR | Opcode::STUR | Opcode::STP => {
                // No function has a second prologue.
                let stored = [operands[0], operands[index - 1]].map(register);
                let is_prologue = stored == [Some(FP), Some(LR)]
                    || step.is_some()
                        && stored[1].is_some_and(|register| ABI.preserved.contains(&register));
                state.is_implausible |= is_prologue
                    && base == SP
                    && state.saved[0].is_some()
                    && !matches!(read(operands[0], state), Value::Entry(_));
                words
                    .for_each(|(address, operand)| state.store(ABI, address, read(operand, state)));
            }
            Opcode::LDR | Opcode::LDUR | Opcode::LDP if is_whole(operands[0]) => {
                for (address, operand) in words {
                    register(operand).inspect(|to| state.set(ABI, *to, state.load(address)));
                }
            }
            // The other stores have 0 in this bit, and so do atomic operations, whose result is their last register.
            _ if self.word & 0x3b20_0c00 == 0x3820_0000 => forget(operands.last(), state),
            _ if self.word & 0x00c0_0000 == 0 || self.word & 0x2c40_0000 == 0x2800_0000 => {}
            _ if self.word & 0x3fc0_0000 == 0x0880_0000 && self.word & 1 << 21 == 0 => {}
            _ => forget(operands.iter().take(if self.word & 1 << 21 != 0 { 1 } else { 2 }), state),
        }
        if let Some(step) = step {
            state.set(ABI, base, old.plus(step.into()));
        }
    }

    fn compute(&self, last: &a64::Instruction, state: &mut State) {
        let [to, left, right, _] = last.operands;
        let Some(target) = register(to) else {
            if last.opcode == Opcode::SUBS && register(left) == Some(SP) {
                state.compared_with_sp = match right {
                    Operand::RegShift(_, 0, _, number) => Some(number as u8),
                    _ => register(right).map(|number| number as u8),
                };
            }
            return;
        };
        let value = match (last.opcode, read(left, state), read(right, state)) {
            (Opcode::CCMP | Opcode::CCMN, ..) => return,
            (Opcode::ADD, old, Value::Constant(addend)) => old.plus(addend.into()),
            (Opcode::SUB, old, Value::Constant(addend)) => old.plus(-i64::from(addend)),
            (Opcode::ORR, Value::Constant(0), value) | (Opcode::MOVZ, value, _) => value,
            (Opcode::MOVK, Value::Constant(high @ 0x1_0000..), _) => match read(to, state) {
                Value::Constant(low @ 0..0x1_0000) => Value::Constant(high | low),
                _ => Value::Unknown,
            },
            // These change only the signature of a return address.
            (Opcode::PACIA | Opcode::PACIB | Opcode::AUTIA | Opcode::AUTIB | Opcode::XPACI, ..) => {
                return;
            }
            _ => Value::Unknown,
        };
        match value {
            Value::Unknown if target == SP => state.set_new_origin(ABI, SP, self.offset as u32 + 1),
            value => state.set(ABI, target, value),
        }
    }
}

fn forget<'a>(operands: impl IntoIterator<Item = &'a Operand>, state: &mut State) {
    operands
        .into_iter()
        .copied()
        .filter_map(register)
        .for_each(|to| state.set(ABI, to, Value::Unknown));
}

fn flow(last: &a64::Instruction, target: u64) -> Flow {
    use Opcode::*;
    match last.opcode {
        BL => Flow::Call(Callee::Direct(target)),
        BLR | BLRAA | BLRAAZ | BLRAB | BLRABZ => Flow::Call(Callee::Computed),
        B => Flow::Jump(target),
        Bcc(0) => Flow::Branch(target, Condition::Equal),
        Bcc(1) => Flow::Branch(target, Condition::NotEqual),
        Bcc(_) | CBZ | CBNZ | TBZ | TBNZ => Flow::Branch(target, Condition::Other),
        BR | BRAA | BRAAZ | BRAB | BRABZ => Flow::IndirectJump,
        RET | RETAA | RETAB => Flow::Return,
        BRK | HLT | UDF => Flow::Trap,
        _ => Flow::Next,
    }
}

impl Decoder for Arm64<'_> {
    const ABI: &'static Abi = ABI;

    fn decode(&mut self, offset: usize) -> Option<Instruction> {
        let address = self.address.wrapping_add(offset as u64);
        let bytes = self.code.get(offset..)?.first_chunk().filter(|_| address.is_multiple_of(4))?;
        (self.offset, self.word) = (offset, u32::from_le_bytes(*bytes));
        self.last = InstDecoder::default().decode(&mut U8Reader::new(bytes)).ok();
        let is_padding = [0, NOP].contains(&self.word);
        let plain = Instruction {
            length: 4,
            flow: Flow::Next,
            is_padding,
            takes_address: None,
            pops: false,
        };
        let Some(last) = &self.last else {
            let is_sve = self.word >> 25 & 0xf == 2;
            let is_system = self.word >> 24 == 0xd5;
            return (is_sve || is_system).then_some(plain);
        };
        let distance = last.operands.iter().find_map(|operand| match operand {
            Operand::PCOffset(distance) => Some(*distance),
            _ => None,
        });
        let target = address.wrapping_add_signed(distance.unwrap_or(0));
        let takes_address = match (last.opcode, last.operands) {
            (Opcode::ADR, _) => Some(target),
            (Opcode::ADRP, [Operand::Register(_, to), ..]) => {
                self.page = (to, target & !0xfff);
                None
            }
            (Opcode::ADD, [_, Operand::RegisterOrSP(_, from), Operand::Immediate(low), _])
                if from == self.page.0 =>
            {
                Some(self.page.1.wrapping_add(low.into()))
            }
            _ => None,
        };
        Some(Instruction { flow: flow(last, target), takes_address, ..plain })
    }

    fn apply(&mut self, state: &mut State) {
        let Some(last) = &self.last else {
            if self.word & ADD_VECTOR_LENGTHS.0 == ADD_VECTOR_LENGTHS.1 {
                state.set_new_origin(ABI, SP, self.offset as u32 + 1);
            }
            return;
        };
        if let (Opcode::BLR, Some(callee)) = (last.opcode, register(last.operands[0])) {
            state.use_as_address(callee);
        }
        if flow(last, 0) != Flow::Next {
            return;
        }
        state.compared_with_sp = None;
        let is_memory = |operand: &Operand| {
            use Operand::*;
            matches!(
                operand,
                RegPreIndex(..) | RegPostIndex(..) | RegPostIndexReg(..) | RegRegOffset(..)
            )
        };
        match last.operands.iter().position(is_memory) {
            _ if last.opcode == Opcode::SVC => {
                (state.registers[0], state.has_made_system_call) = (Value::Unknown, true)
            }
            Some(index @ 1..) => self.access(last, index, state),
            _ => self.compute(last, state),
        }
    }
}
