//! Walks the frames of Erlang's BEAM on x86-64. Each Erlang process has a stack of its own, on which its JIT code
//! runs. That stack has only terms and return addresses, which the low bits of each word tell apart. C code runs on the
//! thread's stack, where a single return address leads into JIT code.
//!
//! The walk ends with the Erlang process's outermost function. An instance's one range is the loop of a dirty
//! scheduler, which is C code that works for an Erlang process.

pub mod modules;
mod stack_pointer;

use bytemuck::{Pod, Zeroable};

use super::hints::Hint;
use super::machine_code::{Pattern, find_last};
use super::reading::{BAD, cursor, layout};
use super::{Block, CodeHints, FoundFrame, RuntimeStep, StepContext, StepResult, Walker};
use crate::abi::{MAX_RUNTIME_FRAMES, RuntimeFrame, RuntimeInstance, WalkEnd, frame_flag};
use crate::barrier;
use crate::unwind::{Isa, Memory, Registers, SampledRegisters};
use modules::Module;
use stack_pointer::Scheduler;

/// The `walker` of an instance of the BEAM.
pub const ID: u32 = 8;

/// The owner of a frame is the header of its module, and its id the start of its function, unless the owner is one of these.
pub mod owner {
    /// Code that the BEAM has generated for all functions to share.
    pub const STUB: u64 = 1;
    /// The work of a scheduler between two Erlang processes.
    pub const SCHEDULER: u64 = 2;
    /// The middle of a deep stack, which is not read.
    pub const SKIPPED: u64 = 3;
}

layout! {
    /// The offsets of members. The last two are for userspace.
    pub struct Offsets {
        header_functions, current_process, process_stack, has_frame_pointers, atom_segments, has_atoms_in_binaries,
    } and 2 unused
}

/// The addresses of variables, and of the code to which a process's outermost function returns. An instance's `state`
/// leads to the thread's `ErtsSchedulerData`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Layout {
    pub active_code_index: u64,
    /// For each code index, the sorted ranges of all modules.
    pub ranges: u64,
    pub atom_table: u64,
    pub normal_exit: u64,
    pub at: Offsets,
}

/// Of a deeper stack, this many words or frames are read from its top, and then its outermost words. A function that
/// recurses over a long list so keeps its callers.
const INNER_WORDS: u32 = 8 << 10;
const INNER_FRAMES: u32 = 500;
const OUTER_WORDS: u64 = 500;
const _: () = assert!(INNER_FRAMES as usize + (OUTER_WORDS as usize) < MAX_RUNTIME_FRAMES);
const WORDS_PER_STEP: usize = 16;

mod stage {
    pub const START: u32 = 0;
    /// The next word of the stack that may be a return address is to be found.
    pub const SCAN: u32 = 1;
    pub const FIND_MODULE: u32 = 2;
    pub const FIND_FUNCTION: u32 = 3;
    /// The first function has been found, whose frame may not be filled in yet.
    pub const SKIP_FRAME: u32 = 4;
    pub const ENDED: u32 = 5;
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct BeamCursor {
    /// The address of the next word of the Erlang stack.
    next: u64,
    /// The address at which that stack ends, and some other process's may start.
    bottom: u64,
    /// The last word that may be a return address, or else one more than the address of the sampled instruction.
    pc: u64,
    /// The module of the last frame, which has been read in this walk.
    module: Module,
    function: u64,
    scheduler: Scheduler,
    stage: u32,
    /// Why the stack ended, as [`WalkEnd::to_byte`] gives it.
    end: u32,
    frames: u32,
    words: u32,
}

/// What one step has to work with.
struct Step<'a, T> {
    instance: &'a RuntimeInstance,
    layout: &'a Layout,
    cursor: &'a mut BeamCursor,
    block: &'a mut Block,
    hints: &'a mut CodeHints,
    found: &'a mut FoundFrame,
    thread: &'a mut T,
}

