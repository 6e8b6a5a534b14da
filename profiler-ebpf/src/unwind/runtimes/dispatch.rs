//! Hands each native frame to the runtime that registered its address, and takes it back.

use bytemuck::Zeroable;

use super::{Block, CodeHints, FoundFrame, RuntimeStep, StepContext, Walker};
use crate::abi::{
    MAX_RANGES, MAX_RUNTIME_FRAMES, MAX_RUNTIMES, RuntimeFrame, RuntimeInstance, RuntimeSlot,
    RuntimeWalkState, Spans, UnwindError, WalkEnd, frame_flag, record_kind,
};
use crate::unwind::{Registers, Thread, Walk};
use crate::{barrier, opaque_zero};

/// The most steps of a walk with runtimes. This ends a list of hidden frames that loops.
pub const MAX_STEPS: usize = 64 * 64;

const TOO_DEEP: WalkEnd = WalkEnd::Failed(UnwindError::TooDeep);

/// What a step leaves for the caller's loop to do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Progress {
    /// The next step can follow.
    Continue,
    /// The next step can follow, and this one added a frame whose function may be new.
    NewFrame,
    /// The caller takes one [`Walk::step`], and calls [`RuntimeWalk::end_native`] if that was the last.
    Native,
    Done,
}

/// The runtimes' part of a walk. The state and the frames go into the ring as one record.
#[repr(C)]
#[derive(Zeroable)]
pub struct RuntimeWalk {
    pub state: RuntimeWalkState,
    pub frames: [RuntimeFrame; MAX_RUNTIME_FRAMES],
    pub block: Block,
    pub spans: Spans,
    pub hints: CodeHints,
    pub found: FoundFrame,
}

/// The value of `active_slot` after an entry frame, when the native frame is still to be unwound.
const HANDED_BACK: u32 = u32::MAX;

impl RuntimeWalkState {
    /// Starts a walk of the sample taken at `time`, once each slot has its instance.
    #[inline(always)]
    pub fn begin(&mut self, thread_pointer: u64, time: u64) {
        (self.kind, self.frame_count) = (record_kind::RUNTIME_FRAMES.into(), 0);
        (self.time, self.thread_pointer) = (time, thread_pointer);
        self.resume();
        for slot in &mut self.slots {
            slot.cursor.fill(opaque_zero());
            slot.is_open = slot.instance.walker;
            // This stands if the walk runs out of steps or of room.
            slot.walk_end = TOO_DEEP.to_byte().into();
        }
    }

    /// The runtime that takes the next step, if one has been chosen.
    #[inline(always)]
    pub fn active_instance(&self) -> Option<&RuntimeInstance> {
        Some(&self.slots.get(barrier((self.active_slot as usize).wrapping_sub(1)))?.instance)
    }

    /// Whether the next step is that of a JIT compiler, which reads the process's memory beyond its stack.
    pub fn is_in_jit_code(&self) -> bool {
        self.has_native_ended == 0 && self.active_instance().is_some_and(RuntimeInstance::is_jit)
    }

    /// Has a walk that was deferred go on with its native frames.
    #[inline(always)]
    pub fn resume(&mut self) {
        (self.active_slot, self.has_native_ended, self.drained_slots) = (0, 0, 0);
    }

    /// Chooses the runtime that takes the next step. The step itself is left for the next iteration,
    /// so that the verifier checks it once and not once for each range.
    #[inline(always)]
    fn choose_runtime<W: Walker>(
        &mut self,
        address: u64,
        walk: &mut Walk<impl Thread>,
    ) -> Progress {
        if self.has_native_ended != 0 {
            self.drained_slots += 1;
            self.active_slot = self.drained_slots;
            let is_last = self.drained_slots as usize > MAX_RUNTIMES;
            return if is_last { Progress::Done } else { Progress::Continue };
        }
        for (index, slot) in self.slots.iter().enumerate() {
            for range in 0..MAX_RANGES {
                if slot.is_open != 0 && slot.instance.range_holds(range, address) {
                    (self.active_slot, self.active_range) = (index as u32 + 1, range as u32);
                    return Progress::Continue;
                }
            }
        }
        let is_finder = |slot: &RuntimeSlot| slot.is_open != 0 && W::finds_own_code(&slot.instance);
        if let Some(index) = self.slots.iter().position(is_finder)
            && let Some(code) = walk.thread.code_without_rule(walk.header, address)
        {
            (self.active_slot, self.active_range) = (index as u32 + 1, code as u32);
            return Progress::Continue;
        }
        Progress::Native
    }

    #[inline(always)]
    fn hand_back(&mut self) -> Progress {
        self.active_slot = 0;
        if self.has_native_ended != 0 { Progress::Continue } else { Progress::Native }
    }
}

impl RuntimeWalk {
    /// Notes that the native walk has reached its root, has failed or is deferred. Each runtime then
    /// gives the frames that no native frame led to. An interpreter keeps those on its heap, where
    /// userspace could not find them later.
    #[inline(always)]
    pub fn end_native(&mut self) {
        self.state.has_native_ended = 1;
    }

