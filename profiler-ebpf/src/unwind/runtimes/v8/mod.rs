//! Walks the frames of V8, which are on the native stack and all have a frame pointer. The word under it is a
//! marker of the frame's type, or else the frame is a function's and has that function in the next word.
//!
//! V8's builtins, which include its interpreter, stay native frames. An instance's one range is an empty one in
//! V8's binary, because each isolate has its code in a place of its own.

mod heap_code;
pub mod objects;

use bytemuck::{Pod, Zeroable};

use super::reading::{cursor, layout};
use super::{Block, CodeHints, FoundFrame, RuntimeStep, StepContext, StepResult, Walker};
use crate::abi::{RuntimeFrame, RuntimeInstance, frame_flag};
use crate::unwind::call_site::follows_call;
use crate::unwind::native::{ARM64_ADDRESS_BITS, MAX_FRAME_BYTES};
use crate::unwind::{CodeWithoutRule, Isa, Memory, Registers, SKIPPED_FRAME, SampledRegisters};
use objects::{is_pointer, member};

/// The `walker` of an instance of V8.
pub const ID: u32 = 6;

/// What a frame's `id` says that it is.
pub enum FrameKind {
    /// The id is a `SharedFunctionInfo`. If the function is being interpreted, the owner is its `BytecodeArray`, and
    /// the position counts from that pointer. Otherwise both are 0.
    Function,
    /// The id is the start of the object that has the instructions, and the position counts from there. The owner is
    /// a `SharedFunctionInfo`, the data of a regular expression, or 0 if that data was not found.
    Compiled,
    WebAssembly,
}

impl FrameKind {
    pub fn of(frame: &RuntimeFrame) -> Self {
        match frame.id {
            0 => Self::WebAssembly,
            id if is_pointer(id) => Self::Function,
            _ => Self::Compiled,
        }
    }
}

layout! {
    /// The offsets of members, the instance types of objects, and the indexes in an array of deoptimization data.
    /// One that this version lacks is 0. The stream is the object that has the instructions, which in Node 18 is the
    /// `Code` itself.
    pub struct Offsets {
        function_shared, shared_data, shared_name, shared_script, shared_literal_id, shared_in_wrapper,
        stream_instructions, stream_code, code_flags, code_size, code_data, code_positions, code_wrapper,
        bytecode_start, bytecode_positions, scope_variables, regexp_source, regexp_code,
        deopt_literals, deopt_shared, deopt_inlining,
        script_type, shared_type, scope_type, stream_type, code_type, bytecode_type, byte_array_type, interpreter_data_type,
        regexp_kind, baseline_kind, wasm_frame, wasm_exit_frame, wasm_to_js_frame, has_breakable_positions,
    } and 1 unused
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Layout {
    /// The address and the size of `Bytecodes::kBytecodeSizes`, or zeros if its symbol has been stripped.
    pub bytecode_sizes: [u64; 2],
    pub at: Offsets,
}

/// How far below the frame pointer each word of a frame is.
mod slot {
    pub const MARKER: u64 = 8;
    pub const FUNCTION: u64 = 16;
    pub const BYTECODE: u64 = 32;
    pub const BYTECODE_OFFSET: u64 = 40;
}

/// A builtin that a handler has jumped to may have a count or a pointer in the register of the bytecode's offset.
const BYTECODE_OFFSETS: core::ops::Range<u64> = 48..1 << 20;
/// The value of `stream` for an address that is not in the heap.
const OUTSIDE_HEAP: u64 = 1;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct V8Cursor {
    /// The start of the object that has the present frame's instructions, or 0 until that has been found.
    stream: u64,
    /// The highest address at which the search for that object has not looked yet, or 0 before it starts.
    searched: u64,
    /// How many places have been tried for the data of a regular expression.
    tries: u64,
    /// Nonzero if the callee had no frame, so that the present address is only a guess from the top of the stack.
    is_guessed: u64,
    /// The last address that was not in the heap. All interpreted frames have the same one.
    last_outside: u64,
    /// The map of every `Script`, once one has been seen.
    script_map: u64,
}

/// What one step has to work with.
struct Step<'a, T> {
    isa: Isa,
    instance: &'a RuntimeInstance,
    at: &'a Offsets,
    cursor: &'a mut V8Cursor,
    registers: &'a mut Registers,
    block: &'a mut Block,
    hints: &'a mut CodeHints,
    found: &'a mut FoundFrame,
    thread: &'a mut T,
}

