//! One step up a native stack.

use super::saved::context_offset;
use super::{
    Isa, Memory, Registers, Rule, SKIPPED_FRAME, SampledRegisters, SavedPlaces, base, detail,
};
use crate::abi::UnwindError;

/// No frame is larger than the usual limit on a whole stack. A frame pointer that is further than
/// this from the stack pointer points to something else.
pub(super) const MAX_FRAME_BYTES: u64 = 8 << 20;

/// On arm64, pointer authentication signs a return address in the bits above these.
pub(super) const ARM64_ADDRESS_BITS: u64 = (1 << 48) - 1;

/// The addresses at which the caller's registers are saved. An address of 0 means that `caller`
/// already has the value of that register.
struct SaveSlots {
    caller: Registers,
    pc: u64,
    fp: u64,
    extra: u64,
}

/// Returns the caller's registers, given the callee's and the rule for its
/// [`Registers::lookup_address`]. Returns `Ok(None)` if the callee is the outermost frame.
#[inline(always)]
pub fn step(
    isa: Isa,
    rule: &Rule,
    callee: &Registers,
    saved: &SavedPlaces,
    thread: &mut (impl Memory + SampledRegisters),
) -> Result<Option<Registers>, UnwindError> {
    let slots = match rule.base {
        base::ROOT => return Ok(None),
        base::UNSUPPORTED => return Err(UnwindError::UnsupportedRule),
        base::UNMAPPED => return Err(UnwindError::OutsideMappings),
        base::BEFORE_FUNCTION if !callee.is_interrupted() => {
            return Err(UnwindError::NotAfterCall);
        }
        base::CLONE if callee.flags & Registers::SAMPLED == 0 => {
            return Err(UnwindError::UnknownRegister);
        }
        base::CLONE if thread.register(rule.operand) == Some(0) => return Ok(None),
        base::GO_BARE_SWITCH => {
            return Ok(Some(Registers {
                pc: SKIPPED_FRAME,
                sp: callee.fp,
                flags: Registers::INTERRUPTED,
                ..*callee
            }));
        }
        base::FP_FALLBACK | base::GO_SWITCH => {
            by_frame_pointer(isa, rule.base == base::GO_SWITCH || rule.operand != 0, callee)?
        }
        base::SIGNAL => by_signal_frame(isa, callee, thread)?,
        _ => by_table(isa, rule, callee, saved, thread)?,
    };
    let mut caller = slots.caller;
    caller.fp = restore(isa, slots.fp, caller.fp, thread)?;
    caller.extra = restore(isa, slots.extra, caller.extra, thread)?;
    caller.pc = restore(isa, slots.pc, caller.pc, thread)?;
    if isa == Isa::Arm64 {
        caller.pc &= ARM64_ADDRESS_BITS;
    }
    match (caller.pc, caller.fp) {
        (0, _) if ends_at_zero(rule, &caller) => Ok(None),
        (0, 0) => Err(UnwindError::ZeroFramePointer),
        (0, _) => Err(UnwindError::ZeroReturnAddress),
        _ => Ok(Some(caller)),
    }
}

/// Like [`step`], in a third of its instructions, for the rules that compilers give to most functions. Returns `None`
/// for any other rule, at the outermost frame and on an error, all of which are left to [`step`].
#[inline(always)]
pub fn plain_step(
    isa: Isa,
    rule: &Rule,
    callee: &Registers,
    memory: &mut impl Memory,
) -> Option<Registers> {
    let is_arm = isa == Isa::Arm64;
    if rule.details & !detail::SAVED_PLACES != 0
        || is_arm && (rule.extra == 0 || callee.flags & Registers::SP_UNKNOWN != 0)
    {
        return None;
    }
    let from = match rule.base {
        base::SP => callee.sp,
        base::FP => callee.fp,
        _ => return None,
    };
    let cfa = Some(from.wrapping_add_signed(rule.cfa.into()))
        .filter(|cfa| cfa & 7 == 0 && (*cfa > callee.sp || is_arm && *cfa == callee.sp))?;
    let mut saved_at = |offset: i32, unchanged: u64| match offset {
        0 => Some(unchanged),
        _ => memory.read_stack_word(cfa.wrapping_add_signed(offset.into()) & !7),
    };
    let fp = saved_at(rule.fp, callee.fp)?;
    let (extra, pc) = match is_arm {
        true => (callee.extra, saved_at(rule.extra, 0)? & ARM64_ADDRESS_BITS),
        false => (saved_at(rule.extra, callee.extra)?, saved_at(-8, 0)?),
    };
    let flags = Registers::BY_TABLE | callee.flags & Registers::ALL_KNOWN;
    (pc != 0).then_some(Registers { pc, sp: cfa, fp, extra, flags })
}