    /// Runs the whole walk in a plain loop, and calls `before_step` in each iteration.
    pub fn run<W: Walker, T: Thread>(
        &mut self,
        walk: &mut Walk<T>,
        mut before_step: impl FnMut(&RuntimeWalkState, &mut Walk<T>),
    ) {
        for _ in 0..MAX_STEPS {
            before_step(&self.state, walk);
            match self.step::<W>(walk) {
                Progress::Native if !walk.step() => self.end_native(),
                Progress::Done => break,
                _ => {}
            }
        }
    }

    #[inline(always)]
    pub fn step<W: Walker>(&mut self, walk: &mut Walk<impl Thread>) -> Progress {
        let (state, address) = (&mut self.state, walk.registers.lookup_address());
        let index = match state.active_slot {
            0 => return state.choose_runtime::<W>(address, walk),
            HANDED_BACK => return state.hand_back(),
            number => barrier(number as usize - 1) % MAX_RUNTIMES,
        };
        let (slot, is_draining) = (&mut state.slots[index], state.has_native_ended != 0);
        if slot.is_open == 0 {
            return state.hand_back();
        }
        let context = StepContext {
            isa: walk.isa,
            instance: &slot.instance,
            cursor: &mut slot.cursor,
            range: (!is_draining).then_some(state.active_range),
            registers: walk.registers,
            thread_pointer: state.thread_pointer,
            block: &mut self.block,
            hints: &mut self.hints,
            found: &mut self.found,
        };
        let end = match W::step(context, &mut walk.thread) {
            Ok(step @ (RuntimeStep::Frame | RuntimeStep::Unwound)) => {
                let (frame, native_depth) = (&self.found.0, walk.header.user_frames);
                if step == RuntimeStep::Unwound {
                    let has_room = walk.push_frame(address);
                    state.has_native_ended |= u32::from(!has_room);
                    if !has_room || walk.registers.flags & Registers::IN_RUNTIME == 0 {
                        state.active_slot = 0;
                    }
                }
                match self.frames.get_mut(barrier(state.frame_count as usize)) {
                    None => TOO_DEEP,
                    Some(stored) => {
                        *stored = RuntimeFrame { native_depth, slot: index as u8, ..*frame };
                        state.frame_count += 1;
                        if frame.flags & frame_flag::ENTRY != 0 && state.has_native_ended == 0 {
                            state.active_slot = HANDED_BACK;
                        }
                        let is_new = frame.flags & frame_flag::SEEN_BEFORE == 0;
                        return if is_new { Progress::NewFrame } else { Progress::Continue };
                    }
                }
            }
            Ok(RuntimeStep::Hidden) => return Progress::Continue,
            Ok(RuntimeStep::HandBack) => {
                if is_draining {
                    // The slot stays open, for a walk that userspace resumes.
                    slot.walk_end = WalkEnd::Root.to_byte().into();
                }
                return state.hand_back();
            }
            Ok(RuntimeStep::Caller) => {
                state.active_slot = 0;
                state.has_native_ended |= u32::from(!walk.push_frame(address));
                return Progress::Continue;
            }
            Ok(RuntimeStep::Lost { doubtful }) => {
                walk.fail(UnwindError::BadRuntimeFrame);
                walk.header.user_frames = walk.header.user_frames.saturating_sub(doubtful);
                state.has_native_ended = 1;
                WalkEnd::Root
            }
            Ok(RuntimeStep::End(end)) => {
                (walk.header.walk_end, state.has_native_ended) = (end.to_byte(), 1);
                WalkEnd::Root
            }
            Ok(RuntimeStep::Root) => WalkEnd::Root,
            Err(error) => WalkEnd::Failed(error),
        };
        (slot.is_open, slot.walk_end) = (0, end.to_byte().into());
        state.hand_back()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::unwind::runtimes::StepResult;
    use crate::unwind::tests::{BASE, walk_with};
    use crate::unwind::{Memory, SampledRegisters};

    /// A JIT compiler whose frames have a method's id and then the return address, and no tables.
    struct Jit;

    impl Walker for Jit {
        fn step(context: StepContext, thread: &mut (impl Memory + SampledRegisters)) -> StepResult {
            let StepContext { registers, range: Some(_), .. } = context else {
                return Ok(RuntimeStep::HandBack);
            };
            let [id, pc] = thread.read_value(registers.sp).ok_or(UnwindError::BadRuntimeFrame)?;
            *registers = Registers { pc, sp: registers.sp + 16, flags: 0, ..*registers };
            Ok(context.found.unwound(RuntimeFrame { id, ..RuntimeFrame::default() }))
        }
    }

    #[test]
    fn a_runtime_takes_the_frames_in_its_range_and_hands_the_registers_back() {
        let mut instance = RuntimeInstance { walker: 1, load_bias: 0x500, ..Default::default() };
        instance.ranges[2] = [0, 0x100];
        // Native code at 0x10 was called by two JIT methods, and they by native code at 0x21.
        let stack = vec![0x511, 7, 0x521, 8, 0x21, 0x31];
        let (native, runtimes) = walk_with::<Jit>(instance, 0x10, BASE, stack);
        assert_eq!(native, [0x10, 0x510, 0x520, 0x20, 0x30]);
        let frames = runtimes.frames[..runtimes.state.frame_count as usize].iter();
        let found = Vec::from_iter(frames.map(|frame| (frame.id, frame.native_depth)));
        assert_eq!((found, runtimes.state.slots[0].end()), (vec![(7, 1), (8, 2)], WalkEnd::Root));
    }
}
