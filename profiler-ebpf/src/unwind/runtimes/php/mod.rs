//! Walks PHP 8's linked list of `zend_execute_data`. The instance's `state` leads to
//! `EG(current_execute_data)`.

mod fiber;
pub mod function;
#[cfg(test)]
mod tests;

use bytemuck::{Pod, Zeroable};

use super::reading::{BAD, cursor, read};
use super::{LocateContext, Located, RuntimeStep, StepContext, StepResult, Walker};
use crate::abi::{RuntimeFrame, frame_flag};
use crate::unwind::{Isa, Memory, SampledRegisters};
use function::FunctionHead;

/// The `walker` of an instance of PHP.
pub const ID: u32 = 1;

/// The index in an instance's `ranges` of each native function that the walk knows.
pub mod range {
    /// The two ranges before this one are `execute_ex` and its cold part.
    pub const EVALUATORS: u32 = 2;
    /// `make_fcontext`, which has the outermost return address on a fiber's native stack.
    pub const FIBER_START: u32 = 2;
    /// `zend_fiber_switch_context`.
    pub const FIBER_SWITCH: u32 = 3;
}

/// The struct offsets that differ between versions.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Layout {
    /// `zend_op_array.last`, which is the number of opcodes.
    pub opcode_count: u32,
    /// `zend_op_array.opcodes`.
    pub opcodes: u32,
    /// `zend_op_array.filename`, which `line_start` follows.
    pub file_name: u32,
    /// `zend_generator.execute_fake`.
    pub generator_fake_frame: u32,
    /// `zend_fiber.caller`.
    pub fiber_caller: u32,
    pub padding: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct PhpCursor {
    is_started: u64,
    /// The frame that the next step reads.
    next: u64,
    /// The frame that is running, until a step has passed it.
    innermost: u64,
    /// While the steps follow a chain of `yield from`, the generator that comes next.
    generator: u64,
    /// The function of the last frame and its check value, which a recursive call shares.
    last_function: u64,
    last_check: u64,
}

/// The start of a `zend_execute_data`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Call {
    opline: u64,
    unused: [u64; 2],
    function: u64,
    this: u64,
    call_info: u64,
    caller: u64,
}

/// The bit of `call_info` that says that the function was called from C.
const CALL_TOP: u64 = 1 << 17;
/// The size of a `zend_op`, and the offset of its line number.
const OPCODE_BYTES: u64 = 32;
const OPCODE_LINE: u64 = 24;
/// The offset of `zend_generator.execute_data`, and that of `zend_generator.node.parent`.
const GENERATOR_FRAME: u64 = 56;
const GENERATOR_PARENT: u64 = 152;

pub struct Php;

