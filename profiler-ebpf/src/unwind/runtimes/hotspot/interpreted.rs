//! The step through the frame of an interpreted method. The interpreter keeps a frame pointer, except for a
//! few instructions after a call and before a return.

use super::{Extent, Step, arm64, frame_kind, method, x86_64};
use crate::abi::RuntimeFrame;
use crate::unwind::runtimes::RuntimeStep;
use crate::unwind::{Isa, Memory, Registers, SampledRegisters};

/// How far below the frame pointer the caller's stack pointer and the method are stored.
const SENDER_SP_BYTES: u64 = 8;
const METHOD_BYTES: u64 = 24;
/// A method has at most 65,535 local variables, and as many operands.
const MAX_FRAME_BYTES: u64 = 2 << 20;

impl<T: Memory + SampledRegisters> Step<'_, T> {
    #[inline(always)]
    pub(super) fn through_interpreted(&mut self) -> Option<RuntimeStep> {
        let Registers { sp, fp, flags, .. } = *self.registers;
        let (mut caller, mut method, mut bytecode) = (None, 0, 0);
        if flags & Registers::SAMPLED != 0 {
            if let Some(returned_to) = self.caller_if_returning() {
                // Nothing tells any more which method this was, so the return is charged to its call.
                *self.registers = returned_to;
                self.cursor.is_at_java_call = 1;
                return self.is_generated(returned_to.pc).then_some(RuntimeStep::Hidden);
            }
            let [in_method, in_bytecode] = match self.isa {
                Isa::Arm64 => [arm64::METHOD, arm64::BYTECODE],
                _ => [x86_64::RBX, x86_64::R13],
            };
            (caller, bytecode) = (self.caller_if_entering(), self.register(in_bytecode));
            if caller.is_some() || fp.wrapping_sub(sp) < METHOD_BYTES {
                method = self.register(in_method);
            }
        }
        let is_built = caller.is_none();
        if is_built {
            if fp.wrapping_sub(sp) > MAX_FRAME_BYTES {
                return None;
            } else if method == 0 {
                method = self.word(fp.wrapping_sub(METHOD_BYTES));
            }
            // An adapter has moved the stack pointer of a compiled caller, and this frame has the old one.
            let top = fp.wrapping_add(16);
            let sp = self.word(fp.wrapping_sub(SENDER_SP_BYTES)).max(top);
            caller = Some(Registers { sp, ..self.caller(Extent { top, has_record: true }) });
        }

        let at = &self.layout.at;
        if method != self.cursor.last_method.address || method == 0 {
            self.cursor.last_method = method::identify(at, method, self.block, self.thread)?;
        }
        let method::Identity { check, code, code_bytes, .. } = self.cursor.last_method;
        if bytecode.wrapping_sub(code) >= code_bytes && is_built {
            bytecode = self.word(fp.wrapping_sub(8 * u64::from(at.bcp_slot)));
        }
        let index = bytecode.wrapping_sub(code);
        let frame = RuntimeFrame {
            id: method,
            owner: frame_kind::INTERPRETED,
            check,
            position: if is_built && index < code_bytes { index as u32 + 1 } else { 1 },
            ..RuntimeFrame::default()
        };
        let caller = caller.filter(|caller| self.is_generated(caller.pc));
        Some(self.leave(frame, caller))
    }

    /// Returns the caller's stack pointer, if the register in which a callee gets it points into the stack.
    #[inline(always)]
    pub(super) fn passed_sender_sp(&mut self) -> Option<u64> {
        let sender_sp = self.register(self.layout.at.sender_sp_register as u8);
        let distance = (sender_sp.wrapping_sub(self.registers.sp) as i64).unsigned_abs();
        (distance < MAX_FRAME_BYTES).then_some(sender_sp)
    }

    /// Returns the caller of code that has no frame, and may have moved the return address to make room for
    /// arguments or local variables.
    #[inline(always)]
    pub(super) fn caller_without_frame(&mut self) -> Registers {
        let mut caller = self.caller(self.no_frame());
        if self.isa != Isa::Arm64 && !self.is_generated(caller.pc) {
            (caller.pc, caller.sp) = (self.register(x86_64::RAX), self.registers.sp);
        }
        caller
    }

    #[inline(always)]
    fn caller_if_entering(&mut self) -> Option<Registers> {
        let (Registers { pc, sp, fp, .. }, [start, size]) =
            (*self.registers, self.layout.method_entries);
        let sender_sp = self.passed_sender_sp().filter(|_| pc.wrapping_sub(start) < size)?;
        // On x86-64 that register gets the bytecode's address as the frame is built. On arm64 it stays.
        let stored = self.word(fp.wrapping_sub(METHOD_BYTES));
        if self.isa == Isa::Arm64 && stored == self.register(arm64::METHOD) {
            return None;
        }
        let caller = self.caller_without_frame();
        if self.isa == Isa::Arm64 && caller.pc.wrapping_sub(start) < size {
            // The link register is left from a call that the entry code has made with a whole frame.
            return None;
        }
        let has_record = fp.wrapping_sub(sp) <= if self.isa == Isa::Arm64 { 96 } else { 16 }
            && self.word(fp.wrapping_add(8)) == caller.pc;
        Some(Registers { sp: sender_sp, fp: if has_record { self.word(fp) } else { fp }, ..caller })
    }

    #[inline(always)]
    fn caller_if_returning(&mut self) -> Option<Registers> {
        let (pc, mut caller) = (self.registers.pc, self.caller(self.no_frame()));
        if self.isa == Isa::Arm64 {
            let [this, next]: [u32; 2] = self.thread.read_value(pc)?;
            if this != arm64::RET {
                caller.sp =
                    self.register(arm64::source_of_sp(this).filter(|_| next == arm64::RET)?);
            }
            // The interpreter's own subroutines return too, with the method's frame in place.
            return Some(caller).filter(|caller| !self.is_in_interpreter(caller.pc));
        }
        // After `leave`, the return address is popped into r13, and rbx has the caller's stack pointer.
        if self.thread.read_value(pc) != Some(x86_64::POP_R13) {
            caller.pc = self.register(x86_64::R13);
        }
        caller.sp = self.register(x86_64::RBX);
        let is_near = caller.sp.wrapping_sub(self.registers.sp).wrapping_add(8) < MAX_FRAME_BYTES;
        (is_near && self.is_generated(caller.pc)).then_some(caller)
    }
}
