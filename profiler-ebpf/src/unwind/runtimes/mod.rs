//! The steps through the frames of language runtimes, one module for each. [`RuntimeWalk`] decides which
//! frames they get.
//!
//! To add a runtime, write a module with a [`Walker`] as [`php`] does, and list it in
//! [`for_each_runtime`](crate::for_each_runtime).

mod dispatch;
pub mod php;

pub use dispatch::{MAX_STEPS, Progress, RuntimeWalk};

use super::{Isa, Memory, Registers, SampledRegisters};
use crate::abi::{Cursor, RuntimeFrame, RuntimeInstance, Spans, UnwindError};

/// Calls a macro with the module and the [`Walker`] of every runtime. The BPF program of a runtime is
/// named after its module.
#[macro_export]
macro_rules! for_each_runtime {
    ($with:ident) => {
        $with! { php::Php }
    };
}

/// All that a runtime's step may look at, apart from the thread's memory.
pub struct StepContext<'a> {
    pub isa: Isa,
    pub instance: &'a RuntimeInstance,
    pub cursor: &'a mut Cursor,
    /// The index of the instance's range that holds the present native frame. It is `None` once the
    /// native walk has ended, and an interpreter then gives all its remaining frames.
    pub range: Option<u32>,
    /// The registers of the present native frame. A step that returns [`RuntimeStep::Caller`] has
    /// replaced them.
    pub registers: &'a mut Registers,
    pub thread_pointer: u64,
    /// A step that returns a frame lists here the memory that its function's name is made from.
    pub spans: &'a mut Spans,
}

/// What one step of a runtime did.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RuntimeStep {
    /// It found a frame, whose `native_depth` and `slot` the walk fills in. It is called again, unless
    /// the frame is an entry frame.
    Frame(RuntimeFrame),
    /// It passed a frame that is not shown, and is called again.
    Hidden,
    /// It has no more to say about this native frame, which is unwound by its table.
    HandBack,
    /// It has unwound this native frame itself, and the walk goes on from the new registers.
    Caller,
    /// The thread has no more frames of this runtime.
    Root,
}

pub type StepResult = Result<RuntimeStep, UnwindError>;

/// The step of one runtime, or of several.
pub trait Walker {
    fn step(context: StepContext, thread: &mut (impl Memory + SampledRegisters)) -> StepResult;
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
