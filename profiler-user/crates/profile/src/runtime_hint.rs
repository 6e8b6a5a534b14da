//! Facts about language runtimes, which callers pass in so that no other crate has to name a runtime.

/// One fact about a language runtime that makes advice more specific.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RuntimeHint {
    /// `function` is an interpreter's main loop. `advice` is given when a process runs that loop
    /// and none of its interpreted functions is symbolized.
    InterpreterLoop { function: &'static str, advice: &'static str },
    /// Files whose paths end in `extension` hold code that cannot be symbolized. `advice` completes
    /// a sentence that starts with their names, as in "is precompiled code; start it with ...".
    PrecompiledFiles { extension: &'static str, advice: &'static str },
    /// `option` makes the JIT compiler of `runtime` keep frame pointers.
    FramePointerOption { runtime: &'static str, option: &'static str },
    /// `sentence` gives another reason why a frame may be outside any mapped file.
    FrameOutsideFiles { sentence: &'static str },
    /// `sentence` says how exact the lines are of a compilation whose source file ends in `extension`.
    ApproximateLines { extension: &'static str, sentence: &'static str },
    /// JIT symbols that start with `prefix` are trampolines that stand for interpreted functions,
    /// so their machine code is not worth annotating.
    InterpreterTrampolines { prefix: &'static str },
    /// Threads queue for a lock in the functions whose names have one of these parts, and each sleeps on a futex of its own.
    LockFunctions { parts: &'static [&'static str] },
}

impl RuntimeHint {
    pub fn is_lock_function(&self, name: &str) -> bool {
        matches!(self, Self::LockFunctions { parts } if parts.iter().any(|part| name.contains(part)))
    }
}
