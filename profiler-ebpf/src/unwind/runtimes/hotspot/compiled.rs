//! The step through the frame of a compiled method, or of the wrapper of a native one.

use super::super::hints::Hint;
use super::{Blob, Extent, Step, arm64, frame_kind, x86_64};
use crate::abi::{RuntimeFrame, frame_flag};
use crate::unwind::runtimes::RuntimeStep;
use crate::unwind::{Isa, Memory, Registers, SampledRegisters};

/// How far a method has built its frame, or has removed it again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Built {
    Nothing,
    /// The stack pointer is at the saved frame pointer and the return address.
    Record,
    /// The stack pointer has been lowered, and the frame record is not stored.
    Space,
    All,
}

impl<T: Memory + SampledRegisters> Step<'_, T> {
    /// Most frames are at calls that an earlier walk has passed. One read confirms that the code is the same.
    #[inline(always)]
    pub(super) fn through_known_call(&mut self) -> Option<RuntimeStep> {
        let (at, Registers { pc, sp, .. }) = (&self.layout.at, *self.registers);
        let hint = self.hints.get(self.instance, pc).filter(|_| self.is_at_java_call())?;
        let (id, Hint { check, position, small: serial, large: frame_bytes }) = (hint.id(pc), hint);
        self.block.load(self.thread, id, u64::from(at.compile_id) + 4).ok()?;
        if self.block.at(at.block_used) as u8 != 1 || self.block.at(at.compile_id) as u32 != serial
        {
            return None;
        }
        let (owner, flags) = (frame_kind::COMPILED, frame_flag::SEEN_BEFORE);
        let frame = RuntimeFrame { id, owner, check, position, flags, ..RuntimeFrame::default() };
        let caller = self.caller(Extent { top: sp.wrapping_add(frame_bytes), has_record: true });
        if !self.is_generated(caller.pc) {
            return None;
        }
        *self.registers = Registers { flags: Registers::IN_RUNTIME, ..caller };
        self.cursor.run_length += 1;
        Some(self.found.unwound(frame))
    }

    #[inline(always)]
    pub(super) fn through_compiled(&mut self, blob: Blob, mut frame: RuntimeFrame) -> RuntimeStep {
        let (at, pc) = (&self.layout.at, self.registers.pc);
        let mut sp = self.registers.sp.wrapping_add(8 * self.cursor.tries);
        let (bytes, mut built) = (blob.frame_bytes(at, self.block), Built::All);
        let is_exact = self.is_at_java_call();
        if self.registers.is_interrupted() {
            // The methods that link the call of a method handle only jump to their target.
            built = if bytes == 0 { Built::Nothing } else { self.built_by_method(blob) };
        } else if pc == blob.address(at, self.block, at.deopt_handler)
            || pc == blob.address(at, self.block, at.deopt_mh_handler)
        {
            // The return address of a deoptimized frame has been replaced, and is kept in the frame.
            let slot = sp.wrapping_add((self.block.at(at.original_pc) as u32).into());
            frame.position = self.word(slot).wrapping_sub(blob.start).wrapping_sub(1) as u32;
        } else if is_exact {
            let RuntimeFrame { check, position, .. } = frame;
            let serial = self.block.at(at.compile_id) as u32;
            self.hints.set(
                self.instance,
                pc,
                Hint { check, position, small: serial, large: bytes },
            );
        }
        if !is_exact && built == Built::All {
            sp = sp.wrapping_add(match self.isa {
                Isa::Arm64 => arm64::pushed_around_call(pc, self.thread),
                _ => x86_64::spilled(pc, self.block, self.thread).unwrap_or(0),
            });
        }
        let caller = self.caller(self.extent(built, sp, bytes));
        let is_believed = match self.cursor.tries {
            0 => self.is_generated(caller.pc),
            _ => self.is_java_return(caller.pc),
        };
        // A search that goes past the return address would find an outer one, and skip a caller.
        let is_last_try = self.cursor.tries >= if self.isa == Isa::Arm64 { 32 } else { 2 };
        if is_believed || is_exact || is_last_try || built != Built::All {
            self.leave(frame, is_believed.then_some(caller))
        } else {
            // The method has pushed something below its frame in a way that we do not recognize.
            self.try_again(frame)
        }
    }

    #[inline(always)]
    pub(super) fn extent(&self, built: Built, sp: u64, bytes: u64) -> Extent {
        match built {
            Built::Nothing => self.no_frame(),
            Built::Record => Extent { top: sp.wrapping_add(16), has_record: true },
            _ => Extent { top: sp.wrapping_add(bytes), has_record: built == Built::All },
        }
    }

    #[inline(always)]
    fn built_by_method(&mut self, blob: Blob) -> Built {
        let (at, pc) = (&self.layout.at, self.registers.pc);
        let code = blob.address(at, self.block, at.code_begin);
        let verified_entry = match at.immutable_data {
            0 => self.block.word(at.verified_entry),
            _ => code.wrapping_add((self.block.at(at.verified_entry) as u16).into()),
        };
        let complete = code.wrapping_add_signed((self.block.at(at.frame_complete) as i16).into());
        let prologue_left = complete.saturating_sub(pc);
        match self.isa {
            _ if pc <= verified_entry => Some(Built::Nothing),
            Isa::Arm64 => arm64::built(pc, prologue_left, self.thread),
            _ => x86_64::built(pc, prologue_left, self.thread),
        }
        .unwrap_or(Built::All)
    }
}
