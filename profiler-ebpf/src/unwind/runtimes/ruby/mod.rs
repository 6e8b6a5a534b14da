//! Walks Ruby's array of control frames.
//!
//! The instance's `state` is the first of a row of words, one of which points to the thread's execution
//! context. Before 3.0 that is one global, which belongs to the thread that has the VM's lock. `other`
//! is the byte that says whether garbage is being collected.

pub mod iseq;

use bytemuck::{Pod, Zeroable};

use super::reading::{BAD, cursor, layout, mix, read};
use super::{
    Block, FoundFrame, LocateContext, Located, RuntimeStep, StepContext, StepResult, Walker,
};
use crate::abi::{RuntimeFrame, RuntimeInstance, frame_flag};
use crate::unwind::{Memory, SampledRegisters};

/// The `walker` of an instance of Ruby.
pub const ID: u32 = 3;

layout! {
    pub struct Offsets {
        context_stack, context_thread, context_native_stack, thread_context, has_global_context,
        frame_bytes, frame_pc, frame_iseq, frame_environment,
        local_flag, finish_flag, c_frame_flag, c_method_magic, dummy_magic,
        memo_shift, method_memo, variable_memo, method_name, method_owner,
        iseq_body, body_bytes, body_size, body_code, body_path, body_base_label, body_label,
        body_lines, body_line_count, body_line_index, line_bytes,
        string_heap_flag, embedded_text, embedded_length_shift, array_embed_flag,
    } and 0 unused
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Layout {
    /// Where the VM says which context has its lock, or 0 if `state` says that.
    pub running_context: u64,
    /// For userspace: the array of all symbols, and in 3.2 that of all shapes. Each may be 0.
    pub symbols: u64,
    pub shapes: u64,
    pub offsets: Offsets,
    pub word_count: u8,
    /// The bit of `other` that is set during garbage collection, or 0 if that is not known.
    pub collecting_mask: u8,
    /// For userspace: the index of the version's row in `layouts.txt`.
    pub row: u16,
}

/// The `id` of the frame that stands for garbage collection.
pub const GARBAGE_COLLECTION: u64 = 0;
/// The `id` of a C method is the id of its name, shifted left by one, with this bit set. Any other is
/// the address of an instruction sequence.
pub const C_METHOD: u64 = 1;

/// A thread's context is looked for among this many threads, before 3.0.
const MAX_THREADS: u64 = 256;
const MAX_STACK_WORDS: u64 = 1 << 28;
/// The method of a block is looked for through this many enclosing blocks.
const MAX_HOPS: u64 = 32;
/// The size of the two words before an environment's flags.
const BEFORE_FLAGS: u64 = 16;
/// These offsets lead from a method entry to its C function. `layout.c` checks them in each version.
const METHOD_DEFINITION: u16 = 16;
const DEFINITION_FUNCTION: u16 = 8;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct RubyCursor {
    tries: u64,
    /// Before 3.0, the thread that is tried next, and the one that was tried first.
    thread: u64,
    first_thread: u64,
    /// The next control frame and the end of their array, which is 0 until the context is found.
    next: u64,
    end: u64,
    innermost: u64,
    /// While the steps go through the enclosing blocks of a frame: the next environment, and the
    /// frame's own members.
    environment: u64,
    pc: u64,
    iseq: u64,
    flags: u64,
}

pub struct Ruby;

impl Walker for Ruby {
    #[inline(always)]
    fn step(context: StepContext, thread: &mut (impl Memory + SampledRegisters)) -> StepResult {
        let StepContext { instance, thread_pointer, registers, block, found, .. } = context;
        let (cursor, offsets): (&mut RubyCursor, _) =
            (cursor(context.cursor), &instance.layout::<Layout>().offsets);
        if cursor.end == 0 {
            return try_next_context(instance, thread_pointer, registers.sp, cursor, found, thread);
        } else if cursor.next >= cursor.end && cursor.environment == 0 {
            return Ok(RuntimeStep::Root);
        }
        let step = read_frame(offsets, cursor, block, found, thread);
        // Before 3.3, a frame is counted a moment before it is filled in.
        if step.is_err() && cursor.next == cursor.innermost.wrapping_add(offsets.frame_bytes.into())
        {
            cursor.environment = 0;
            return Ok(RuntimeStep::Hidden);
        }
        step
    }

    #[inline(always)]
    fn locate(context: LocateContext, memory: &mut impl Memory) -> Option<Located> {
        match context.frame.id {
            GARBAGE_COLLECTION => Some(Located::All),
            id if id & C_METHOD != 0 => Some(Located::Part),
            _ => iseq::locate(context, memory).ok(),
        }
    }
}

#[inline(always)]
fn try_next_context(
    instance: &RuntimeInstance,
    thread_pointer: u64,
    sp: u64,
    cursor: &mut RubyCursor,
    found: &mut FoundFrame,
    memory: &mut impl Memory,
) -> StepResult {
    let layout: &Layout = instance.layout();
    let (offsets, tries) = (&layout.offsets, cursor.tries);
    cursor.tries += 1;
    let Some(first) = instance.state.address(instance.load_bias, thread_pointer, memory)? else {
        return Ok(RuntimeStep::Root);
    };
    let mut may_collect = true;
    let context = if offsets.has_global_context == 0 {
        if tries >= layout.word_count.into() {
            return Ok(RuntimeStep::Root);
        }
        let context = read(memory, first, 8 * tries)?;
        let thread = read(memory, context, offsets.context_thread);
        if thread.and_then(|thread| read(memory, thread, offsets.thread_context)) != Ok(context) {
            return Ok(RuntimeStep::Hidden);
        }
        context
    } else {
        if tries == 0 {
            let running = read(memory, first, 0u16)?;
            cursor.thread = read(memory, running, offsets.context_thread)?;
            cursor.first_thread = cursor.thread;
        } else if cursor.thread == cursor.first_thread || tries > MAX_THREADS {
            return Ok(RuntimeStep::Root);
        }
        // A thread starts with its link in a ring, one of whose members is not a thread.
        let context = read(memory, cursor.thread, offsets.thread_context).unwrap_or(0);
        (cursor.thread, may_collect) = (read(memory, cursor.thread, 0u16)?, tries == 0);
        let is_own = |[top, _, size]: [u64; 3]| top.wrapping_sub(sp) < size && size < top;
        if !read(memory, context, offsets.context_native_stack).is_ok_and(is_own) {
            return Ok(RuntimeStep::Hidden);
        }
        context
    };

    let [stack, words, frame]: [u64; 3] = read(memory, context, offsets.context_stack)?;
    if stack == 0 {
        return Ok(RuntimeStep::Root);
    } else if words > MAX_STACK_WORDS {
        // This is a thread. From 3.2 on, it points to its context at the offset at which that points back.
        return Ok(RuntimeStep::Hidden);
    }
    (cursor.next, cursor.innermost) = (frame, frame);
    cursor.end = stack.wrapping_add(words.wrapping_mul(8));
    if frame < stack || frame > cursor.end {
        return Err(BAD);
    }
    let flags = instance.other.address(instance.load_bias, 0, memory)?.unwrap_or(0);
    let is_collecting = may_collect
        && read::<u8>(memory, flags, 0u16).is_ok_and(|flags| flags & layout.collecting_mask != 0)
        && (layout.running_context == 0
            || read(memory, layout.running_context, 0u16) == Ok(context));
    let collection = RuntimeFrame { id: GARBAGE_COLLECTION, check: 1, ..Default::default() };
    Ok(if is_collecting { found.frame(collection) } else { RuntimeStep::Hidden })
}

#[inline(always)]
fn read_frame(
    offsets: &Offsets,
    cursor: &mut RubyCursor,
    block: &mut Block,
    found: &mut FoundFrame,
    memory: &mut impl Memory,
) -> StepResult {
    let mut environment = core::mem::take(&mut cursor.environment);
    if environment == 0 {
        let frame = cursor.next;
        (cursor.next, cursor.tries) = (frame.wrapping_add(offsets.frame_bytes.into()), 0);
        block.load(memory, frame, offsets.frame_bytes)?;
        (cursor.pc, cursor.iseq) = (block.word(offsets.frame_pc), block.word(offsets.frame_iseq));
        environment = block.word(offsets.frame_environment);
    }
    let [memo, outer, flags]: [u64; 3] =
        read(memory, environment.wrapping_sub(BEFORE_FLAGS), 0u16)?;
    if cursor.tries == 0 {
        cursor.flags = flags;
    }
    let has = |flags: u64, flag: u16| flags & u64::from(flag) != 0;
    let magic = (cursor.flags >> 16 & 0x7fff) as u16;
    let is_c_method = magic == offsets.c_method_magic;
    if magic == offsets.dummy_magic || has(cursor.flags, offsets.c_frame_flag) && !is_c_method {
        return Ok(RuntimeStep::Hidden);
    }
    let is_local = has(flags, offsets.local_flag);
    if !is_local && cursor.tries < MAX_HOPS {
        (cursor.environment, cursor.tries) = (outer & !3, cursor.tries + 1);
        return Ok(RuntimeStep::Hidden);
    }

    let has_method = is_local && load_method(offsets, memo, block, memory);
    let owner = if has_method { block.word(offsets.method_owner) } else { 0 };
    let mut frame = RuntimeFrame { owner, ..Default::default() };
    if is_c_method {
        frame.id = has_method.then(|| block.word(offsets.method_name)).ok_or(BAD)? << 1 | C_METHOD;
        (frame.check, frame.flags) = (mix(mix(0, frame.id), owner), frame_flag::NATIVE);
        frame.position = read(memory, block.word(METHOD_DEFINITION), DEFINITION_FUNCTION)?;
        return Ok(found.frame(frame));
    }
    let body = iseq::Body::load(offsets, cursor.iseq, block, memory)?;
    (frame.id, frame.position) = (cursor.iseq, body.position(cursor.pc));
    frame.check = body.check(offsets, owner, block, memory)?;
    // The frame under the initialization of an extension has this flag too, and runs no code.
    if has(cursor.flags, offsets.finish_flag) && cursor.pc != 0 {
        frame.flags = frame_flag::ENTRY;
    }
    Ok(found.frame(frame))
}

/// Returns whether an environment's `memo` leads to a method entry, which is then in `block`. Once a
/// method has set a special variable such as `$~`, the entry is behind the holder of those.
#[inline(always)]
fn load_method(offsets: &Offsets, memo: u64, block: &mut Block, memory: &mut impl Memory) -> bool {
    let mut load = |address, block: &mut Block| {
        let is_loaded =
            address != 0 && block.load(memory, address, offsets.method_owner + 8).is_ok();
        is_loaded.then(|| (block.word(0) >> (offsets.memo_shift % 64) & 0xf) as u16)
    };
    let mut kind = load(memo, block);
    if kind == Some(offsets.variable_memo) {
        kind = load(block.word(8), block);
    }
    kind == Some(offsets.method_memo)
}
