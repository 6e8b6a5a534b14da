//! Walks the stacks of contexts of a Perl that was built with threads, as distributions build it.
//!
//! The instance's `state` is the value of the thread's first pthread key, and `other` is `PL_thr_key`,
//! the number of the key that has its interpreter.

pub mod function;

use bytemuck::{Pod, Zeroable};

use super::reading::{BAD, cursor, layout, read};
use super::{Block, LocateContext, Located, RuntimeStep, StepContext, StepResult, Walker};
use crate::abi::{RuntimeFrame, frame_flag};
use crate::unwind::{Memory, SampledRegisters};
use function::{SORT_BLOCK, Sub, TOP_LEVEL};

/// The `walker` of an instance of Perl.
pub const ID: u32 = 4;

layout! {
    pub struct Layout {
        word_stride, word_count,
        interpreter_statement, interpreter_stack,
        stack_bytes, stack_contexts, stack_previous, stack_top, stack_kind, main_stack,
        context_bytes, context_statement, context_return, context_sub,
        sort_context, block_context, sub_context, format_context, eval_context, eval_block_flag,
        statement_line, statement_file,
        sub_bytes, sub_glob, sub_package, sub_file, sub_flags, sub_depth, sub_sequence,
        named_flag_shift, sub_type, format_type,
        glob_name, glob_package, key_text,
        hash_last, hash_extra, extra_name, extra_name_count,
    } and 1 unused
}

/// The bits of a context's first byte that say what it is.
const CONTEXT_KIND: u16 = 0xf;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct PerlCursor {
    /// The statement that the next frame is in. It is 0 before the first step.
    statement: u64,
    /// The stack that follows the present one.
    next_stack: u64,
    contexts: u64,
    contexts_left: u64,
    /// How many contexts the steps have passed.
    passed: u64,
    /// Whether the last context was a plain block, which is what the main program starts with.
    is_in_block: u64,
    /// Nonzero if `statement` may not be in the next frame's function.
    is_line_unknown: u64,
}

pub struct Perl;

impl Walker for Perl {
    #[inline(always)]
    fn step(context: StepContext, thread: &mut (impl Memory + SampledRegisters)) -> StepResult {
        let StepContext { instance, thread_pointer, block, .. } = context;
        let (cursor, layout): (&mut PerlCursor, &Layout) =
            (cursor(context.cursor), instance.layout());
        if cursor.statement == 0 {
            let key = instance.other.address(instance.load_bias, 0, thread)?.ok_or(BAD)?;
            let key = u64::from(read::<u32>(thread, key, 0u16)?);
            let first = instance.state.address(instance.load_bias, thread_pointer, thread)?;
            let interpreter = match first.filter(|_| key < layout.word_count.into()) {
                Some(first) => read(thread, first, key * u64::from(layout.word_stride))?,
                None => 0,
            };
            if interpreter != 0 {
                cursor.statement = read(thread, interpreter, layout.interpreter_statement)?;
                cursor.next_stack = read(thread, interpreter, layout.interpreter_stack)?;
            }
            return Ok(if cursor.statement == 0 { RuntimeStep::Root } else { RuntimeStep::Hidden });
        } else if cursor.contexts_left == 0 && cursor.next_stack != 0 {
            block.load(thread, cursor.next_stack, layout.stack_bytes)?;
            cursor.next_stack = block.word(layout.stack_previous);
            (cursor.contexts, cursor.is_in_block) = (block.word(layout.stack_contexts), 0);
            cursor.contexts_left = (block.at(layout.stack_top) as u32).wrapping_add(1).into();
            let is_main = block.at(layout.stack_kind) as u32 == layout.main_stack.into();
            return if cursor.next_stack != 0 || is_main {
                Ok(RuntimeStep::Hidden)
            } else {
                Err(BAD)
            };
        }

        let (statement, mut id, mut flags) = (cursor.statement, TOP_LEVEL, frame_flag::ENTRY);
        if cursor.contexts_left != 0 {
            let Some(found) = pass_context(layout, cursor, block, thread)? else {
                return Ok(RuntimeStep::Hidden);
            };
            (id, flags) = found;
        } else if core::mem::take(&mut cursor.is_in_block) == 0 {
            return Ok(RuntimeStep::Root);
        }
        let mut position = read(thread, statement, layout.statement_line)?;
        if core::mem::take(&mut cursor.is_line_unknown) != 0 {
            position = 0;
        }
        let owner = read(thread, statement, layout.statement_file)?;
        let check = function::check(layout, id, owner, block, thread)?;
        let frame = RuntimeFrame { id, owner, check, position, flags, ..Default::default() };
        Ok(context.found.frame(frame))
    }

    #[inline(always)]
    fn locate(context: LocateContext, memory: &mut impl Memory) -> Option<Located> {
        function::locate(context, memory).ok()
    }
}

/// Returns the id and the flags of the next context's frame, or `None` if it is only a loop or a block.
#[inline(always)]
fn pass_context(
    layout: &Layout,
    cursor: &mut PerlCursor,
    block: &mut Block,
    memory: &mut impl Memory,
) -> Result<Option<(u64, u8)>, crate::abi::UnwindError> {
    (cursor.contexts_left, cursor.passed) = (cursor.contexts_left - 1, cursor.passed + 1);
    let offset = cursor.contexts_left.wrapping_mul(layout.context_bytes.into());
    block.load(memory, cursor.contexts.wrapping_add(offset), layout.context_bytes)?;
    let kind_and_flags = u16::from(block.word(0) as u8);
    let kind = kind_and_flags & CONTEXT_KIND;
    cursor.is_in_block = u64::from(kind == layout.block_context);
    let id = if kind == layout.sub_context || kind == layout.format_context {
        block.word(layout.context_sub)
    } else if kind == layout.sort_context {
        SORT_BLOCK
    } else if kind == layout.eval_context && kind_and_flags & layout.eval_block_flag == 0 {
        TOP_LEVEL
    } else {
        return Ok(None);
    };
    // Code that was called from C has no op to return to, nor has the last call of a sort block. That
    // block is the first context of its stack.
    let mut is_in_sort_block = || {
        let is_sort = |first: u8| u16::from(first) & CONTEXT_KIND == layout.sort_context;
        cursor.contexts_left == 1 && read(memory, cursor.contexts, 0u16).is_ok_and(is_sort)
    };
    let is_entry =
        id == SORT_BLOCK || block.word(layout.context_return) == 0 && !is_in_sort_block();
    let callee_statement =
        core::mem::replace(&mut cursor.statement, block.word(layout.context_statement));
    if cursor.passed == 1 && kind == layout.sub_context {
        // The innermost sub may not have begun its first statement. It may also have ended, or the
        // context may still have what an earlier call left in it.
        if callee_statement == cursor.statement {
            return Ok(None);
        } else if !Sub::load(layout, id, block, memory).is_ok_and(|sub| sub.is_running) {
            cursor.is_line_unknown = 1;
            return Ok(None);
        }
    }
    Ok(Some((id, if is_entry { frame_flag::ENTRY } else { 0 })))
}
