//! Walks the frames of .NET's runtime, the CLR, on x86-64. They are on the native stack, and many have no frame
//! pointer. Each method has unwind info in the format of Windows, whether the JIT compiled it or it is ReadyToRun code
//! in a DLL.
//!
//! An instance's one range is an empty one in the runtime's binary. The runtime's own map leads to its code.

pub mod code_map;
mod unwind_info;

use bytemuck::{Pod, Zeroable};

use super::hints::Hint;
use super::reading::{cursor, layout};
use super::{Block, CodeHints, FoundFrame, RuntimeStep, StepContext, StepResult, Walker};
use crate::abi::{RuntimeFrame, RuntimeInstance, frame_flag};
use crate::unwind::call_site::{ends_in_call_by_address, follows_call};
use crate::unwind::{CodeWithoutRule, Isa, Memory, Registers, SampledRegisters};
use code_map::{Method, MethodStart, Section};
use unwind_info::FrameRule;

/// The `walker` of an instance of the CLR.
pub const ID: u32 = 7;

/// What a frame is. Its position counts from its id.
pub enum FrameKind {
    /// The id is the method's first instruction, and the owner its `RealCodeHeader`.
    Jit,
    /// The id is the first instruction of the method or of its funclet, and the owner one more than the address of
    /// the `RangeSection` of its DLL.
    ReadyToRun,
    /// A few instructions that the runtime made to lead to a method, or a write barrier.
    Stub,
}

impl FrameKind {
    pub fn of(frame: &RuntimeFrame) -> Self {
        match frame.owner {
            0 => Self::Stub,
            owner if owner % 2 == 0 => Self::Jit,
            _ => Self::ReadyToRun,
        }
    }
}

