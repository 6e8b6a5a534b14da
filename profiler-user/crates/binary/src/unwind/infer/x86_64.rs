//! What x86-64 instructions do to the flow of control, the registers and the stack.

use iced_x86::{
    Code, ConditionCode, DecoderOptions, FlowControl, InstructionInfoFactory,
    InstructionInfoOptions, Mnemonic, OpAccess, OpKind, Register,
};
use profiler_ebpf::unwind::Isa;

use super::instruction::{Abi, Callee, Condition, Decoder, Flow, Instruction};
use super::state::{State, Value};

const RSP: usize = 4;
const RBP: usize = 5;
const RETURN_ADDRESS: usize = 16;
const ABI: &Abi = &Abi {
    isa: Isa::X86_64,
    sp: RSP,
    fp: RBP,
    preserved: &[RETURN_ADDRESS, RBP, 3, 12, 13, 14, 15],
    entry_offset: -8,
};
const LOWEST_FIXED_ADDRESS: u64 = 2 << 20;
/// `syscall` overwrites `rax`, `rcx` and `r11`.
const SYSTEM_CALL_RESULTS: [usize; 3] = [0, 1, 11];

pub struct X86_64<'a> {
    code: &'a [u8],
    address: u64,
    decoder: iced_x86::Decoder<'a>,
    last: iced_x86::Instruction,
    effects: InstructionInfoFactory,
}

impl<'a> X86_64<'a> {
    pub fn new(code: &'a [u8], address: u64) -> Self {
        let decoder = iced_x86::Decoder::new(64, code, DecoderOptions::NONE);
        Self {
            code,
            address,
            decoder,
            last: Default::default(),
            effects: InstructionInfoFactory::new(),
        }
    }

    fn flow(&self) -> Option<Flow> {
        let (last, target) = (&self.last, self.last.near_branch_target());
        Some(match last.flow_control() {
            _ if matches!(last.mnemonic(), Mnemonic::Hlt | Mnemonic::Int3) => Flow::Trap,
            FlowControl::Call if last.is_call_near() => Flow::Call(Callee::Direct(target)),
            FlowControl::IndirectCall if last.is_ip_rel_memory_operand() => {
                Flow::Call(Callee::Slot(last.ip_rel_memory_address()))
            }
            FlowControl::IndirectCall => Flow::Call(Callee::Computed),
            FlowControl::UnconditionalBranch => Flow::Jump(target),
            FlowControl::IndirectBranch => Flow::IndirectJump,
            FlowControl::ConditionalBranch => match last.condition_code() {
                ConditionCode::e => Flow::Branch(target, Condition::Equal),
                ConditionCode::ne => Flow::Branch(target, Condition::NotEqual),
                _ => Flow::Branch(target, Condition::Other),
            },
            FlowControl::XbeginXabortXend if target != 0 => Flow::Branch(target, Condition::Other),
            FlowControl::Return => (last.mnemonic() == Mnemonic::Ret).then_some(Flow::Return)?,
            FlowControl::Exception => Flow::Trap,
            _ => Flow::Next,
        })
    }

    /// Returns the number of an operand that is a whole general register.
    fn register(&self, operand: u32) -> Option<usize> {
        let register = self.last.op_register(operand);
        (self.last.op_kind(operand) == OpKind::Register && register.is_gpr64())
            .then(|| register.number())
    }

    /// A number that is the last instruction's alone, and is not 0.
    fn number(&self) -> u32 {
        self.last.next_ip().wrapping_sub(self.address) as u32
    }

    fn address(&self, state: &State) -> Value {
        let (last, base) = (&self.last, self.last.memory_base());
        match base.is_gpr64() && last.memory_index() == Register::None {
            true => state.registers[base.number()].plus(last.memory_displacement64() as i64),
            false => Value::Unknown,
        }
    }

    fn read(&self, operand: u32, state: &State) -> Value {
        match (self.register(operand), self.last.try_immediate(operand)) {
            (Some(register), _) => state.registers[register],
            (None, Ok(value)) => Value::Constant(0).plus(value as i64),
            _ if self.last.op_kind(operand) == OpKind::Memory => state.load(self.address(state)),
            _ => Value::Unknown,
        }
    }

    fn write(&self, value: Value, state: &mut State) {
        match self.last.op0_kind() {
            OpKind::Register => {
                state.set(ABI, self.last.op0_register().full_register().number(), value)
            }
            _ => state.store(ABI, self.address(state), value),
        }
    }

    fn pop(state: &mut State, write: impl FnOnce(Value, &mut State)) {
        let top = state.registers[RSP];
        state.registers[RSP] = top.plus(8);
        write(state.load(top), state);
        state.set(ABI, RSP, state.registers[RSP]);
    }

