//! One row of DWARF call frame information as a [`Rule`].

use gimli::{CfaRule, Register, RegisterRule, UnwindExpression, UnwindTableRow};
use profiler_ebpf::unwind::{Isa, Rule, base};

/// Where `pt_regs` keeps each of x86-64's registers, by their DWARF numbers.
const X86_64_PLACES: [u8; 16] = [10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0];

// DWARF operations.
const FROM_RBP: u8 = 0x76;
const FROM_RSP: u8 = 0x77;
const DEREFERENCE: u8 = 0x06;
const PLUS_CONSTANT: u8 = 0x23;
const LITERAL_0: u8 = 0x30;

/// `None` for what a rule cannot say. `bytes` reads an expression.
pub fn rule(
    isa: Isa,
    row: &UnwindTableRow<usize>,
    bytes: impl Fn(&UnwindExpression<usize>) -> Option<Vec<u8>>,
) -> Option<Rule> {
    let is_arm = isa == Isa::Arm64;
    let [sp, fp, extra, return_address] =
        if is_arm { [31, 29, 30, 30] } else { [7, 6, 3, 16] }.map(Register);
    let place = |Register(number)| {
        if is_arm {
            u8::try_from(number).ok()
        } else {
            X86_64_PLACES.get(usize::from(number)).copied()
        }
    };
    if row.register(return_address) == Some(RegisterRule::Undefined) {
        return Some(Rule::plain(base::ROOT));
    }
    let mut rule = match row.cfa() {
        &CfaRule::RegisterAndOffset { register, offset } => {
            let base = match register {
                _ if register == sp => base::SP,
                _ if register == fp => base::FP,
                _ if register == extra && !is_arm => base::RBX,
                _ => base::REGISTER,
            };
            let operand = if base == base::REGISTER { place(register)? } else { 0 };
            Rule { operand, cfa: offset.try_into().ok()?, ..Rule::plain(base) }
        }
        CfaRule::Expression(expression) => computed_cfa(&bytes(expression)?).filter(|_| !is_arm)?,
    };
    let saved_at = |register| match row.register(register) {
        Some(RegisterRule::Offset(offset)) => offset.try_into().ok(),
        // Anything else leaves a wrong value, which only matters if an outer frame counts from it.
        _ => Some(0),
    };
    (rule.fp, rule.extra) = (saved_at(fp)?, saved_at(extra)?);
    // A frame that is being realigned has its frame pointer saved where that points.
    if let Some(RegisterRule::Expression(expression)) = row.register(fp) {
        let at_own_address = bytes(&expression)? == [FROM_RBP, 0];
        if rule.base == base::STORED_BY_FP && !at_own_address {
            return None;
        }
    }
    match row.register(return_address) {
        Some(RegisterRule::Register(register)) if rule.base == base::SP => {
            Some(Rule { base: base::RETURN_IN_REGISTER, operand: place(register)?, ..rule })
        }
        Some(RegisterRule::Offset(offset)) if is_arm || offset == -8 => Some(rule),
        None | Some(RegisterRule::SameValue) if is_arm => Some(rule),
        _ => None,
    }
}

/// The three expressions that compilers, linkers and OpenSSL write.
fn computed_cfa(expression: &[u8]) -> Option<Rule> {
    let (register, rest) = expression.split_first()?;
    let mut rest = gimli::EndianSlice::new(rest, gimli::LittleEndian);
    let cfa = gimli::leb128::read::signed(&mut rest).ok()?.try_into().ok()?;
    let (base, operand) = match (*register, rest.slice()) {
        (FROM_RBP, [DEREFERENCE]) => (base::STORED_BY_FP, 0),
        (FROM_RSP, [DEREFERENCE]) => (base::STORED_BY_SP, 0),
        (FROM_RSP, &[DEREFERENCE, PLUS_CONSTANT, more @ ..0x80]) => (base::STORED_BY_SP, more),
        // rsp + 8 + ((rip & 15 >= N) << 3)
        (FROM_RSP, &[0x80, 0, 0x3f, 0x1a, n @ LITERAL_0..0x40, 0x2a, 0x33, 0x24, 0x22]) => {
            (base::PLT, n - LITERAL_0)
        }
        _ => return None,
    };
    Some(Rule { operand, cfa, ..Rule::plain(base) })
}

#[test]
fn the_usual_expressions_are_understood_and_no_others() {
    let found = |bytes: &[u8]| computed_cfa(bytes).map(|rule| (rule.base, rule.cfa, rule.operand));
    assert_eq!(found(&[0x76, 0x78, 0x06]), Some((base::STORED_BY_FP, -8, 0)));
    assert_eq!(found(&[0x77, 0x98, 0x01, 0x06, 0x23, 0x08]), Some((base::STORED_BY_SP, 152, 8)));
    assert_eq!(
        found(&[0x77, 8, 0x80, 0, 0x3f, 0x1a, 0x3b, 0x2a, 0x33, 0x24, 0x22]),
        Some((base::PLT, 8, 11))
    );
    assert!(
        [&[][..], &[0x77], &[0x77, 8], &[0x75, 8, 0x06]].iter().all(|bytes| found(bytes).is_none())
    );
}
