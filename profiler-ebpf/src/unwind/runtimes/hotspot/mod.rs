//! Walks the frames of the HotSpot JVM, all of which are on the native stack. No frame pointer is needed,
//! because each compiled method says how large its frame is.
//!
//! An instance's first range is an empty one in `libjvm.so`, and the others are the heaps of the code cache.

mod arm64;
mod blob;
mod compiled;
mod interpreted;
pub mod method;
mod stub;
#[cfg(test)]
mod tests;
mod x86_64;

use bytemuck::{Pod, Zeroable};

pub use blob::Blob;

use super::reading::{cursor, layout};
use super::{
    Block, CodeHints, FoundFrame, LocateContext, Located, RuntimeStep, StepContext, StepResult,
    Walker,
};
use crate::abi::{MAX_RANGES, RuntimeFrame, RuntimeInstance};
use crate::unwind::call_site::follows_call;
use crate::unwind::native::ARM64_ADDRESS_BITS;
use crate::unwind::{Isa, Memory, Registers, SampledRegisters};

/// The `walker` of an instance of HotSpot.
pub const ID: u32 = 5;
pub const MAX_HEAPS: usize = MAX_RANGES - 1;

/// What the `id` of a frame is the address of. The frame's `owner` is one of these.
pub mod frame_kind {
    /// A `Method`. The position is one more than the index of the bytecode.
    pub const INTERPRETED: u64 = 1;
    /// The heap block of an `nmethod`. The position counts from the start of that block.
    pub const COMPILED: u64 = 2;
    /// The heap block of any other `CodeBlob`, with a position as for a compiled method.
    pub const STUB: u64 = 3;
    /// Nothing. The frame stands for those frames of a virtual thread that are not on the stack.
    pub const ON_HEAP: u64 = 4;
}

layout! {
    /// What `libjvm.so` says of its structs. The members of a `CodeBlob` or an `nmethod` count from the start
    /// of its heap block, and one that this version lacks is 0.
    pub struct Offsets {
        segment_shift, block_used, blob, blob_bytes, blob_name, blob_size, header_size, frame_size,
        frame_complete, code_begin, has_pointers, nmethod_bytes, compile_id, original_pc, deopt_handler,
        deopt_mh_handler, verified_entry, nmethod_method, scopes_pcs, scopes_data, scopes_end, metadata,
        immutable_data, mutable_data, data_offset, relocation_size, const_method, const_method_bytes,
        const_method_words, method_flags, constants, code_size, name_index, signature_index, pool_bytes,
        pool_holder, class_name, source_in_class, source_in_pool, symbol_length, symbol_body, bcp_slot,
        sender_sp_register, skips_zero_bytes, stubs_have_index, is_arm64,
    } and 2 unused
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Layout {
    /// For each heap, the bytes that lead from each of its segments to the start of that segment's block.
    pub segment_maps: [u64; MAX_HEAPS],
    /// The address to which Java code returns if native code has called it.
    pub call_stub_return: u64,
    /// The start and the size of the interpreter's code.
    pub interpreter: [u64; 2],
    /// The part of that code which builds the frame of a method that has been called.
    pub method_entries: [u64; 2],
    /// The address of `StubCodeDesc::_list`, or 0 if its symbol has been stripped.
    pub stub_list: u64,
    pub at: Offsets,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct HotSpotCursor {
    /// How many frames the walk has passed since it entered the code cache.
    run_length: u64,
    /// How many places have been tried for the return address of the present frame.
    tries: u64,
    /// Nonzero if the last frame had no caller that could be believed.
    is_lost: u64,
    /// Nonzero if the last frame was a Java method's, so that the present one is at a call site.
    is_at_java_call: u64,
    last_method: method::Identity,
}

/// A run starts at an arbitrary instruction, or at a call of native code around which more may have been
/// pushed. If it fails within this many frames, it may have started at a stale return address.
const DOUBTFUL_FRAMES: u64 = 8;
/// How many words of the stack are searched for a return address that is not where it should be.
const MAX_TRIES: u64 = 96;

/// How much of a frame has been built.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Extent {
    /// The caller's stack pointer.
    top: u64,
    /// Whether the two words below `top` are the caller's frame pointer and the return address. If not, the
    /// first is still in its register, and so is the second on arm64.
    has_record: bool,
}

/// What one step has to work with.
struct Step<'a, T> {
    isa: Isa,
    instance: &'a RuntimeInstance,
    layout: &'a Layout,
    cursor: &'a mut HotSpotCursor,
    registers: &'a mut Registers,
    block: &'a mut Block,
    hints: &'a mut CodeHints,
    found: &'a mut FoundFrame,
    thread: &'a mut T,
}

