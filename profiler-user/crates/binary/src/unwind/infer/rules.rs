//! Turns what is known at an instruction into unwind rules.

use profiler_ebpf::unwind::{Isa, Rule, base, detail};

use super::instruction::Abi;
use super::state::{Place, State, Value};

/// Maps the number by which x86-64 encodes a register to its index in the kernel's `pt_regs`.
const X86_64_PT_REGS_INDEX: [u8; 16] = [10, 11, 12, 5, 19, 4, 13, 14, 9, 8, 7, 6, 3, 2, 1, 0];
const RBX: usize = 3;

/// Returns every rule that finds the caller, the best one first.
pub fn all(abi: &'static Abi, state: &State) -> impl Iterator<Item = Rule> {
    let root = state.is_root.then(|| Rule::from_base(base::ROOT));
    // Like compilers, this prefers a frame record on x86-64, and the stack pointer on arm64.
    let record = (abi.isa == Isa::X86_64 && state.has_frame_record(abi)).then_some(abi.fp);
    let first = record.into_iter().chain([abi.sp, abi.fp]);
    let stored =
        [abi.fp, abi.sp].into_iter().filter_map(move |register| by_stored_sp(abi, state, register));
    let others = (0..32).filter(move |register| ![abi.sp, abi.fp].contains(register));
    let by_register = move |register| by_register(abi, state, register);
    let bases = first.filter_map(by_register).chain(stored).chain(others.filter_map(by_register));
    root.into_iter().chain(bases.filter_map(move |rule| with_saved_registers(abi, state, rule)))
}

fn pt_regs_index(abi: &Abi, register: usize) -> Option<u8> {
    if abi.isa == Isa::Arm64 {
        Some(register as u8)
    } else {
        X86_64_PT_REGS_INDEX.get(register).copied()
    }
}

fn by_register(abi: &Abi, state: &State, register: usize) -> Option<Rule> {
    let cfa = state.registers[register].offset_from_cfa()?.checked_neg()?;
    let (base, operand) = match register {
        _ if register == abi.sp => (base::SP, 0),
        _ if register == abi.fp => (base::FP, 0),
        RBX if abi.isa == Isa::X86_64 => (base::RBX, 0),
        _ => (base::REGISTER, pt_regs_index(abi, register)?),
    };
    Some(Rule { operand, cfa, ..Rule::from_base(base) })
}

fn distance(from: Value, to: Place) -> Option<i32> {
    to.offset.checked_sub(from.place().filter(|from| from.origin == to.origin)?.offset)
}

fn by_stored_sp(abi: &Abi, state: &State, register: usize) -> Option<Rule> {
    let (place, offset) = state.stored_sp?;
    let (cfa, operand) =
        (distance(state.registers[register], place)?, offset.checked_neg()?.try_into().ok()?);
    let base = match register == abi.sp {
        true => base::STORED_BY_SP,
        false if state.has_frame_record(abi) => base::STORED_BY_FP,
        false => base::STORED_IN_FRAME,
    };
    Some(Rule { operand, cfa, ..Rule::from_base(base) })
}

/// Returns `None` if the return address cannot be found.
fn with_saved_registers(abi: &Abi, state: &State, mut rule: Rule) -> Option<Rule> {
    let is_arm = abi.isa == Isa::Arm64;
    let mut slot = |index: usize, by_sp: u16| {
        let place = state.saved[index]?;
        place.offset_from_cfa().or_else(|| {
            let offset = distance(state.registers[abi.sp], place)?
                .checked_add(8)
                .filter(|offset| *offset > 0)?;
            rule.details |= by_sp;
            Some(offset)
        })
    };
    let has_own_fp_rule = rule.base == base::STORED_BY_FP;
    let fp = if has_own_fp_rule { None } else { slot(1, detail::FP_BY_SP) };
    let extra = slot(if is_arm { 0 } else { 2 }, detail::EXTRA_BY_SP);
    (rule.fp, rule.extra) = (fp.unwrap_or(0), extra.unwrap_or(0));
    for (index, register) in abi.preserved.iter().enumerate().skip(2) {
        let offset = state.saved[index].and_then(Place::offset_from_cfa);
        if offset.is_some() || !state.is_intact(abi, index) {
            rule = rule.with_saved(abi.isa, pt_regs_index(abi, *register)?, offset.map(i64::from));
        }
    }
    let is_in_usual_place = match is_arm {
        true => extra.is_some() || state.is_intact(abi, 0),
        false => state.saved[0] == Some(Place { origin: 0, offset: -8 }),
    };
    if !is_in_usual_place {
        let register = state.registers.iter().position(|value| *value == Value::RETURN_ADDRESS);
        let operand = pt_regs_index(abi, register.filter(|_| rule.base == base::SP)?)?;
        rule = Rule { base: base::RETURN_IN_REGISTER, operand, ..rule };
    }
    Some(Rule { details: rule.details | detail::INFERRED, ..rule })
}