/// Whether a return address of zero marks the outermost frame, as some start code and fiber libraries have it do. Assembly
/// whose table leaves out its pushes gives a zero too, but seems to have no frame.
#[inline(always)]
fn ends_at_zero(rule: &Rule, caller: &Registers) -> bool {
    caller.flags & Registers::BY_TABLE != 0
        && caller.sp.is_multiple_of(16)
        && matches!(rule.base, base::SP | base::FP)
        && rule.cfa > 8
}

/// Reads the aligned word that contains `address`.
#[inline(always)]
fn stack_word(memory: &mut impl Memory, address: u64) -> Result<u64, UnwindError> {
    memory.read_stack_word(address & !7).ok_or(UnwindError::UnreadableStack)
}

/// Reads the register that is saved at `address`, or returns `unchanged` if the address is 0.
#[inline(always)]
fn restore(
    isa: Isa,
    address: u64,
    unchanged: u64,
    memory: &mut impl Memory,
) -> Result<u64, UnwindError> {
    if address == 0 {
        return Ok(unchanged);
    }
    let word = stack_word(memory, address)?;
    Ok(if isa == Isa::X86 { (word >> ((address & 4) * 8)) & 0xffff_ffff } else { word })
}

#[inline(always)]
fn by_frame_pointer(
    isa: Isa,
    may_leave_stack: bool,
    callee: &Registers,
) -> Result<SaveSlots, UnwindError> {
    let (width, record) = (if isa == Isa::X86 { 4 } else { 8 }, callee.fp);
    if record == 0 {
        return Err(UnwindError::ZeroFramePointer);
    }
    // The subtraction wraps for a frame record below the stack pointer, so a chain cannot loop.
    if record & (width - 1) != 0
        || !may_leave_stack && record.wrapping_sub(callee.sp) > MAX_FRAME_BYTES
    {
        return Err(UnwindError::NoRule);
    }
    let flags = if isa == Isa::Arm64 { Registers::SP_UNKNOWN } else { 0 };
    let caller = Registers { sp: record.wrapping_add(2 * width), flags, ..*callee };
    Ok(SaveSlots { caller, pc: record.wrapping_add(width), fp: record, extra: 0 })
}

/// Finds the registers of the code that a signal interrupted, in the `ucontext` that the kernel
/// pushed.
#[inline(always)]
fn by_signal_frame(
    isa: Isa,
    callee: &Registers,
    memory: &mut impl Memory,
) -> Result<SaveSlots, UnwindError> {
    if callee.flags & Registers::SP_UNKNOWN != 0 {
        return Err(UnwindError::UnknownRegister);
    }
    let [pc, sp, fp, extra] = if isa == Isa::Arm64 { [32, 31, 29, 30] } else { [16, 15, 10, 11] };
    let slot = |index: u64| callee.sp.wrapping_add(context_offset(isa) + 8 * index);
    let sp = stack_word(memory, slot(sp))?;
    let caller = Registers { sp, flags: Registers::INTERRUPTED | Registers::ALL_KNOWN, ..*callee };
    Ok(SaveSlots { caller, pc: slot(pc), fp: slot(fp), extra: slot(extra) })
}

