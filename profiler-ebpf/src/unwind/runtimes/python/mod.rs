//! Walks CPython's linked list of frames.
//!
//! The instance's `state` is the first of a row of thread-local words, one of which points to the
//! thread's `PyThreadState`. That one is told by the thread id in it, so nothing has to be read from a
//! process before its first sample. `other` is `PyCode_Type`.

pub mod code;

use bytemuck::{Pod, Zeroable};

use super::reading::{BAD, cursor, layout, read};
use super::{Block, LocateContext, Located, RuntimeStep, StepContext, StepResult, Walker};
use crate::abi::{RuntimeFrame, RuntimeInstance, UnwindError, frame_flag};
use crate::unwind::{Memory, SampledRegisters};
use code::{Code, FileMemo};

/// The `walker` of an instance of CPython.
pub const ID: u32 = 2;

layout! {
    pub struct Layout {
        word_stride, word_count,
        state_thread_id, state_frame, has_c_frame, c_frame_frame,
        frame_bytes, frame_previous, frame_code, frame_instruction, frame_mark, frame_copy,
        frame_locals, mark_value, is_mark_on_caller,
        code_bytes, code_name, code_file, code_first_line, code_lines, code_arguments,
        code_instructions, code_copies, copies_entries, instruction_shift, line_format,
        object_type, type_flags, type_flag_shift,
        string_length, string_state, string_kind_shift, string_ascii_shift, ascii_text, other_text,
        bytes_length, bytes_text, has_qualified_names,
        function_code, function_name, function_closure, type_order, type_dict, dict_used, dict_keys,
        tuple_items, wrapped_object,
    } and 1 unused
}

/// A `pthread_t` is the thread pointer on x86-64, and on arm64 it is less than this below that.
const MAX_THREAD_STRUCT_BYTES: u64 = 4096;
/// From 3.14 on, the low bits of a pointer to a code object may be tags.
const TAG_BITS: u64 = 7;

/// The members of one frame.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Call {
    /// This is 0 after the outermost frame.
    address: u64,
    previous: u64,
    code: u64,
    instruction: u64,
    /// Whether the frame is an entry frame in 3.11. From 3.12 on, whether it is the stand-in for the
    /// native caller of one.
    is_marked: u32,
    /// In a free-threaded build, which copy of the bytecode the thread runs.
    copy: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct PythonCursor {
    /// This is 0 until the thread's state has been found.
    code_type: u64,
    words_tried: u64,
    /// The frame that the next step gives. It is read a step early, because it may mark its callee.
    next: Call,
    file: FileMemo,
}

pub struct Python;

impl Walker for Python {
    #[inline(always)]
    fn step(context: StepContext, thread: &mut (impl Memory + SampledRegisters)) -> StepResult {
        let StepContext { instance, thread_pointer, block, .. } = context;
        let (cursor, layout): (&mut PythonCursor, &Layout) =
            (cursor(context.cursor), instance.layout());
        if cursor.code_type == 0 {
            return try_next_word(instance, thread_pointer, cursor, thread);
        }
        let call = cursor.next;
        if call.address == 0 && call.previous == 0 {
            return Ok(RuntimeStep::Root);
        }
        load_call(layout, call.previous, &mut cursor.next, block, thread)?;
        let is_entry = match (layout.frame_mark, layout.is_mark_on_caller) {
            _ if call.address == 0 => return Ok(RuntimeStep::Hidden),
            (0, _) => true,
            (_, 0) => call.is_marked != 0,
            _ if call.is_marked != 0 => return Ok(RuntimeStep::Hidden),
            _ => cursor.next.is_marked != 0,
        };

        let code = Code::load(layout, call.code, block, thread)?;
        if block.word(layout.object_type) != cursor.code_type {
            return Err(BAD);
        } else if code.is_trampoline() && !is_entry {
            return Ok(RuntimeStep::Hidden);
        }
        let has_arguments = block.at(layout.code_arguments) as u32 != 0;
        let owner = if layout.has_qualified_names == 0 && has_arguments {
            call.address.wrapping_add(layout.frame_locals.into()) | code::FIRST_ARGUMENT
        } else {
            0
        };
        let position = position(layout, &call, block, thread);
        let check = code.check(layout, &mut cursor.file, block, thread)?;
        let flags = if is_entry { frame_flag::ENTRY } else { 0 };
        let frame = RuntimeFrame { id: call.code, owner, check, position, ..Default::default() };
        Ok(context.found.frame(RuntimeFrame { flags, ..frame }))
    }

    #[inline(always)]
    fn locate(context: LocateContext, memory: &mut impl Memory) -> Option<Located> {
        code::locate(context, memory).ok()
    }
}

#[inline(always)]
fn try_next_word(
    instance: &RuntimeInstance,
    thread_pointer: u64,
    cursor: &mut PythonCursor,
    memory: &mut impl Memory,
) -> StepResult {
    let layout: &Layout = instance.layout();
    let first = instance.state.address(instance.load_bias, thread_pointer, memory)?;
    let Some(first) = first.filter(|_| cursor.words_tried < layout.word_count.into()) else {
        return Ok(RuntimeStep::Root);
    };
    let state: u64 = read(memory, first, cursor.words_tried * u64::from(layout.word_stride))?;
    cursor.words_tried += 1;
    let is_own = |id: u64| thread_pointer.wrapping_sub(id) < MAX_THREAD_STRUCT_BYTES;
    if state != 0 && read(memory, state, layout.state_thread_id).is_ok_and(is_own) {
        cursor.next.previous = read(memory, state, layout.state_frame)?;
        if layout.has_c_frame != 0 {
            cursor.next.previous = read(memory, cursor.next.previous, layout.c_frame_frame)?;
        }
        cursor.code_type = instance.other.address(instance.load_bias, 0, memory)?.ok_or(BAD)?;
    }
    Ok(RuntimeStep::Hidden)
}

#[inline(always)]
fn load_call(
    layout: &Layout,
    address: u64,
    call: &mut Call,
    block: &mut Block,
    memory: &mut impl Memory,
) -> Result<(), UnwindError> {
    (call.address, call.previous, call.is_marked) = (address, 0, 0);
    if address != 0 {
        block.load(memory, address, layout.frame_bytes)?;
        call.previous = block.word(layout.frame_previous);
        call.code = block.word(layout.frame_code) & !TAG_BITS;
        call.instruction = block.at(layout.frame_instruction);
        call.is_marked = u32::from(block.at(layout.frame_mark) as u8 == layout.mark_value as u8);
        call.copy = block.at(layout.frame_copy) as u32;
    }
    Ok(())
}

/// Returns one more than the index of the frame's instruction, which is 0 before the first. `block`
/// has the frame's code object.
#[inline(always)]
fn position(layout: &Layout, call: &Call, block: &Block, memory: &mut impl Memory) -> u32 {
    let mut first = call.code.wrapping_add(layout.code_instructions.into());
    if layout.code_instructions == 0 {
        // Before 3.11, a frame has an offset and not a pointer.
        first = 0;
    } else if layout.frame_copy != 0 && call.copy != 0 {
        let entry = u64::from(layout.copies_entries) + 8 * u64::from(call.copy);
        let Ok(copy) = read(memory, block.word(layout.code_copies), entry) else { return 0 };
        first = copy;
    }
    let offset = call.instruction.wrapping_sub(first) as i32;
    ((offset >> (layout.instruction_shift & 1)) as u32).wrapping_add(1)
}
