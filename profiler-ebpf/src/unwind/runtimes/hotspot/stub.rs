//! The step through generated code that is no method: intrinsics, adapters, dispatch stubs, and the stubs
//! through which Java code calls the JVM and is called by it. Few of them say how large their frames are.

use super::compiled::Built;
use super::{Blob, Extent, MAX_TRIES, Step, arm64, frame_kind, x86_64};
use crate::abi::RuntimeFrame;
use crate::unwind::call_site::follows_call;
use crate::unwind::runtimes::RuntimeStep;
use crate::unwind::{Isa, Memory, Registers, SampledRegisters};

/// The stub through which native code calls Java code lies within this distance of its return address.
const CALL_STUB_REACH: u64 = 192;
/// No stub's frame is larger, even if it saves every vector register.
const MAX_FRAME_BYTES: u64 = 8 << 10;

impl<T: Memory + SampledRegisters> Step<'_, T> {
    #[inline(always)]
    pub(super) fn through_stub(&mut self, blob: Blob, frame: RuntimeFrame) -> RuntimeStep {
        let (at, Registers { pc, sp, .. }) = (&self.layout.at, *self.registers);
        let bytes = blob.frame_bytes(at, self.block);
        let is_called_back = self.is_at_java_call();
        let caller = if pc.abs_diff(self.layout.call_stub_return) < CALL_STUB_REACH {
            self.caller_by_frame_pointer()
        } else if !self.registers.is_interrupted() && bytes != 0 {
            let caller = self.caller(self.extent(Built::All, sp, bytes));
            // Only the stub of a foreign function's upcall is between Java code and a native caller.
            Some(caller).filter(|caller| is_called_back || self.is_generated(caller.pc))
        } else {
            match &self.thread.read_value(self.block.word(at.blob_name)).unwrap_or([0; 4]) {
                b"Stub" if is_called_back => return self.through_return_barrier(),
                [0, ..] if is_called_back => None,
                _ if is_called_back => self.caller_by_frame_pointer(),
                name @ (b"vtab" | b"Inli" | b"Meth" | b"I2C/")
                    if self.registers.is_interrupted() =>
                {
                    return self.through_jump(frame, name == b"I2C/");
                }
                // The JVM itself calls this one, to flush the instruction cache.
                b"flus" => Some(self.caller(self.no_frame())),
                _ if self.isa == Isa::Arm64 => self.caller_on_arm64(blob),
                _ => match self.search_on_x86_64(blob) {
                    None => return self.try_again(frame),
                    found => found,
                },
            }
        };
        self.leave(frame, caller)
    }

    #[inline(always)]
    fn caller_by_frame_pointer(&mut self) -> Option<Registers> {
        let Registers { pc, sp, fp, .. } = *self.registers;
        let built = match self.isa {
            _ if !self.registers.is_interrupted() => None,
            Isa::Arm64 => match self.thread.read_value(pc) {
                Some(arm64::SET_FP) => Some(Built::Record),
                Some(arm64::RET) => Some(Built::Nothing),
                _ => None,
            },
            _ => x86_64::built(pc, 0, self.thread),
        };
        let extent = match built {
            Some(built) => self.extent(built, sp, 0),
            None if fp.wrapping_sub(sp) > MAX_FRAME_BYTES => return None,
            None => Extent { top: fp.wrapping_add(16), has_record: true },
        };
        Some(self.caller(extent))
    }

    /// A stub that is between a call and its method builds no frame. An adapter to the interpreter does make room
    /// for the arguments, after it has put the caller's stack pointer in a register.
    #[inline(always)]
    fn through_jump(&mut self, frame: RuntimeFrame, is_adapter: bool) -> RuntimeStep {
        let (pc, mut caller) = (self.registers.pc, self.caller_without_frame());
        let has_moved_sp = is_adapter
            && match self.isa {
                Isa::Arm64 => arm64::has_set_sender_sp(
                    pc,
                    self.layout.at.sender_sp_register,
                    self.block,
                    self.thread,
                ),
                _ => x86_64::has_set_sender_sp(pc, self.block, self.thread),
            };
        if let Some(sender_sp) = self.passed_sender_sp().filter(|_| has_moved_sp) {
            caller.sp = sender_sp;
        }
        let step = self.leave(frame, self.is_generated(caller.pc).then_some(caller));
        self.cursor.is_at_java_call = 1;
        step
    }

    /// A virtual thread that has been resumed has only its inner frames on the stack. The outermost of those
    /// returns to a stub that fetches more, and above it is the call with which the carrier thread entered it.
    #[inline(always)]
    fn through_return_barrier(&mut self) -> RuntimeStep {
        let frame = RuntimeFrame { owner: frame_kind::ON_HEAP, ..RuntimeFrame::default() };
        let top = (self.registers.sp & !15).wrapping_add(16 + 8 * self.cursor.tries);
        let caller = self.caller(Extent { top, has_record: true });
        match self.is_java_return(caller.pc) {
            true => self.leave(frame, Some(caller)),
            false => self.try_again(frame),
        }
    }

    /// The link register has the return address until the stub itself calls, and it has a frame record by then.
    #[inline(always)]
    fn caller_on_arm64(&mut self, blob: Blob) -> Option<Registers> {
        let (in_record, in_register) =
            (self.caller_by_frame_pointer(), self.caller(self.no_frame()));
        let is_own = (blob.start..blob.end(&self.layout.at, self.block)).contains(&in_register.pc);
        if self.registers.is_interrupted()
            && !is_own
            && follows_call(Isa::Arm64, in_register.pc, self.thread)
        {
            return in_record.filter(|caller| caller.pc == in_register.pc).or(Some(in_register));
        }
        in_record.filter(|caller| self.is_generated(caller.pc))
    }

    /// Tries one place for the return address, which must follow a call into this very blob. The first two
    /// places are above the frame pointer, and the others go up from the stack pointer.
    #[inline(always)]
    fn search_on_x86_64(&mut self, blob: Blob) -> Option<Registers> {
        let (at, Registers { sp, fp, .. }, tries) =
            (&self.layout.at, *self.registers, self.cursor.tries);
        let slot = match tries {
            0 | 1 if fp.wrapping_sub(sp) > MAX_FRAME_BYTES => return None,
            0 | 1 => fp.wrapping_add(8 + 8 * tries),
            MAX_TRIES => return self.native_caller_on_x86_64(),
            _ => sp.wrapping_add(8 * (tries - 2)),
        };
        let address = Some(self.word(slot)).filter(|address| self.is_generated(*address))?;
        let target = x86_64::call_target(address, self.thread)
            .filter(|target| (blob.start..blob.end(at, self.block)).contains(target))?;
        let saves_fp = blob.frame_bytes(at, self.block) != 0
            || self.thread.read_value(target) == Some(x86_64::PUSH_RBP);
        Some(self.caller(Extent { top: slot.wrapping_add(8), has_record: saves_fp && slot != sp }))
    }

    /// The JVM calls a few stubs itself, through pointers. Those have a small frame or none.
    #[inline(always)]
    fn native_caller_on_x86_64(&mut self) -> Option<Registers> {
        let Registers { sp, fp, .. } = *self.registers;
        let caller = self.caller(match fp.wrapping_sub(sp) {
            ..=64 => Extent { top: fp.wrapping_add(16), has_record: true },
            _ => self.no_frame(),
        });
        let is_native = self.registers.is_interrupted() && !self.is_generated(caller.pc);
        (is_native && x86_64::follows_indirect_call(caller.pc, self.thread)).then_some(caller)
    }
}
