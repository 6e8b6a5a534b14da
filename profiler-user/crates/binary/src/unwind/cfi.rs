//! Converts one row of DWARF call frame information into a [`Rule`].

use gimli::{CfaRule, Register, RegisterRule, UnwindExpression, UnwindTableRow};
use profiler_ebpf::unwind::{Isa, Rule, base, detail};

/// Maps the DWARF number of an x86-64 register to its index in the kernel's `pt_regs`.
const X86_64_PT_REGS_INDEX: [u8; 16] = [10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0];

// These are opcodes of DWARF expressions.
const DW_OP_BREG0: u8 = 0x70;
const DW_OP_BREG_RBP: u8 = 0x76;
const DW_OP_BREG_RSP: u8 = 0x77;
const DW_OP_DEREF: u8 = 0x06;
const DW_OP_PLUS_UCONST: u8 = 0x23;
const DW_OP_LIT0: u8 = 0x30;

/// Each epilogue copies a row twice, and gimli's own rows have room for 192 registers. A function that saves more
/// than these gets the unwind error `unsupported_rule`.
pub struct RowStorage;

impl gimli::UnwindContextStorage<usize> for RowStorage {
    type Rules = [(Register, RegisterRule<usize>); 64];
    type Stack = [UnwindTableRow<usize, Self>; 4];
}

/// Returns `None` if a [`Rule`] cannot express the row, for example because an offset is too large.
/// The caller then emits a rule that ends a walk with the unwind error `unsupported_rule`. `bytes`
/// returns the bytecode of a DWARF expression.
pub fn rule(
    isa: Isa,
    row: &UnwindTableRow<usize, RowStorage>,
    bytes: impl Fn(&UnwindExpression<usize>) -> Option<Vec<u8>>,
) -> Option<Rule> {
    let is_arm = isa == Isa::Arm64;
    let [sp, fp, extra, return_address] =
        if is_arm { [31, 29, 30, 30] } else { [7, 6, 3, 16] }.map(Register);
    let pt_regs_index = |Register(number)| {
        if is_arm {
            u8::try_from(number).ok()
        } else {
            X86_64_PT_REGS_INDEX.get(usize::from(number)).copied()
        }
    };
    if row.register(return_address) == Some(RegisterRule::Undefined) {
        return Some(Rule::from_base(base::ROOT));
    }
    let mut rule = match row.cfa() {
        &CfaRule::RegisterAndOffset { register, offset } => {
            let base = match register {
                _ if register == sp => base::SP,
                _ if register == fp => base::FP,
                _ if register == extra && !is_arm => base::RBX,
                _ => base::REGISTER,
            };
            let operand = if base == base::REGISTER { pt_regs_index(register)? } else { 0 };
            Rule { operand, cfa: offset.try_into().ok()?, ..Rule::from_base(base) }
        }
        CfaRule::Expression(expression) => {
            cfa_from_expression(&bytes(expression)?).filter(|_| !is_arm)?
        }
    };
    for (register, saved) in row.registers() {
        let offset = if let RegisterRule::Offset(offset) = saved { Some(*offset) } else { None };
        if let (Some(index), false) = (pt_regs_index(*register), *saved == RegisterRule::SameValue)
        {
            rule = rule.with_saved(isa, index, offset);
        }
    }
    let mut saved_at = |register, by_sp| match row.register(register) {
        Some(RegisterRule::Offset(offset)) => offset.try_into().ok(),
        Some(RegisterRule::Expression(expression)) => match offset_from(&bytes(&expression)?) {
            Some((DW_OP_BREG_RSP, offset @ 0.., [])) if !is_arm => {
                rule.details |= by_sp;
                offset.checked_add(8)
            }
            // A function that realigns its stack saves the caller's frame pointer at the address in `rbp`.
            Some((DW_OP_BREG_RBP, 0, []))
                if register == fp && rule.base == base::STORED_IN_FRAME =>
            {
                rule.base = base::STORED_BY_FP;
                Some(0)
            }
            _ => Some(0),
        },
        // With any other rule the register is not restored. That matters only if an outer frame
        // computes its CFA from the register.
        _ => Some(0),
    };
    (rule.fp, rule.extra) =
        (saved_at(fp, detail::FP_BY_SP)?, saved_at(extra, detail::EXTRA_BY_SP)?);
    match row.register(return_address) {
        Some(RegisterRule::Register(register)) if rule.base == base::SP => {
            Some(Rule { base: base::RETURN_IN_REGISTER, operand: pt_regs_index(register)?, ..rule })
        }
        Some(RegisterRule::Offset(offset)) if is_arm || offset == -8 => Some(rule),
        None | Some(RegisterRule::SameValue) if is_arm => Some(rule),
        _ => None,
    }
}

