//! The walk of one user stack, a step at a time. The caller has the loop: a bounded one in the BPF
//! program, and a plain one in userspace.

use super::saved::context_offset;
use super::{
    CodeWithoutRule, Isa, Memory, Registers, Rule, SampledRegisters, SavedPlaces, base, call_site,
    native,
};
use crate::abi::{MAX_USER_FRAMES, SampleHeader, UnwindError, WalkEnd};

/// What differs between a walk in the kernel and one in userspace.
pub trait Thread: Memory + SampledRegisters {
    /// Returns the unwind rule of the frame that has these registers, or `None` if only userspace
    /// can find it.
    fn find_rule(&mut self, header: &SampleHeader, registers: &Registers) -> Option<Rule>;

    /// Returns `None` if the code at `address` has an unwind rule.
    fn code_without_rule(&mut self, _: &SampleHeader, _address: u64) -> Option<CodeWithoutRule> {
        None
    }

    /// Whether a function may return to this address. If the BPF program says no, userspace decides.
    #[inline(always)]
    fn is_return_address(&mut self, isa: Isa, address: u64) -> bool
    where
        Self: Sized,
    {
        call_site::follows_call(isa, address, self)
            || call_site::is_sigreturn_trampoline(isa, address, self)
    }

    /// Stores the address of the user frame that follows those that `header` counts.
    fn store_frame(&mut self, header: &SampleHeader, address: u64);
}

pub struct Walk<'a, T> {
    pub isa: Isa,
    /// The walk counts its frames here, and says here why it stopped.
    pub header: &'a mut SampleHeader,
    /// The registers of the frame that the walk is at.
    pub registers: &'a mut Registers,
    pub saved: &'a mut SavedPlaces,
    pub thread: T,
}

impl<T: Thread> Walk<'_, T> {
    /// Adds the present frame and moves to its caller. Returns whether there is a caller.
    #[inline(always)]
    pub fn step(&mut self) -> bool {
        let Some(rule) = self.thread.find_rule(self.header, self.registers) else {
            return self.end(WalkEnd::Deferred);
        };
        if rule.base == base::FP_FALLBACK && self.header.frames_before_fallback == 0 {
            self.header.frames_before_fallback = u32::from(self.header.user_frames) + 1;
        }
        self.step_by(&rule)
    }

    /// Like [`Self::step`], with a rule that the caller has chosen.
    #[inline(always)]
    pub fn step_by(&mut self, rule: &Rule) -> bool {
        let frame = &*self.registers;
        if rule.base == base::BEFORE_FUNCTION && frame.flags & Registers::BY_TABLE != 0 {
            return self.end(WalkEnd::Root);
        }
        let mut caller = native::step(self.isa, rule, frame, self.saved, &mut self.thread);
        if rule.needs_check(frame) {
            if let Ok(Some(Registers { pc, .. })) = caller
                && !self.thread.is_return_address(self.isa, pc)
            {
                caller = Err(UnwindError::NotAfterCall);
            }
            // The code may be paged out or new, or the frame may be a fiber's first.
            if caller.is_err() && !T::IS_LATE {
                return self.end(WalkEnd::Deferred);
            }
        }
        if !self.push_frame(frame.frame_address(rule)) {
            return false;
        }
        match caller {
            Ok(Some(caller)) => {
                match rule.base {
                    base::SIGNAL => {
                        self.saved.restart(self.registers.sp.wrapping_add(context_offset(self.isa)))
                    }
                    _ => self.saved.note(rule, caller.sp),
                }
                *self.registers = caller;
                true
            }
            Ok(None) => self.end(WalkEnd::Root),
            Err(error) => self.end(WalkEnd::Failed(error)),
        }
    }

    /// Like [`Self::step_by`] if [`native::plain_step`] can take the step. Otherwise it returns false and changes nothing.
    #[inline(always)]
    pub fn try_plain_step(&mut self, rule: &Rule) -> bool {
        let Some(caller) = native::plain_step(self.isa, rule, self.registers, &mut self.thread)
        else {
            return false;
        };
        if usize::from(self.header.user_frames) >= MAX_USER_FRAMES {
            return false;
        }
        self.push_frame(self.registers.lookup_address());
        *self.registers = caller;
        self.saved.note(rule, caller.sp);
        true
    }

    /// Adds the present frame as the last one, and returns false.
    #[inline(always)]
    pub fn fail(&mut self, error: UnwindError) -> bool {
        self.push_frame(self.registers.lookup_address()) && self.end(WalkEnd::Failed(error))
    }

    /// Returns false, and ends the walk, if there is no room for the frame.
    #[inline(always)]
    pub(super) fn push_frame(&mut self, address: u64) -> bool {
        if usize::from(self.header.user_frames) >= MAX_USER_FRAMES {
            return self.end(WalkEnd::Failed(UnwindError::TooDeep));
        }
        self.thread.store_frame(self.header, address);
        self.header.user_frames += 1;
        true
    }

    #[inline(always)]
    fn end(&mut self, end: WalkEnd) -> bool {
        self.header.walk_end = end.to_byte();
        false
    }
}