impl<T: Memory + SampledRegisters> Step<'_, T> {
    const FUNCTION_FLAGS: u8 = if T::IS_LATE { frame_flag::LATE } else { 0 };

    /// Whether the frame pointer is surely that of the present address's code, which is so at a call.
    #[inline(always)]
    fn is_at_call(&self) -> bool {
        self.registers.flags & Registers::INTERRUPTED | self.cursor.is_guessed == 0
    }

    #[inline(always)]
    fn word(&mut self, address: u64) -> u64 {
        self.thread.read_stack_word(address & !7).unwrap_or(0)
    }

    /// Returns a word of the frame, or 0 if it has not been pushed yet.
    #[inline(always)]
    fn slot(&mut self, distance: u64) -> u64 {
        let address = self.registers.fp.wrapping_sub(distance);
        if address < self.registers.sp { 0 } else { self.word(address) }
    }

    /// Returns one of two registers of the innermost frame, by their indexes in `pt_regs`.
    #[inline(always)]
    fn register(&mut self, on_x86_64: u8, on_arm64: u8) -> u64 {
        self.thread.register(if self.isa == Isa::Arm64 { on_arm64 } else { on_x86_64 }).unwrap_or(0)
    }

    #[inline(always)]
    fn shared_of(&mut self, function: u64) -> Option<u64> {
        member(self.thread, function, self.at.function_shared)
    }

    /// Returns `None` for a builtin function.
    #[inline(always)]
    fn identity(&mut self, shared: u64) -> Option<u64> {
        objects::identity(self.at, shared, &mut self.cursor.script_map, self.block, self.thread)
    }

    #[inline(always)]
    fn forget_frame(&mut self) {
        let cursor = &mut *self.cursor;
        (cursor.stream, cursor.searched, cursor.tries, cursor.is_guessed) = (0, 0, 0, 0);
    }

    /// Moves to the caller by the frame record.
    #[inline(always)]
    fn leave_frame(&mut self) {
        let record = self.registers.fp;
        let (fp, pc) = (self.word(record), self.word(record.wrapping_add(8)) & ARM64_ADDRESS_BITS);
        let (sp, flags) = (record.wrapping_add(16), Registers::IN_RUNTIME);
        *self.registers = Registers { pc, sp, fp, flags, ..*self.registers };
        self.forget_frame();
    }

    /// Moves to the caller of code that has no frame, or only the start of one. Such code may have pushed something
    /// or popped its return address, and the caller is then known only by the function in its frame.
    #[inline(always)]
    fn leave_without_frame(&mut self) {
        let Registers { sp, fp, extra, .. } = *self.registers;
        if fp.wrapping_sub(sp) < slot::FUNCTION {
            return self.leave_frame();
        }
        let pc = match self.word(sp) {
            _ if self.isa == Isa::Arm64 => extra & ARM64_ADDRESS_BITS,
            top if top == fp => self.word(sp.wrapping_add(8)),
            top => top,
        };
        self.registers.flags = Registers::IN_RUNTIME;
        self.registers.pc =
            if follows_call(self.isa, pc, self.thread) { pc } else { SKIPPED_FRAME + 1 };
        self.forget_frame();
        self.cursor.is_guessed = 1;
    }

    #[inline(always)]
    fn through_webassembly(&mut self) -> RuntimeStep {
        self.leave_frame();
        let flags = frame_flag::KIND_ONLY;
        self.found.unwound(RuntimeFrame { check: 1, flags, ..RuntimeFrame::default() })
    }

    /// Takes the step through code that says nothing of a function, so that only the frame can.
    #[inline(always)]
    fn through_other_code(&mut self) -> Option<RuntimeStep> {
        let (at, marker) = (self.at, self.slot(slot::MARKER));
        if !is_pointer(marker) {
            let is = |frame_type: u16| marker == 2 * u64::from(frame_type);
            let is_webassembly =
                is(at.wasm_frame) | is(at.wasm_exit_frame) | is(at.wasm_to_js_frame);
            return is_webassembly.then(|| self.through_webassembly());
        }
        let function = self.slot(slot::FUNCTION);
        let shared = self.shared_of(function)?;
        let identity = self.identity(shared).filter(|_| !objects::is_of_webassembly(self.block))?;
        if self.registers.is_interrupted() {
            // This is a builtin that runs on the function's frame, as the handler of a bytecode does.
            self.leave_without_frame();
            return Some(RuntimeStep::Caller);
        }
        let (mut owner, saved) = (self.slot(slot::BYTECODE), self.slot(slot::BYTECODE_OFFSET));
        let mut position = saved >> 32;
        if saved as u32 != 0 || !is_pointer(owner) {
            (owner, position) = (0, 0);
        } else if self.cursor.is_guessed != 0 && self.register(3, 20) == owner {
            // A handler has the array in r12 or x20, and the offset in r9 or x19. It saves that only when it calls.
            position = Some(self.register(8, 19))
                .filter(|offset| BYTECODE_OFFSETS.contains(offset))
                .unwrap_or(position);
        }
        self.leave_frame();
        if T::IS_LATE && owner == 0 {
            // Nothing confirms that the function is still at the address which the frame has.
            return Some(self.found.unwound(RuntimeFrame::UNKNOWN));
        }
        let (check, position) = (objects::function_check(identity, owner), position as u32);
        Some(self.found.unwound(RuntimeFrame {
            id: shared,
            owner,
            check,
            position,
            flags: Self::FUNCTION_FLAGS,
            ..Default::default()
        }))
    }

    /// Returns `None` for a frame that is to stay a native one.
    #[inline(always)]
    fn take(&mut self, may_have_rule: bool) -> Option<RuntimeStep> {
        let Registers { sp, fp, .. } = *self.registers;
        if fp % 8 != 0 || fp.wrapping_sub(sp) > MAX_FRAME_BYTES {
            return None;
        }
        let address = self.registers.lookup_address();
        match self.cursor.stream {
            0 if address != self.cursor.last_outside => {
                Some(self.through_known_call().unwrap_or_else(|| self.look_for_stream(address)))
            }
            0 | OUTSIDE_HEAP
                if may_have_rule && self.registers.flags & Registers::IN_RUNTIME == 0 =>
            {
                None
            }
            0 | OUTSIDE_HEAP => self.through_other_code(),
            stream => Some(self.through_heap_code(stream, address).unwrap_or_else(|| {
                self.cursor.stream = OUTSIDE_HEAP;
                RuntimeStep::Hidden
            })),
        }
    }
}

pub struct V8;

impl Walker for V8 {
    #[inline(always)]
    fn step(context: StepContext, thread: &mut (impl Memory + SampledRegisters)) -> StepResult {
        let StepContext { isa, instance, registers, block, hints, range: Some(range), .. } =
            context
        else {
            return Ok(RuntimeStep::HandBack);
        };
        let (at, cursor) = (&instance.layout::<Layout>().at, cursor(context.cursor));
        let mut step = Step {
            isa,
            instance,
            at,
            cursor,
            registers,
            block,
            hints,
            found: context.found,
            thread,
        };
        Ok(step.take(range == CodeWithoutRule::Unknown as u32).unwrap_or_else(|| {
            step.forget_frame();
            RuntimeStep::HandBack
        }))
    }

    #[inline(always)]
    fn finds_own_code(_: &RuntimeInstance) -> bool {
        true
    }
}