impl<T: Memory + SampledRegisters> Step<'_, T> {
    #[inline(always)]
    fn go_on(&mut self, stage: u32) -> RuntimeStep {
        self.cursor.stage = stage;
        RuntimeStep::Hidden
    }

    #[inline(always)]
    fn end(&mut self, end: WalkEnd) -> RuntimeStep {
        self.cursor.end = end.to_byte().into();
        self.go_on(stage::ENDED)
    }

    #[inline(always)]
    fn give(&mut self, owner: u64, check: u64, flags: u8) -> RuntimeStep {
        let BeamCursor { pc, function: id, frames, .. } = *self.cursor;
        self.cursor.stage = if frames == 0 { stage::SKIP_FRAME } else { stage::SCAN };
        self.cursor.frames += 1;
        let position = pc.wrapping_sub(1).wrapping_sub(id) as u32;
        self.found.frame(RuntimeFrame {
            id,
            owner,
            check,
            position,
            flags,
            ..RuntimeFrame::default()
        })
    }

    #[inline(always)]
    fn frame_of(&mut self, owner: u64) -> RuntimeStep {
        self.found.frame(RuntimeFrame { owner, check: owner, ..RuntimeFrame::default() })
    }

    /// Passes an address that is in no function. Only the sampled instruction gets a frame for that.
    #[inline(always)]
    fn pass_stub(&mut self) -> RuntimeStep {
        self.cursor.stage = stage::SCAN;
        if self.cursor.words == 0 { self.frame_of(owner::STUB) } else { RuntimeStep::Hidden }
    }

    /// A function that calls itself from the same place many times over gets one frame, as in Erlang's own stack traces.
    #[inline(always)]
    fn scan(&mut self) -> RuntimeStep {
        let outer = self.cursor.bottom.wrapping_sub(8 * OUTER_WORDS);
        if (self.cursor.words >= INNER_WORDS || self.cursor.frames >= INNER_FRAMES)
            && self.cursor.next < outer
        {
            self.cursor.next = outer;
            return self.frame_of(owner::SKIPPED);
        }
        for _ in 0..barrier(WORDS_PER_STEP) {
            let next = self.cursor.next;
            if next >= self.cursor.bottom && self.cursor.frames == 0 {
                // The process has returned from its outermost function, and is exiting.
                return self.end_in_scheduler();
            }
            let Some(word) =
                self.thread.read_stack_word(next & !7).filter(|_| next < self.cursor.bottom)
            else {
                return self.end(WalkEnd::Failed(BAD));
            };
            self.cursor.next = self.cursor.next.wrapping_add(8);
            self.cursor.words += 1;
            // A stub that cannot collect garbage is called from any address, which is then on top.
            let is_on_top = self.cursor.frames == 0 && self.cursor.words <= 3;
            if (word % 4 == 0 || is_on_top) && word != self.cursor.pc {
                (self.cursor.pc, self.cursor.stage) = (word, stage::FIND_MODULE);
                break;
            }
        }
        RuntimeStep::Hidden
    }

    /// A hint has the distance from the module's header to the function, and the module's identity.
    #[inline(always)]
    fn through_known_call(&mut self) -> Option<RuntimeStep> {
        let pc = self.cursor.pc;
        let hint @ Hint { check, small, large, .. } = self.hints.get(self.instance, pc)?;
        let function = hint.id(pc);
        let header = function.wrapping_sub(small.into());
        if self.cursor.module.header != header {
            self.cursor.module = Module::read(&self.layout.at, header, self.block, self.thread)?;
        }
        self.cursor.function = function;
        (self.cursor.module.identity == large)
            .then(|| self.give(header, check, frame_flag::SEEN_BEFORE))
    }

    #[inline(always)]
    fn find_module(&mut self) -> RuntimeStep {
        if self.cursor.pc == self.layout.normal_exit {
            return self.end(WalkEnd::Root);
        }
        match modules::find(self.layout, self.cursor.pc.wrapping_sub(1), self.block, self.thread) {
            Some(module) => {
                self.cursor.module = module;
                self.go_on(stage::FIND_FUNCTION)
            }
            None => self.pass_stub(),
        }
    }

    #[inline(always)]
    fn find_function(&mut self) -> RuntimeStep {
        let (module, address) = (self.cursor.module, self.cursor.pc.wrapping_sub(1));
        let Some((_, [function, _])) = module.function_at(&self.layout.at, address, self.thread)
        else {
            return self.pass_stub();
        };
        let (check, position) = (module.check(function), address.wrapping_sub(function) as u32);
        // A hint for the sampled instruction would seldom be of use again.
        if self.cursor.words != 0 {
            let small = function.wrapping_sub(module.header) as u32;
            self.hints.set(
                self.instance,
                self.cursor.pc,
                Hint { check, position, small, large: module.identity },
            );
        }
        self.cursor.function = function;
        self.give(module.header, check, 0)
    }

    /// A function fills in its frame only before it calls another. Until then the frame has what earlier calls left
    /// there, such as return addresses. It has a frame if the last instruction to move the stack pointer lowered it.
    #[inline(always)]
    fn skip_frame(&mut self) -> RuntimeStep {
        // This finds `add` and `sub` of a constant and `%rsp`. With frame pointers, `leave` takes the place of `add`.
        let change = Pattern([0x48, 0x83, 0xec], [0, 0x02, 0x28]);
        let leave = Pattern([0xc9, 0xff, 0xff], [0, 0xff, 0xff]);
        let moves = [change, if self.layout.at.has_frame_pointers != 0 { leave } else { change }];
        let last = find_last(self.cursor.pc.wrapping_sub(1), moves, self.block, self.thread);
        let code: Option<[u8; 5]> = last
            .filter(|last| *last > self.cursor.function)
            .and_then(|last| self.thread.read_value(last));
        let bytes = match code {
            Some([_, 0x83, 0xec, bytes, _]) => u16::from(bytes),
            Some([_, 0x81, 0xec, low, high]) => u16::from_le_bytes([low, high]),
            _ => 0,
        };
        self.cursor.next = self.cursor.next.wrapping_add(bytes.into());
        self.go_on(stage::SCAN)
    }
}

pub struct Beam;

impl Walker for Beam {
    #[inline(always)]
    fn step(context: StepContext, thread: &mut (impl Memory + SampledRegisters)) -> StepResult {
        let StepContext { isa: Isa::X86_64, instance, range, block, hints, thread_pointer, .. } =
            context
        else {
            return Ok(RuntimeStep::Root);
        };
        let (layout, cursor) = (instance.layout(), cursor::<BeamCursor>(context.cursor));
        let registers: &Registers = context.registers;
        let mut step =
            Step { instance, layout, cursor, block, hints, found: context.found, thread };
        if step.cursor.stage == stage::SCAN {
            let scanned = step.scan();
            if step.cursor.stage != stage::FIND_MODULE {
                return Ok(scanned);
            }
            return Ok(step.through_known_call().unwrap_or(RuntimeStep::Hidden));
        }
        Ok(match step.cursor.stage {
            stage::START => {
                step.start(range, registers, thread_pointer).unwrap_or(RuntimeStep::HandBack)
            }
            stage::FIND_MODULE => step.find_module(),
            stage::FIND_FUNCTION => step.find_function(),
            stage::SKIP_FRAME => step.skip_frame(),
            _ => step.finish(range, registers),
        })
    }

    #[inline(always)]
    fn finds_own_code(_: &RuntimeInstance) -> bool {
        true
    }
}