layout! {
    /// The offsets of members. One that this version lacks is 0.
    pub struct Offsets {
        fragment_begin, fragment_section, section_flags, section_module, section_heap, heap_map_base, heap_nibbles,
        header_method, header_functions, method_flags, chunk_bytes, chunk_tokens, table_module, table_canonical,
        dynamic_name, module_base, image_layout, module_ready_to_run, entry_points, major_version,
    } and 0 unused
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Layout {
    /// The address of the top level of the `RangeSectionMap`.
    pub code_map: u64,
    pub at: Offsets,
}

/// The steps through a frame for which there is no hint.
mod stage {
    pub const FIND_SECTION: u32 = 0;
    pub const FIND_METHOD: u32 = 1;
    pub const FIND_FUNCTION: u32 = 2;
    pub const UNWIND: u32 = 3;
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ClrCursor {
    /// The section of the last address that was looked up, which the next one is often in too.
    section: Section,
    /// In JIT code, the present frame's method.
    method: Method,
    /// The address of its `RUNTIME_FUNCTION`.
    function: u64,
    stage: u32,
    /// How many words of the nibble map have had no method's start.
    empty_words: u32,
}

/// What one step has to work with.
struct Step<'a, T> {
    instance: &'a RuntimeInstance,
    layout: &'a Layout,
    cursor: &'a mut ClrCursor,
    registers: &'a mut Registers,
    block: &'a mut Block,
    hints: &'a mut CodeHints,
    found: &'a mut FoundFrame,
    thread: &'a mut T,
}

impl<T: Memory + SampledRegisters> Step<'_, T> {
    #[inline(always)]
    fn leave(&mut self, frame: RuntimeFrame, rule: FrameRule) -> Option<RuntimeStep> {
        *self.registers = rule.caller(self.registers, self.thread)?;
        self.cursor.stage = stage::FIND_SECTION;
        Some(self.found.unwound(frame))
    }

    /// A hint has the frame's rule and its owner. There are none for code that can be freed, so none needs confirming.
    #[inline(always)]
    fn through_known_call(&mut self) -> Option<RuntimeStep> {
        let pc = self.registers.pc;
        let hint =
            self.hints.get(self.instance, pc).filter(|_| !self.registers.is_interrupted())?;
        let step = self.leave(hint.frame(pc), FrameRule(hint.small))?;
        // The native frames between two runs of methods have no hints, so the next frame is ours if it has one.
        let is_ours = self.hints.get(self.instance, self.registers.pc).is_some();
        self.registers.flags = if is_ours { Registers::IN_RUNTIME } else { 0 };
        Some(step)
    }

    /// A stub has no frame, and calls nothing. One that is in no section is a write barrier, if it was called as those are.
    #[inline(always)]
    fn through_stub(&mut self, is_in_section: bool) -> Option<RuntimeStep> {
        let caller = self
            .thread
            .read_stack_word(self.registers.sp & !7)
            .filter(|_| self.registers.is_interrupted())?;
        let is_return_address = match is_in_section {
            true => follows_call(Isa::X86_64, caller, self.thread),
            false => ends_in_call_by_address(self.thread.read_value(caller.wrapping_sub(8))?),
        };
        let frame =
            RuntimeFrame { check: 1, flags: frame_flag::KIND_ONLY, ..RuntimeFrame::default() };
        is_return_address.then(|| self.leave(frame, FrameRule::NO_FRAME))?
    }

    #[inline(always)]
    fn unwind(&mut self, address: u64) -> Option<RuntimeStep> {
        let ClrCursor { section, method, function, .. } = &*self.cursor;
        let [begin, end, info]: [u32; 3] = self.thread.read_value(*function)?;
        let [begin, end, info] =
            [begin, end, info].map(|offset| section.begin.wrapping_add(offset.into()));
        if !(begin..end).contains(&address) {
            return self.through_stub(true);
        }
        let (id, owner, check) = match section.is_ready_to_run() {
            true => (begin, section.address | 1, code_map::ready_to_run_check(begin)),
            false => (method.start, method.header, method.check),
        };
        let (position, can_be_freed) = (address.wrapping_sub(id) as u32, section.can_be_freed());
        let pc = self.registers.pc;
        let in_epilogue = self
            .registers
            .is_interrupted()
            .then(|| FrameRule::in_epilogue(pc, [begin, end], self.thread));
        let rule = match in_epilogue.flatten() {
            Some(rule) => rule,
            None => FrameRule::from_info(info, pc.wrapping_sub(begin), self.block, self.thread)?,
        };
        if !self.registers.is_interrupted() && !can_be_freed {
            self.hints.set(
                self.instance,
                pc,
                Hint { check, position, small: rule.0, large: owner },
            );
        }
        let frame = RuntimeFrame { id, owner, check, position, ..RuntimeFrame::default() };
        self.leave(if T::IS_LATE && can_be_freed { RuntimeFrame::UNKNOWN } else { frame }, rule)
    }

    /// Returns `None` for a frame that is to stay a native one.
    #[inline(always)]
    fn take(&mut self, is_generated: bool) -> Option<RuntimeStep> {
        let (address, at) = (self.registers.lookup_address(), &self.layout.at);
        match self.cursor.stage {
            stage::FIND_SECTION => {
                if let Some(step) = self.through_known_call() {
                    return Some(step);
                } else if !self.cursor.section.holds(address) {
                    match Section::find(self.layout, address, self.block, self.thread) {
                        Some(section) => self.cursor.section = section,
                        None => return is_generated.then(|| self.through_stub(false))?,
                    }
                }
                let is_jit = !self.cursor.section.is_ready_to_run();
                self.cursor.stage = if is_jit { stage::FIND_METHOD } else { stage::FIND_FUNCTION };
                self.cursor.empty_words = 0;
            }
            stage::FIND_METHOD => {
                let section = &self.cursor.section;
                match section.method_start(
                    address,
                    &mut self.cursor.empty_words,
                    self.block,
                    self.thread,
                ) {
                    MethodStart::FurtherBack => {}
                    MethodStart::Nowhere => return self.through_stub(true),
                    MethodStart::At(start) => {
                        let Some(method) =
                            Method::read(at, section, start, self.block, self.thread)
                        else {
                            return self.through_stub(true);
                        };
                        (self.cursor.method, self.cursor.stage) = (method, stage::FIND_FUNCTION);
                    }
                }
            }
            stage::FIND_FUNCTION => {
                let ClrCursor { section, method, .. } = &*self.cursor;
                let table = match section.is_ready_to_run() {
                    true => section.tables,
                    false => method.functions(at, self.thread)?,
                };
                self.cursor.function = section.function_at(table, address, self.thread)?;
                self.cursor.stage = stage::UNWIND;
            }
            _ => return self.unwind(address),
        }
        Some(RuntimeStep::Hidden)
    }
}

pub struct Clr;

impl Walker for Clr {
    #[inline(always)]
    fn step(context: StepContext, thread: &mut (impl Memory + SampledRegisters)) -> StepResult {
        let StepContext {
            isa: Isa::X86_64,
            instance,
            registers,
            block,
            hints,
            range: Some(range),
            ..
        } = context
        else {
            return Ok(RuntimeStep::HandBack);
        };
        let (layout, cursor) = (instance.layout(), cursor(context.cursor));
        let mut step = Step {
            instance,
            layout,
            cursor,
            registers,
            block,
            hints,
            found: context.found,
            thread,
        };
        Ok(step.take(range == CodeWithoutRule::Generated as u32).unwrap_or_else(|| {
            step.cursor.stage = stage::FIND_SECTION;
            RuntimeStep::HandBack
        }))
    }

    #[inline(always)]
    fn finds_own_code(_: &RuntimeInstance) -> bool {
        true
    }
}
