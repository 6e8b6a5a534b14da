use super::{Isa, Registers, Rule, SKIPPED_FRAME, Thread, WalkEnd, base};

/// No frame is larger than the usual limit of a whole stack. A frame pointer further away is a
/// pointer to something else.
const MAX_FRAME_BYTES: u64 = 8 << 20;

/// Pointer authentication signs an arm64 return address in the bits above these.
const ARM64_ADDRESS_BITS: u64 = (1 << 48) - 1;

/// Where the caller's registers are saved; 0 for one that `caller` holds already.
struct Saved {
    caller: Registers,
    pc: u64,
    fp: u64,
    extra: u64,
}

/// The caller's registers, given the callee's and the rule for its instruction.
#[inline(always)]
pub fn step(
    isa: Isa,
    rule: &Rule,
    callee: &Registers,
    thread: &mut impl Thread,
) -> Result<Registers, WalkEnd> {
    let saved = match rule.base {
        base::ROOT => return Err(WalkEnd::Root),
        base::CLONE if callee.flags & Registers::SAMPLED == 0 => return Err(WalkEnd::Lost),
        base::CLONE if thread.register(rule.operand) == Some(0) => return Err(WalkEnd::Root),
        base::GO_BARE_SWITCH => {
            return Ok(Registers {
                pc: SKIPPED_FRAME,
                sp: callee.fp,
                flags: Registers::INTERRUPTED,
                ..*callee
            });
        }
        base::GUESS | base::GO_SWITCH => {
            by_frame_pointer(isa, rule.base == base::GO_SWITCH || rule.operand != 0, callee)?
        }
        base::SIGNAL => under_signal(isa, callee, thread)?,
        _ => by_table(isa, rule, callee, thread).ok_or(WalkEnd::Lost)?,
    };
    let mut caller = saved.caller;
    caller.fp = restore(isa, saved.fp, caller.fp, thread)?;
    caller.extra = restore(isa, saved.extra, caller.extra, thread)?;
    caller.pc = restore(isa, saved.pc, caller.pc, thread)?;
    if isa == Isa::Arm64 {
        caller.pc &= ARM64_ADDRESS_BITS;
    }
    if caller.pc == 0 {
        return Err(if caller.fp == 0 { WalkEnd::ZeroFramePointer } else { WalkEnd::Lost });
    }
    Ok(caller)
}

#[inline(always)]
fn restore(
    isa: Isa,
    address: u64,
    unchanged: u64,
    thread: &mut impl Thread,
) -> Result<u64, WalkEnd> {
    if address == 0 {
        return Ok(unchanged);
    }
    let word = thread.word(address & !7).ok_or(WalkEnd::Lost)?;
    Ok(if isa == Isa::X86 { (word >> ((address & 4) * 8)) & 0xffff_ffff } else { word })
}

#[inline(always)]
fn by_frame_pointer(isa: Isa, may_leave_stack: bool, callee: &Registers) -> Result<Saved, WalkEnd> {
    let (width, record) = (if isa == Isa::X86 { 4 } else { 8 }, callee.fp);
    if record == 0 {
        return Err(WalkEnd::ZeroFramePointer);
    }
    // The subtraction wraps for a record below the stack pointer, so a chain cannot loop.
    if record & (width - 1) != 0
        || !may_leave_stack && record.wrapping_sub(callee.sp) > MAX_FRAME_BYTES
    {
        return Err(WalkEnd::Lost);
    }
    let flags = if isa == Isa::Arm64 { Registers::SP_UNKNOWN } else { 0 };
    let caller = Registers { sp: record.wrapping_add(2 * width), flags, ..*callee };
    Ok(Saved { caller, pc: record.wrapping_add(width), fp: record, extra: 0 })
}

/// The interrupted registers are in the `ucontext` that the kernel pushed.
#[inline(always)]
fn under_signal(isa: Isa, callee: &Registers, thread: &mut impl Thread) -> Result<Saved, WalkEnd> {
    let (start, [pc, sp, fp, extra]) =
        if isa == Isa::Arm64 { (312, [32, 31, 29, 30]) } else { (40, [16, 15, 10, 11]) };
    let slot = |index: u64| callee.sp.wrapping_add(start + 8 * index);
    let sp = thread
        .word(slot(sp) & !7)
        .filter(|_| callee.flags & Registers::SP_UNKNOWN == 0)
        .ok_or(WalkEnd::Lost)?;
    let caller = Registers { sp, flags: Registers::INTERRUPTED, ..*callee };
    Ok(Saved { caller, pc: slot(pc), fp: slot(fp), extra: slot(extra) })
}

#[inline(always)]
fn by_table(isa: Isa, rule: &Rule, callee: &Registers, thread: &mut impl Thread) -> Option<Saved> {
    let from = |address: u64, offset: i32| address.wrapping_add_signed(offset.into());
    let is_arm = isa == Isa::Arm64;
    let mut sp = callee.sp;
    if is_arm && callee.flags & Registers::SP_UNKNOWN != 0 {
        // This frame's own record tells, since the rule says where in the frame that is.
        sp = match rule.base {
            base::GO => callee.fp.wrapping_add(8),
            base::SP if rule.fp != 0 => {
                callee.fp.wrapping_add_signed(-i64::from(rule.fp) - i64::from(rule.cfa))
            }
            base::FP => sp,
            _ => return None,
        };
    }
    let mut caller = Registers { flags: 0, ..*callee };
    let in_register = if rule.base == base::REGISTER || rule.base == base::RETURN_IN_REGISTER {
        (callee.flags & Registers::SAMPLED != 0).then_some(())?;
        thread.register(rule.operand)?
    } else {
        0
    };
    let mut cfa = from(
        match rule.base {
            base::SP | base::GO | base::CLONE | base::RETURN_IN_REGISTER | base::STORED_BY_SP => sp,
            base::PLT => {
                sp.wrapping_add(if callee.pc & 15 >= u64::from(rule.operand) { 8 } else { 0 })
            }
            base::FP | base::STORED_BY_FP => callee.fp,
            base::RBX => callee.extra,
            base::REGISTER => in_register,
            _ => return None,
        },
        rule.cfa,
    );
    if rule.base == base::STORED_BY_FP || rule.base == base::STORED_BY_SP {
        cfa = thread.word(cfa & !7)?.wrapping_add(rule.operand.into());
    }
    if cfa & 7 != 0 || cfa < sp {
        return None;
    }
    caller.sp = cfa;

    let slot = |offset: i32| if offset == 0 { 0 } else { from(cfa, offset) };
    let (mut fp, mut extra) = (slot(rule.fp), slot(rule.extra));
    if rule.base == base::STORED_BY_FP {
        fp = from(callee.fp, rule.fp);
    } else if rule.base == base::GO {
        let record = if is_arm { sp.wrapping_sub(8) } else { cfa.wrapping_sub(16) };
        fp = if callee.fp == record { record } else { 0 };
    }
    let mut pc = cfa.wrapping_sub(8);
    if rule.base == base::RETURN_IN_REGISTER {
        (caller.pc, pc) = (in_register, 0);
    } else if is_arm {
        // A call overwrites the link register, so only an interrupted frame can still have it there.
        (extra != 0 || callee.flags & Registers::INTERRUPTED != 0).then_some(())?;
        (caller.pc, pc, extra) = (callee.extra, extra, 0);
    }
    Some(Saved { caller, pc, fp, extra })
}
