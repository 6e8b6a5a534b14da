//! Finds the top of the Erlang stack, and the native frame at which the walk passes to that stack.

use bytemuck::{Pod, Zeroable};

use super::super::machine_code::{Pattern, find_first};
use super::super::reading::read;
use super::{Step, owner, stage};
use crate::abi::{UnwindError, WalkEnd};
use crate::unwind::runtimes::RuntimeStep;
use crate::unwind::{CodeWithoutRule, Memory, Registers, SampledRegisters};
use crate::{barrier, mask_if_at_most};

const DIRTY_SCHEDULER: u32 = 0;
const GENERATED: u32 = CodeWithoutRule::Generated as u32;
/// A scheduler has its `ErtsSchedulerRegisters` on its thread's stack, just above the frames of the C code that JIT code
/// calls. rbx points no further than this into them.
const MAX_RBX_OFFSET: u64 = 256;
/// A scheduler's thread has at least this much stack, unless the user asks for less.
const MAX_NATIVE_BYTES: u64 = 128 << 10;
const SEARCHED_MEMBERS: u16 = 16;
const MAX_STACK_BYTES: u64 = 1 << 32;
/// JIT code goes back to the Erlang stack by `mov %rbp, %rsp` or by `mov N(%r13), %rsp`. After the scheduler has
/// returned a process, `mov %rax, %r13` comes first.
const FROM_RBP: [u8; 3] = [0x48, 0x89, 0xec];
const FROM_PROCESS: [u8; 3] = [0x49, 0x8b, 0x65];
const NEXT_PROCESS: [u8; 3] = [0x49, 0x89, 0xc5];

/// The parts of a thread's `ErtsSchedulerData`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Scheduler {
    registers: u64,
    process: u64,
}

impl Scheduler {
    /// Whether a frame is in the BEAM's JIT code. C code, and any code that a NIF has generated, runs further down the
    /// thread's stack.
    #[inline(always)]
    fn runs_jit_code(&self, frame: &Registers) -> bool {
        let is_in_native_frames =
            (1..MAX_NATIVE_BYTES).contains(&self.registers.wrapping_sub(frame.sp));
        frame.extra.wrapping_sub(self.registers) <= MAX_RBX_OFFSET && !is_in_native_frames
    }
}

impl<T: Memory + SampledRegisters> Step<'_, T> {
    #[inline(always)]
    fn scheduler(&mut self, thread_pointer: u64) -> Option<Scheduler> {
        let instance = self.instance;
        let variable =
            instance.state.address(instance.load_bias, thread_pointer, self.thread).ok()??;
        let data: u64 = self.thread.read_value(variable)?;
        let process = read(self.thread, data, self.layout.at.current_process).ok()?;
        Some(Scheduler { registers: self.thread.read_value(data)?, process })
    }

    /// Starts with the address at `pc`, and goes on with the words from `top` on.
    #[inline(always)]
    fn start_at(&mut self, pc: u64, top: u64) -> Option<RuntimeStep> {
        // Of the members that follow a process's stack pointer, the nearest above that is the end of its heap and stack.
        let members = self
            .cursor
            .scheduler
            .process
            .wrapping_add(u64::from(self.layout.at.process_stack) + 16);
        self.block.load(self.thread, members, 8 * SEARCHED_MEMBERS).ok()?;
        let mut size = MAX_STACK_BYTES;
        for index in 0..barrier(SEARCHED_MEMBERS.into()) as u16 {
            // A stale term may point anywhere, and its tag moves it out of reach.
            let word = self.block.word(8 * index);
            let distance = (word.wrapping_sub(top) % (1 << 62)) | ((word % 8) * MAX_STACK_BYTES);
            size -= size.wrapping_sub(distance) & mask_if_at_most(distance, size) as u64;
        }
        (self.cursor.pc, self.cursor.next, self.cursor.bottom) = (pc, top, top.wrapping_add(size));
        (size < MAX_STACK_BYTES).then(|| self.go_on(stage::FIND_MODULE))
    }

    #[inline(always)]
    fn saved_top(&mut self, scheduler: &Scheduler) -> Option<u64> {
        read(self.thread, scheduler.process, self.layout.at.process_stack).ok()
    }

    /// Returns `None` if the frame is not the one at which the walk passes to the Erlang stack.
    #[inline(always)]
    pub(super) fn start(
        &mut self,
        range: Option<u32>,
        frame: &Registers,
        thread_pointer: u64,
    ) -> Option<RuntimeStep> {
        let scheduler = self.scheduler(thread_pointer)?;
        self.cursor.scheduler = scheduler;
        let (mut pc, mut fp) = (frame.pc, Some(frame.fp));
        let is_interrupted = frame.is_interrupted();
        let mut is_in_call = !is_interrupted;
        match range {
            Some(DIRTY_SCHEDULER) => {
                let top = self.saved_top(&scheduler)?;
                self.cursor.words = 1;
                return self.start_at(0, top);
            }
            None | Some(GENERATED) if scheduler.runs_jit_code(frame) => {}
            None => {
                // The native walk has stopped short, and the Erlang stack will have changed before userspace goes on.
                pc = self.thread.read_stack_word(scheduler.registers.wrapping_sub(8) & !7)?;
                (fp, is_in_call) = (None, true);
            }
            Some(_) => return None,
        }
        let first = if is_in_call { pc } else { pc.wrapping_add(1) };
        self.cursor.words = is_in_call.into();
        if !is_in_call && frame.sp != scheduler.registers {
            return self.start_at(first, frame.sp);
        }
        let patterns = [FROM_RBP, FROM_PROCESS, NEXT_PROCESS].map(|bytes| Pattern(bytes, [0; 3]));
        let found = find_first(pc, patterns, self.block, self.thread);
        let top = match found.and_then(|address| self.thread.read_value(address)) {
            Some(FROM_RBP) => fp?,
            Some(FROM_PROCESS) if scheduler.process != 0 => self.saved_top(&scheduler)?,
            Some(NEXT_PROCESS) => return Some(self.end_in_scheduler()),
            _ => return range.map(|_| self.end_in_scheduler()),
        };
        self.start_at(first, top)
    }

    #[inline(always)]
    pub(super) fn end_in_scheduler(&mut self) -> RuntimeStep {
        self.end(WalkEnd::Root);
        self.frame_of(owner::SCHEDULER)
    }

    /// Ends the stack, or leaves that for when a deferred walk has come to the JIT code.
    #[inline(always)]
    pub(super) fn finish(&mut self, range: Option<u32>, frame: &Registers) -> RuntimeStep {
        let has_root = self.cursor.end == WalkEnd::Root.to_byte().into();
        let end =
            if has_root { WalkEnd::Root } else { WalkEnd::Failed(UnwindError::BadRuntimeFrame) };
        match range {
            Some(DIRTY_SCHEDULER) => RuntimeStep::End(end),
            Some(GENERATED) if self.cursor.scheduler.runs_jit_code(frame) => RuntimeStep::End(end),
            _ => RuntimeStep::HandBack,
        }
    }
}
