//! The step through code in V8's heap: baseline and optimized functions, and regular expressions.

use super::super::hints::Hint;
use super::super::reading::{PAGE_BYTES, mix};
use super::objects::{self, Code, member};
use super::{OUTSIDE_HEAP, Step, slot};
use crate::abi::{RuntimeFrame, frame_flag};
use crate::barrier;
use crate::unwind::runtimes::{MAX_BLOCK_BYTES, RuntimeStep};
use crate::unwind::{Memory, SampledRegisters};

/// The heap consists of chunks of this size and alignment.
const CHUNK_BYTES: u64 = 256 << 10;
/// The first instruction of a stream is at a multiple of this.
const CODE_ALIGNMENT: u64 = 32;
/// Baseline code has called the builtin that builds its frame within this many bytes.
const BASELINE_PROLOGUE_BYTES: u64 = 28;
/// A `JSRegExp` has its data at this offset.
const REGEXP_DATA: u16 = 24;
/// This many words of the stack above a regular expression's frame are searched for it.
const REGEXP_WORDS: u64 = 64;

impl<T: Memory + SampledRegisters> Step<'_, T> {
    /// Most frames are at calls that an earlier walk has passed. The hint has a hash of the stream's header and of the
    /// frame's function, which one read confirms, and the frame's owner.
    #[inline(always)]
    pub(super) fn through_known_call(&mut self) -> Option<RuntimeStep> {
        let pc = self.registers.pc;
        let hint = self.hints.get(self.instance, pc).filter(|_| self.is_at_call())?;
        let frame = hint.frame(pc);
        let hash = objects::header_hash(frame.id, self.block, self.thread)?;
        (self.confirmation(hash) == hint.small).then(|| {
            self.leave_frame();
            self.found.unwound(RuntimeFrame { flags: frame.flags | Self::FUNCTION_FLAGS, ..frame })
        })
    }

    #[inline(always)]
    fn confirmation(&mut self, header_hash: u64) -> u32 {
        (mix(header_hash, self.slot(slot::FUNCTION)) >> 32) as u32
    }

    /// Takes one step of the search backwards from `address` for the start of its stream. The frame's function cannot
    /// tell, since it leads only to the code that its next call will run.
    #[inline(always)]
    pub(super) fn look_for_stream(&mut self, address: u64) -> RuntimeStep {
        if self.search_block(address).is_none() {
            (self.cursor.stream, self.cursor.last_outside) = (OUTSIDE_HEAP, address);
        }
        RuntimeStep::Hidden
    }

    /// Returns `None` if the address is not in the heap.
    #[inline(always)]
    fn search_block(&mut self, address: u64) -> Option<()> {
        let (chunk, mut top) = (address & !(CHUNK_BYTES - 1), self.cursor.searched);
        if top == 0 {
            // A chunk starts with a size, flags or pointers, and machine code has no such words.
            let [first, second]: [u64; 2] = self.thread.read_value(chunk)?;
            Some(first | second).filter(|both| *both != 0 && both >> 48 == 0)?;
            top =
                (address & !(CODE_ALIGNMENT - 1)).wrapping_sub(self.at.stream_instructions.into());
        }
        // The page before this one may be a guard page.
        let span =
            (top % PAGE_BYTES).min(MAX_BLOCK_BYTES as u64 - CODE_ALIGNMENT) & !(CODE_ALIGNMENT - 1);
        let bottom = top.checked_sub(span).filter(|bottom| *bottom > chunk)?;
        self.block.load(self.thread, bottom, span + 8).ok()?;
        self.cursor.searched = bottom.wrapping_sub(CODE_ALIGNMENT);
        let places = (0..barrier(MAX_BLOCK_BYTES / CODE_ALIGNMENT as usize) as u64).rev();
        let may_be_map = |offset: &u64| {
            *offset <= span && self.block.word(*offset as u16) & 0xffff_0000_0000_0007 == 1
        };
        if let Some(offset) = places.map(|place| place * CODE_ALIGNMENT).find(may_be_map) {
            let start = bottom.wrapping_add(offset);
            self.cursor.searched = start.wrapping_sub(CODE_ALIGNMENT);
            if objects::type_in_map(self.thread, self.block.word(offset as u16))
                == Some(self.at.stream_type)
            {
                self.cursor.stream = start;
            }
        }
        Some(())
    }

    /// Returns `None` if the code is not that of the frame's function, or is a copy of a builtin.
    #[inline(always)]
    pub(super) fn through_heap_code(&mut self, stream: u64, address: u64) -> Option<RuntimeStep> {
        let (at, position) = (self.at, address.wrapping_sub(stream));
        let code = Code::read(at, stream, self.block, self.thread)?;
        let offset = position.wrapping_sub(at.stream_instructions.into());
        let frame =
            RuntimeFrame { id: stream, position: position as u32, ..RuntimeFrame::default() };
        if offset >= code.bytes.into() || code.kind < at.regexp_kind {
            return None;
        } else if code.kind == at.regexp_kind {
            return Some(self.through_regexp(&code, frame));
        } else if code.kind < at.baseline_kind {
            return Some(self.through_webassembly());
        }
        let (mut function, is_interrupted) =
            (self.slot(slot::FUNCTION), self.registers.is_interrupted());
        let (owner, has_frame) = if code.kind == at.baseline_kind {
            let has_frame = self.is_at_call()
                || self.slot(slot::BYTECODE) == code.data
                || is_interrupted && offset > BASELINE_PROLOGUE_BYTES;
            if !has_frame {
                // A function is called with itself in rdi or x1.
                function = self.register(14, 1);
            }
            (self.shared_of(function)?, has_frame)
        } else {
            let shared = code.shared(at, self.thread)?;
            // By now, other code may have the address of that in a deferred walk.
            (shared, self.is_at_call() && !T::IS_LATE || self.shared_of(function) == Some(shared))
        };
        let check = code.check(self.identity(owner)?);
        // Code that is evaluated again and again gets all the addresses that a hint has of its forerunner.
        if self.is_at_call() && objects::is_of_named_script(self.block, self.thread) {
            let (small, position) = (self.confirmation(code.hash), frame.position);
            self.hints.set(
                self.instance,
                self.registers.pc,
                Hint { check, position, small, large: owner },
            );
        }
        match (has_frame, is_interrupted) {
            (true, _) => self.leave_frame(),
            (false, true) if !T::IS_LATE => self.leave_without_frame(),
            (false, _) => return None,
        }
        Some(self.found.unwound(RuntimeFrame {
            owner,
            check,
            flags: Self::FUNCTION_FLAGS,
            ..frame
        }))
    }

    /// The code does not lead to its regular expression, but the builtin that called it has that or its data on the
    /// stack. Each step tries one place, of which the first is a hint under the stream's address.
    #[inline(always)]
    fn through_regexp(&mut self, code: &Code, frame: RuntimeFrame) -> RuntimeStep {
        let tries = self.cursor.tries;
        let word = self.word(self.registers.fp.wrapping_add(8 * (tries / 2 + 1)));
        let (key, entry) = self.hints.entry(self.instance, frame.id);
        let mut owner = match tries {
            0 => entry.hint.large,
            _ if tries.is_multiple_of(2) => member(self.thread, word, REGEXP_DATA).unwrap_or(0),
            _ => word,
        };
        if code.is_of_regexp(self.at, owner, self.thread) {
            (entry.key, entry.hint.large) = (!key, owner);
        } else if tries < 2 * REGEXP_WORDS {
            self.cursor.tries += 1;
            return RuntimeStep::Hidden;
        } else {
            owner = 0;
        }
        self.leave_frame();
        let flags = if owner == 0 { frame_flag::KIND_ONLY } else { 0 };
        self.found.unwound(RuntimeFrame { owner, check: code.check(owner), flags, ..frame })
    }
}