impl<T: Memory + SampledRegisters> Step<'_, T> {
    /// Whether the frame is at a call of a Java method, around which nothing is pushed.
    #[inline(always)]
    fn is_at_java_call(&self) -> bool {
        self.cursor.is_at_java_call != 0
    }

    #[inline(always)]
    fn is_generated(&self, address: u64) -> bool {
        (1..MAX_RANGES).any(|heap| self.instance.range_holds(heap, address))
    }

    #[inline(always)]
    fn is_in_interpreter(&self, address: u64) -> bool {
        address.wrapping_sub(self.layout.interpreter[0]) < self.layout.interpreter[1]
    }

    /// Whether a word that a search has come upon is an address to which a Java method could return.
    #[inline(always)]
    fn is_java_return(&mut self, address: u64) -> bool {
        self.is_in_interpreter(address)
            || address == self.layout.call_stub_return
            || self.is_generated(address)
                && match self.isa {
                    Isa::Arm64 => follows_call(Isa::Arm64, address, self.thread),
                    _ => x86_64::call_target(address, self.thread).is_some(),
                }
    }

    /// Returns a register of the innermost frame, or 0 in any other frame.
    #[inline(always)]
    fn register(&mut self, index: u8) -> u64 {
        let is_known = self.registers.flags & Registers::SAMPLED != 0;
        self.thread.register(index).filter(|_| is_known).unwrap_or(0)
    }

    /// Returns a word of the stack, or 0 if it cannot be read, which no check takes for an address.
    #[inline(always)]
    fn word(&mut self, address: u64) -> u64 {
        self.thread.read_stack_word(address & !7).unwrap_or(0)
    }

    /// The extent of a frame that has not been built, or has been removed.
    #[inline(always)]
    fn no_frame(&self) -> Extent {
        let pushed = if self.isa == Isa::Arm64 { 0 } else { 8 };
        Extent { top: self.registers.sp.wrapping_add(pushed), has_record: false }
    }

    #[inline(always)]
    fn caller(&mut self, Extent { top, has_record }: Extent) -> Registers {
        let Registers { fp, extra, .. } = *self.registers;
        let fp = if has_record { self.word(top.wrapping_sub(16)) } else { fp };
        let is_in_register = self.isa == Isa::Arm64 && !has_record;
        let pc = if is_in_register { extra } else { self.word(top.wrapping_sub(8)) };
        let pc = if self.isa == Isa::Arm64 { pc & ARM64_ADDRESS_BITS } else { pc };
        Registers { pc, sp: top, fp, extra, flags: 0 }
    }

    /// Gives the present frame, and moves to its caller. Without one, the next step ends the walk.
    #[inline(always)]
    fn leave(&mut self, frame: RuntimeFrame, caller: Option<Registers>) -> RuntimeStep {
        let is_java = frame.owner <= frame_kind::COMPILED;
        (self.cursor.tries, self.cursor.is_at_java_call) = (0, is_java.into());
        self.cursor.run_length += 1;
        match caller {
            Some(caller) if !self.is_generated(caller.pc) => {
                (self.cursor.run_length, self.cursor.is_at_java_call) = (0, 0);
                *self.registers = caller;
                return self.found.unwound(frame);
            }
            Some(caller) => *self.registers = caller,
            None => self.cursor.is_lost = 1,
        }
        self.registers.flags |= Registers::IN_RUNTIME;
        self.found.unwound(frame)
    }

    /// Has the next step try another place for the return address, until the tries run out.
    #[inline(always)]
    fn try_again(&mut self, frame: RuntimeFrame) -> RuntimeStep {
        self.cursor.tries += 1;
        if self.cursor.tries > MAX_TRIES { self.leave(frame, None) } else { RuntimeStep::Hidden }
    }

    #[inline(always)]
    fn take(&mut self) -> Option<RuntimeStep> {
        if self.cursor.is_lost != 0 {
            return None;
        } else if let Some(step) = self.through_known_call() {
            return Some(step);
        } else if self.is_in_interpreter(self.registers.pc) {
            return self.through_interpreted();
        }
        let (address, at) = (self.registers.lookup_address(), &self.layout.at);
        let blob = Blob::find(self.instance, address, self.block, self.thread)?;
        let frame = blob.frame(at, self.block, address);
        Some(match frame.owner {
            frame_kind::COMPILED => self.through_compiled(blob, frame),
            _ => self.through_stub(blob, frame),
        })
    }
}

pub struct HotSpot;

impl Walker for HotSpot {
    #[inline(always)]
    fn step(context: StepContext, thread: &mut (impl Memory + SampledRegisters)) -> StepResult {
        let StepContext { isa, instance, registers, block, hints, range: Some(_), .. } = context
        else {
            return Ok(RuntimeStep::HandBack);
        };
        let (layout, cursor) = (instance.layout(), cursor(context.cursor));
        let mut step = Step {
            isa,
            instance,
            layout,
            cursor,
            registers,
            block,
            hints,
            found: context.found,
            thread,
        };
        Ok(step.take().unwrap_or_else(|| {
            let doubtful = match step.cursor.run_length {
                length @ ..=DOUBTFUL_FRAMES => length as u16,
                _ => 1,
            };
            RuntimeStep::Lost { doubtful }
        }))
    }

    #[inline(always)]
    fn locate(context: LocateContext, memory: &mut impl Memory) -> Option<Located> {
        let LocateContext { instance, frame, block, spans } = context;
        if frame.owner != frame_kind::INTERPRETED {
            // The tables of a compiled method lead to every method that is inlined in it.
            return Some(Located::Part);
        }
        let at = &instance.layout::<Layout>().at;
        let [with_names, without] = method::locate(at, frame.id, block, spans, memory)?;
        (frame.check == with_names || frame.check == without).then_some(Located::All)
    }
}