    /// Returns `None` unless the instruction computes a register in a way that is followed.
    fn compute(&self, state: &mut State) -> Option<()> {
        let (to, mnemonic) = (self.register(0)?, self.last.mnemonic());
        let (old, is_sp) = (state.registers[to], to == RSP);
        let value = match (mnemonic, (self.last.op_count() == 2).then(|| self.read(1, state))?) {
            (Mnemonic::Lea, _) => Some(self.address(state)),
            (Mnemonic::Mov, value) => Some(value),
            (Mnemonic::Add, Value::Constant(addend)) => Some(old.plus(addend.into())),
            (Mnemonic::Sub, Value::Constant(addend)) => Some(old.plus(-i64::from(addend))),
            (Mnemonic::And, Value::Constant(..0)) if old.place().is_some() => None,
            (Mnemonic::Add | Mnemonic::Sub | Mnemonic::And, _) if is_sp => None,
            _ => return None,
        };
        match value.filter(|value| !is_sp || value.place().is_some()) {
            Some(value) => state.set(ABI, to, value),
            None => state.set_new_origin(ABI, to, self.number()),
        }
        Some(())
    }

    fn forget_results(&mut self, state: &mut State) {
        for used in self
            .effects
            .info_options(&self.last, InstructionInfoOptions::NO_MEMORY_USAGE)
            .used_registers()
        {
            if used.register().is_gpr()
                && !matches!(used.access(), OpAccess::Read | OpAccess::CondRead)
            {
                state.set(ABI, used.register().full_register().number(), Value::Unknown);
            }
        }
    }
}

impl Decoder for X86_64<'_> {
    const ABI: &'static Abi = ABI;

    fn decode(&mut self, offset: usize) -> Option<Instruction> {
        // Two zeros are an instruction, but one that no compiler emits.
        if self.code.get(offset..)?.starts_with(&[0, 0]) {
            return None;
        }
        self.decoder.set_position(offset).ok()?;
        self.decoder.set_ip(self.address.wrapping_add(offset as u64));
        self.decoder.decode_out(&mut self.last);
        let last = Some(&self.last).filter(|last| !last.is_invalid())?;
        let takes_address = match last.code() {
            Code::Lea_r64_m if last.is_ip_rel_memory_operand() => {
                Some(last.ip_rel_memory_address())
            }
            // A program that is not position-independent is linked far above the constants that code usually has.
            Code::Mov_r32_imm32 | Code::Mov_rm64_imm32 => {
                Some(last.immediate(1)).filter(|value| *value >= LOWEST_FIXED_ADDRESS)
            }
            _ => None,
        };
        Some(Instruction {
            length: last.len(),
            flow: self.flow()?,
            is_padding: matches!(last.mnemonic(), Mnemonic::Nop | Mnemonic::Int3),
            takes_address,
            pops: last.mnemonic() == Mnemonic::Pop,
        })
    }

    fn apply(&mut self, state: &mut State) {
        let (last, sp) = (&self.last, state.registers[RSP]);
        if last.memory_base().is_gpr64() && last.mnemonic() != Mnemonic::Nop {
            state.use_as_address(last.memory_base().number());
        }
        if let (Mnemonic::Call, Some(callee)) = (last.mnemonic(), self.register(0)) {
            state.use_as_address(callee);
        }
        match last.mnemonic() {
            _ if last.flow_control() != FlowControl::Next
                && last.mnemonic() != Mnemonic::Syscall =>
            {
                return;
            }
            Mnemonic::Nop | Mnemonic::Endbr64 | Mnemonic::Test => {}
            Mnemonic::Cmp => {
                state.compared_with_sp = match [self.register(0), self.register(1)] {
                    [Some(RSP), other] | [other, Some(RSP)] => other.map(|other| other as u8),
                    _ => None,
                };
                return;
            }
            Mnemonic::Syscall => {
                SYSTEM_CALL_RESULTS
                    .into_iter()
                    .for_each(|register| state.set(ABI, register, Value::Unknown));
                state.has_made_system_call = true;
            }
            Mnemonic::Push | Mnemonic::Pushfq if last.stack_pointer_increment() == -8 => {
                let value = if last.op_count() == 1 { self.read(0, state) } else { Value::Unknown };
                // A function that realigns its stack pushes a copy of its return address.
                state.registers[RSP] = sp.plus(-8);
                state.store(ABI, sp.plus(-8), value);
            }
            Mnemonic::Pop if last.stack_pointer_increment() == 8 => {
                Self::pop(state, |value, state| self.write(value, state))
            }
            Mnemonic::Xchg
                if let [Some(one), Some(other)] = [self.register(0), self.register(1)] =>
            {
                state.registers.swap(one, other);
                if state.registers[RSP].place().is_none() {
                    state.set_new_origin(ABI, RSP, self.number());
                }
            }
            Mnemonic::Popfq => Self::pop(state, |_, _| {}),
            Mnemonic::Leave => {
                state.registers[RSP] = state.registers[RBP];
                Self::pop(state, |value, state| state.set(ABI, RBP, value));
            }
            Mnemonic::Xor | Mnemonic::Sub
                if last.op1_kind() == OpKind::Register
                    && last.op0_register() == last.op1_register()
                    && last.op0_register().size() >= 4 =>
            {
                self.write(Value::Constant(0), state)
            }
            Mnemonic::Mov if last.code() == Code::Mov_r32_imm32 => {
                self.write(self.read(1, state), state)
            }
            Mnemonic::Mov if last.op0_kind() == OpKind::Memory => {
                self.write(self.read(1, state), state)
            }
            _ => self.compute(state).unwrap_or_else(|| self.forget_results(state)),
        }
        state.compared_with_sp = None;
    }
}
