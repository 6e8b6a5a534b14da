//! The steps through the frames of language runtimes, one module for each. [`RuntimeWalk`] decides which
//! frames they get.
//!
//! To add a runtime, write a module with a [`Walker`] as [`php`] does, and list it in
//! [`for_each_runtime`](crate::for_each_runtime).

pub mod beam;
pub mod clr;
mod dispatch;
mod hints;
pub mod hotspot;
mod machine_code;
pub mod perl;
pub mod php;
pub mod python;
mod reading;
pub mod ruby;
pub mod v8;

pub use dispatch::{MAX_STEPS, Progress, RuntimeWalk};
pub use hints::CodeHints;
pub use reading::{Block, MAX_BLOCK_BYTES};

use bytemuck::Zeroable;

use super::{Isa, Memory, Registers, SampledRegisters};
use crate::abi::{Cursor, RuntimeFrame, RuntimeInstance, Spans, UnwindError, WalkEnd};

/// Calls a macro with the module and the [`Walker`] of every runtime. The BPF program of a runtime is
/// named after its module.
#[macro_export]
macro_rules! for_each_runtime {
    ($with:ident) => {
        $with! {
            php::Php, python::Python, ruby::Ruby, perl::Perl, hotspot::HotSpot, v8::V8, clr::Clr, beam::Beam
        }
    };
}

/// All that a runtime's step may look at, apart from the thread's memory.
pub struct StepContext<'a> {
    pub isa: Isa,
    pub instance: &'a RuntimeInstance,
    pub cursor: &'a mut Cursor,
    /// The index of the instance's range that holds the present native frame, or else a [`super::CodeWithoutRule`]. It is
    /// `None` once the native walk has ended, and an interpreter then gives all its remaining frames.
    pub range: Option<u32>,
    /// The registers of the present native frame. A step that returns [`RuntimeStep::Caller`] or
    /// [`RuntimeStep::Unwound`] has replaced them.
    pub registers: &'a mut Registers,
    pub thread_pointer: u64,
    pub block: &'a mut Block,
    pub hints: &'a mut CodeHints,
    pub found: &'a mut FoundFrame,
}

/// Where a step leaves the frame that it has found. If the frame were a field of [`RuntimeStep`], the compiler would
/// copy its undefined bytes for the other variants, and Linux 5.10 refuses to read an unwritten word of the BPF stack.
#[repr(transparent)]
#[derive(Zeroable)]
pub struct FoundFrame(RuntimeFrame);

impl FoundFrame {
    #[inline(always)]
    pub fn frame(&mut self, frame: RuntimeFrame) -> RuntimeStep {
        self.0 = frame;
        RuntimeStep::Frame
    }

    #[inline(always)]
    pub fn unwound(&mut self, frame: RuntimeFrame) -> RuntimeStep {
        self.0 = frame;
        RuntimeStep::Unwound
    }
}

/// What one step of a runtime did.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RuntimeStep {
    /// It left a [`FoundFrame`], whose `native_depth` and `slot` the walk fills in. It is called again, unless
    /// the frame is an entry frame.
    Frame,
    /// It passed a frame that is not shown, and is called again.
    Hidden,
    /// It has no more to say about this native frame, which is unwound by its table.
    HandBack,
    /// It has unwound this native frame itself, and the walk goes on from the new registers.
    Caller,
    /// Like `Caller`, and the native frame is the [`FoundFrame`], which is shown in its place.
    Unwound,
    /// The native frame cannot be unwound, and the stack ends. Its last few frames, of which this one is the
    /// last, may be `doubtful`, and are then left out.
    Lost { doubtful: u16 },
    /// The runtime has a stack of its own, whose frames it has given. The whole stack ends with those, and the
    /// present native frame is left out.
    End(WalkEnd),
    /// The thread has no more frames of this runtime.
    Root,
}

/// What [`Walker::locate`] works with.
pub struct LocateContext<'a> {
    pub instance: &'a RuntimeInstance,
    /// Its `owner` may be replaced by one that stays valid for longer.
    pub frame: &'a mut RuntimeFrame,
    pub block: &'a mut Block,
    /// These are empty at first.
    pub spans: &'a mut Spans,
}

/// How much of a function's description lies in the memory that [`Walker::locate`] has met.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Located {
    All,
    /// Userspace should read the rest from the live process, and soon.
    Part,
}

pub type StepResult = Result<RuntimeStep, UnwindError>;

/// The step of one runtime, or of several.
pub trait Walker {
    fn step(context: StepContext, thread: &mut (impl Memory + SampledRegisters)) -> StepResult;

    /// Whether the step is offered every frame that has no unwind rule. This suits a runtime whose code is
    /// scattered over more ranges than an instance has. It hands back the frames that are not its own.
    #[inline(always)]
    fn finds_own_code(_instance: &RuntimeInstance) -> bool {
        false
    }

    /// Finds the spans of a frame's function. Returns `None` if it no longer has the frame's check
    /// value. The BPF program runs this once for each function, and sends the spans and all that was
    /// read. Userspace runs it again on that copy, or else on the live process.
    /// The default sends nothing, and leaves the whole function for userspace to read.
    #[inline(always)]
    fn locate(_context: LocateContext, _memory: &mut impl Memory) -> Option<Located> {
        Some(Located::Part)
    }
}

/// Takes the step of whichever runtime the instance is of.
pub struct EveryRuntime;

macro_rules! every_runtime {
    ($($module:ident::$walker:ident),+) => {
        impl Walker for EveryRuntime {
            #[inline(always)]
            fn step(
                context: StepContext,
                thread: &mut (impl Memory + SampledRegisters),
            ) -> StepResult {
                match context.instance.walker {
                    $($module::ID => $module::$walker::step(context, thread),)+
                    _ => Ok(RuntimeStep::Root),
                }
            }

            #[inline(always)]
            fn finds_own_code(instance: &RuntimeInstance) -> bool {
                $(instance.walker == $module::ID && $module::$walker::finds_own_code(instance))||+
            }
        }

        /// Returns the name of the module that has this `ID`, or `every_runtime` if none does.
        pub fn program_name(id: u32) -> &'static str {
            match id {
                $($module::ID => stringify!($module),)+
                _ => "every_runtime",
            }
        }
    };
}
for_each_runtime!(every_runtime);