impl Walker for Php {
    #[inline(always)]
    fn step(context: StepContext, thread: &mut (impl Memory + SampledRegisters)) -> StepResult {
        let StepContext { isa, instance, range, registers, thread_pointer, .. } = context;
        let (cursor, layout): (&mut PhpCursor, &Layout) =
            (cursor(context.cursor), instance.layout());
        if range == Some(range::FIBER_SWITCH) {
            // During a switch, the engine's state may be that of the other native stack.
            return if cursor.is_started == 0 { Err(BAD) } else { Ok(RuntimeStep::HandBack) };
        } else if cursor.is_started == 0 {
            let state = instance.state.address(instance.load_bias, thread_pointer, thread)?;
            cursor.next = state.map_or(Ok(0), |state| read(thread, state, 0u16))?;
            (cursor.is_started, cursor.innermost) = (1, cursor.next);
            return Ok(RuntimeStep::Hidden);
        }

        let is_delegating = cursor.generator != 0;
        let mut address = cursor.next;
        if is_delegating {
            // The links lead from the generator that the caller resumed to the one that is running,
            // which has been given already.
            address = read(thread, cursor.generator, GENERATOR_FRAME)?;
            cursor.generator = read(thread, cursor.generator, GENERATOR_PARENT)?;
            if cursor.generator == 0 {
                return Ok(RuntimeStep::Hidden);
            }
        } else if address == 0 {
            return Ok(RuntimeStep::Root);
        }
        let call: Call = read(thread, address, 0u16)?;
        if call.function == 0 {
            // The engine pushes frames without a function for calls from C, and has one inside each
            // generator, which stands for the generators that are in a `yield from`.
            let is_in_generator =
                call.this.wrapping_add(layout.generator_fake_frame.into()) == address;
            (cursor.next, cursor.generator) =
                (call.caller, if is_in_generator { call.this } else { 0 });
            return Ok(RuntimeStep::Hidden);
        }

        let head: FunctionHead = read(thread, call.function, 0u16)?;
        if head.is_fiber_bottom() {
            if range.is_some_and(|range| range < range::EVALUATORS) {
                return Ok(RuntimeStep::HandBack);
            }
            cursor.next = call.caller;
            return Ok(match range {
                None => RuntimeStep::Hidden,
                Some(_) => fiber::step_to_resumer(isa, instance, call.caller, registers, thread),
            });
        } else if range == Some(range::FIBER_START) && !head.is_internal() {
            // The fiber has not pushed its bottom frame yet, so this frame is not on its native stack.
            return Ok(RuntimeStep::HandBack);
        }
        let mut flags = frame_flag::REVERSED;
        if !is_delegating {
            cursor.next = call.caller;
            let is_entry = call.call_info & CALL_TOP != 0 && !head.is_internal();
            flags = if is_entry { frame_flag::ENTRY } else { 0 };
        }
        let is_innermost = core::mem::take(&mut cursor.innermost) == address;
        let position = if head.is_internal() {
            flags |= frame_flag::NATIVE;
            0
        } else {
            let opline = if is_innermost {
                running_opline(isa, layout, address, &call, thread)
            } else {
                Some(call.opline)
            };
            opline
                .and_then(|opline| thread.read_value(opline.wrapping_add(OPCODE_LINE)))
                .unwrap_or(0)
        };
        let id = call.function;
        if id != cursor.last_function {
            let check = function::identify(layout, id, &head, 0, thread).ok_or(BAD)?.0;
            (cursor.last_function, cursor.last_check) = (id, check);
        }
        let check = cursor.last_check;
        Ok(context.found.frame(RuntimeFrame {
            id,
            check,
            position,
            flags,
            ..RuntimeFrame::default()
        }))
    }

    #[inline(always)]
    fn locate(context: LocateContext, memory: &mut impl Memory) -> Option<Located> {
        let LocateContext { instance, frame, spans, .. } = context;
        let (head, unread) = (memory.read_value(frame.id)?, frame.check & function::UNREAD_STRINGS);
        let (check, texts) =
            function::identify(instance.layout(), frame.id, &head, unread, memory)?;
        spans[..texts.len()].copy_from_slice(&texts);
        (check == frame.check).then_some(Located::All)
    }
}

/// Returns the opcode that the innermost frame, at `address`, is running. When GCC builds the
/// evaluator, that keeps the frame and the opcode in two registers, and stores the opcode in the frame
/// only before it calls out. Until then, the frame has whatever its memory held before.
#[inline(always)]
fn running_opline(
    isa: Isa,
    layout: &Layout,
    address: u64,
    call: &Call,
    thread: &mut (impl Memory + SampledRegisters),
) -> Option<u64> {
    let first: u64 = thread.read_value(call.function.wrapping_add(layout.opcodes.into()))?;
    let count: u32 = thread.read_value(call.function.wrapping_add(layout.opcode_count.into()))?;
    // These are x27 and x28, or r14 and r15.
    let (frame_register, opline_register) = if isa == Isa::Arm64 { (27, 28) } else { (1, 0) };
    let is_own = |opline: &u64| {
        let offset = opline.wrapping_sub(first);
        offset.is_multiple_of(OPCODE_BYTES) && offset / OPCODE_BYTES < count.into()
    };
    let has_frame = thread.register(frame_register) == Some(address);
    let in_register = thread.register(opline_register).filter(|opline| has_frame && is_own(opline));
    in_register.or(Some(call.opline).filter(is_own))
}