/// Splits an expression that starts with a register plus an offset into that opcode, the offset and the rest.
fn offset_from(expression: &[u8]) -> Option<(u8, i32, &[u8])> {
    let (register, rest) = expression.split_first()?;
    let mut rest = gimli::EndianSlice::new(rest, gimli::LittleEndian);
    let offset = gimli::leb128::read::signed(&mut rest).ok()?.try_into().ok()?;
    Some((*register, offset, rest.slice()))
}

/// Recognizes the CFA expressions that compilers, linkers, OpenSSL, GnuTLS and Libgcrypt have on x86-64. Returns
/// `None` for any other expression, or a malformed one.
fn cfa_from_expression(expression: &[u8]) -> Option<Rule> {
    let (register, cfa, rest) = offset_from(expression)?;
    let stored =
        if register == DW_OP_BREG_RBP { base::STORED_IN_FRAME } else { base::STORED_BY_SP };
    let (base, operand) = match (register, rest) {
        (DW_OP_BREG_RBP | DW_OP_BREG_RSP, [DW_OP_DEREF]) => (stored, 0),
        (DW_OP_BREG_RBP | DW_OP_BREG_RSP, [DW_OP_DEREF, DW_OP_PLUS_UCONST, addend @ ..]) => {
            let mut addend = gimli::EndianSlice::new(addend, gimli::LittleEndian);
            (
                stored,
                gimli::leb128::read::unsigned(&mut addend)
                    .ok()
                    .filter(|_| addend.is_empty())?
                    .try_into()
                    .ok()?,
            )
        }
        // This is `*(rsp + offset + 8 * register) + 8`, for a frame whose size depends on an argument.
        (
            DW_OP_BREG_RSP,
            &[index @ DW_OP_BREG0..0x80, 0, 0x38, 0x1e, 0x22, DW_OP_DEREF, DW_OP_PLUS_UCONST, 8],
        ) => (base::STORED_BY_INDEX, X86_64_PT_REGS_INDEX[usize::from(index - DW_OP_BREG0)]),
        // In a PLT stub, the CFA is `rsp + 8 + ((rip & 15 >= n) << 3)`.
        (DW_OP_BREG_RSP, &[0x80, 0, 0x3f, 0x1a, n @ DW_OP_LIT0..0x40, 0x2a, 0x33, 0x24, 0x22]) => {
            (base::PLT, n - DW_OP_LIT0)
        }
        _ => return None,
    };
    Some(Rule { operand, cfa, ..Rule::from_base(base) })
}

#[test]
fn the_usual_expressions_are_understood_and_no_others() {
    let found =
        |bytes: &[u8]| cfa_from_expression(bytes).map(|rule| (rule.base, rule.cfa, rule.operand));
    assert_eq!(found(&[0x76, 0x78, 0x06]), Some((base::STORED_IN_FRAME, -8, 0)));
    assert_eq!(
        found(&[0x77, 8, 0x79, 0, 0x38, 0x1e, 0x22, 0x06, 0x23, 8]),
        Some((base::STORED_BY_INDEX, 8, 8))
    );
    assert_eq!(found(&[0x77, 8, 0x06, 0x23, 0x88, 0x80, 0]), Some((base::STORED_BY_SP, 8, 8)));
    assert_eq!(found(&[0x77, 0x98, 0x01, 0x06, 0x23, 0x08]), Some((base::STORED_BY_SP, 152, 8)));
    assert_eq!(
        found(&[0x77, 8, 0x80, 0, 0x3f, 0x1a, 0x3b, 0x2a, 0x33, 0x24, 0x22]),
        Some((base::PLT, 8, 11))
    );
    assert!(
        [&[][..], &[0x77], &[0x77, 8], &[0x75, 8, 0x06]].iter().all(|bytes| found(bytes).is_none())
    );
}