#[inline(always)]
fn by_table(
    isa: Isa,
    rule: &Rule,
    callee: &Registers,
    saved: &SavedPlaces,
    thread: &mut (impl Memory + SampledRegisters),
) -> Result<SaveSlots, UnwindError> {
    let add = |address: u64, offset: i32| address.wrapping_add_signed(offset.into());
    let is_arm = isa == Isa::Arm64;
    let mut sp = callee.sp;
    if is_arm && callee.flags & Registers::SP_UNKNOWN != 0 {
        // The frame pointer points to this frame's record, and the rule says where in the frame that
        // record is, so together they give the stack pointer.
        sp = match rule.base {
            base::GO => callee.fp.wrapping_add(8),
            base::SP if rule.fp != 0 => {
                callee.fp.wrapping_add_signed(-i64::from(rule.fp) - i64::from(rule.cfa))
            }
            base::FP => sp,
            _ => return Err(UnwindError::UnknownRegister),
        };
    }
    let mut caller =
        Registers { flags: Registers::BY_TABLE | callee.flags & Registers::ALL_KNOWN, ..*callee };
    let in_register = match rule.base {
        base::REGISTER | base::RETURN_IN_REGISTER | base::STORED_BY_INDEX => {
            saved.register(isa, rule.operand, callee, thread)?
        }
        _ => 0,
    };
    let (from, addend) = match rule.base {
        base::SP | base::GO | base::CLONE | base::RETURN_IN_REGISTER => (sp, None),
        // Only a sample in padding or at a function's last instruction gets here.
        base::BEFORE_FUNCTION => (sp.wrapping_add(if is_arm { 0 } else { 8 }), None),
        base::PLT => {
            (sp.wrapping_add(if callee.pc & 15 >= u64::from(rule.operand) { 8 } else { 0 }), None)
        }
        base::FP => (callee.fp, None),
        base::RBX => (callee.extra, None),
        base::REGISTER => (in_register, None),
        base::STORED_BY_SP => (sp, Some(rule.operand)),
        base::STORED_BY_FP | base::STORED_IN_FRAME => (callee.fp, Some(rule.operand)),
        base::STORED_BY_INDEX => (sp.wrapping_add(in_register.wrapping_mul(8)), Some(8)),
        _ => return Err(UnwindError::UnsupportedRule),
    };
    let mut cfa = add(from, rule.cfa);
    if let Some(addend) = addend {
        cfa = stack_word(thread, cfa)?.wrapping_add(addend.into());
    }
    if cfa & 7 != 0 {
        return Err(UnwindError::MisalignedFrame);
    }
    // On x86-64 a frame that has made a call holds at least its own return address. Without that, the step would find the
    // one that this call has pushed, and so the same frame for ever.
    let must_move = !is_arm & (rule.base != base::RETURN_IN_REGISTER) & !callee.is_interrupted();
    if cfa < sp.wrapping_add(crate::barrier(must_move.into()) as u64) {
        return Err(UnwindError::NoProgress);
    }
    caller.sp = cfa;

    let slot = |offset: i32, by_sp: u16| {
        // A product takes the place of a branch, of which the verifier would follow both sides.
        let is_by_sp = crate::barrier(usize::from(rule.details / by_sp % 2)) as u64;
        let from = cfa.wrapping_add(sp.wrapping_sub(8).wrapping_sub(cfa).wrapping_mul(is_by_sp));
        if offset == 0 { 0 } else { add(from, offset) }
    };
    let (mut fp, mut extra) =
        (slot(rule.fp, detail::FP_BY_SP), slot(rule.extra, detail::EXTRA_BY_SP));
    if rule.base == base::STORED_BY_FP {
        fp = add(callee.fp, rule.fp);
    } else if rule.base == base::GO {
        let record = if is_arm { sp.wrapping_sub(8) } else { cfa.wrapping_sub(16) };
        fp = if callee.fp == record { record } else { 0 };
    }
    let mut pc = cfa.wrapping_sub(8);
    if rule.base == base::RETURN_IN_REGISTER {
        (caller.pc, pc) = (in_register, 0);
    } else if is_arm {
        // A call overwrites the link register, so only an interrupted frame can still have its return
        // address there.
        if extra == 0 && !callee.is_interrupted() {
            return Err(UnwindError::UnknownRegister);
        }
        (caller.pc, pc, extra) = (callee.extra, extra, 0);
    }
    Ok(SaveSlots { caller, pc, fp, extra })
}
