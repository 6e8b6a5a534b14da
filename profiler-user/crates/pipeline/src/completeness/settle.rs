//! The second step of the decision, which looks at the symbols of a stack's outermost frames.

use super::{NativeEnd, WalkOutcome};
use bpfprof_profile::{Function, Id, Location, Profile, Stack, StackEnd, Unnamed};
use bpfprof_runtimes::RuntimeId;
use profiler_ebpf::abi::UnwindError;

/// The functions in which libc starts a process or a thread. Each runtime lists its own.
const LIBC_START_FUNCTIONS: [&str; 10] = [
    "_start",
    "__libc_start_main",
    "__libc_start_main_impl",
    "__libc_start_call_main",
    "libc_start_main_stage2",
    "start_thread",
    "clone",
    "clone3",
    "__clone3",
    "thread_start",
];

/// Settles the ends of the stacks of a profile whose locations have their symbols.
pub struct StackFinisher<'a> {
    profile: &'a mut Profile,
    /// The location that stands for a frame of which nothing is known. It is added at its first use.
    unknown: Option<Id<Location>>,
}

impl<'a> StackFinisher<'a> {
    pub fn new(profile: &'a mut Profile) -> Self {
        Self { profile, unknown: None }
    }

    /// Sets the stack's end, and removes the frames that cannot be believed. Returns the summary's
    /// key for each reason why frames are missing.
    pub fn settle(&mut self, stack: &mut Stack, outcome: WalkOutcome) -> Vec<&'static str> {
        let (end, reason) = match outcome.native {
            NativeEnd::Root => (StackEnd::Root, None),
            NativeEnd::NotWalked => {
                stack.frames.push(self.unknown());
                (StackEnd::Root, None)
            }
            NativeEnd::OverMemoryLimit => (StackEnd::Truncated, Some("memory_limit")),
            NativeEnd::Failed(error @ UnwindError::TooDeep) => {
                (StackEnd::Truncated, Some(error.code()))
            }
            NativeEnd::FramePointersEnded(error)
                if self.ends_in_start_function(stack)
                    || self.ends_in_stripped_libc(stack, error) =>
            {
                (StackEnd::Root, None)
            }
            NativeEnd::Failed(error) | NativeEnd::FramePointersEnded(error) => {
                (StackEnd::Broken, Some(error.code()))
            }
            NativeEnd::FallbackEnded { .. } if self.ends_in_start_function(stack) => {
                (StackEnd::Root, None)
            }
            NativeEnd::FallbackEnded { trusted } => {
                stack.frames.truncate(trusted);
                (StackEnd::Broken, Some(self.why_no_table(stack)))
            }
            NativeEnd::FallbackFailed => (StackEnd::Broken, Some(self.why_no_table(stack))),
        };
        let (end, reason) = match end {
            StackEnd::Root if !outcome.had_rules && self.may_lack_callers(stack) => {
                (StackEnd::Broken, Some("unchecked_frame_pointer"))
            }
            _ => (end, reason),
        };
        stack.end = end;
        let mut reasons =
            Vec::from_iter(reason.into_iter().chain(outcome.script_error.map(UnwindError::code)));
        reasons.extend(stack.kernel_truncated.then_some("kernel_too_deep"));
        reasons.extend(self.mark_hidden_callers(stack).then_some("hidden_caller"));
        reasons.extend(stack.frames.iter().filter_map(|id| self.why_no_lines(*id)));
        reasons.sort_unstable();
        reasons.dedup();
        reasons
    }

    /// Code that leaves the frame pointer alone passes on that of some outer frame. A walk by frame pointers then
    /// reaches the root all the same, without the callers in between.
    fn may_lack_callers(&self, stack: &Stack) -> bool {
        let mut modules = stack.frames.iter().filter_map(|id| self.profile.locations[*id].module);
        modules.any(|module| self.profile.modules[module].may_hide_callers)
    }

    /// Returns the reason if a location may lack inlined frames because its debug info was unusable.
    fn why_no_lines(&self, id: Id<Location>) -> Option<&'static str> {
        let location = &self.profile.locations[id];
        let error = self.profile.modules[location.module?].debug_info_error?;
        location.lines.iter().all(|line| line.number == 0).then(|| error.code())
    }

    fn unknown(&mut self) -> Id<Location> {
        *self.unknown.get_or_insert_with(|| self.profile.locations.push(Location::default()))
    }

    /// Returns the function that holds a location's code, and not one that was inlined there.
    fn function(&self, id: Id<Location>) -> Option<&Function> {
        self.profile.locations[id].lines.last().map(|line| &self.profile.functions[line.function])
    }

    fn name(&self, id: Id<Location>) -> Option<&str> {
        self.function(id).map(|function| function.name.as_str())
    }

    fn ends_in_start_function(&self, stack: &Stack) -> bool {
        let is_start = |name: &str| {
            LIBC_START_FUNCTIONS.contains(&name)
                || RuntimeId::all().any(|runtime| runtime.start_functions().contains(&name))
        };
        let mut names = stack.frames[stack.kernel_frames..].iter().rev().map(|id| self.name(*id));
        // Only a program's `_start` calls `__libc_start_main`, whether or not it has a symbol.
        names.next().flatten().is_some_and(is_start)
            || names.next().flatten() == Some("__libc_start_main")
    }

    /// A stripped libc has no symbol for the caller of `main` or of a thread's first function.
    fn ends_in_stripped_libc(&self, stack: &Stack, error: UnwindError) -> bool {
        let &[.., callee, outermost] = &stack.frames[stack.kernel_frames..] else { return false };
        self.profile.is_in_libc(outermost)
            && self.name(outermost).is_none()
            && (error == UnwindError::ZeroFramePointer || self.name(callee) == Some("main"))
    }

    /// Tells a file that has no unwind table for the outermost frame from one that could not be read.
    fn why_no_table(&self, stack: &Stack) -> &'static str {
        let outermost = stack.frames.last().map(|id| &self.profile.locations[*id]);
        let unsymbolized = outermost.filter(|location| location.lines.is_empty());
        match unsymbolized.map(|location| self.profile.why_unnamed(location.module)) {
            None
            | Some(
                Unnamed::NoSymbols
                | Unnamed::BetweenSymbols
                | Unnamed::OutsideAnyFile
                | Unnamed::NoCodeMap,
            ) => "no_unwind_table",
            Some(_) => "file_unavailable",
        }
    }

    /// Puts the unknown location in place of each frame that a runtime left where the true caller
    /// belongs. Returns whether there was one.
    fn mark_hidden_callers(&mut self, stack: &mut Stack) -> bool {
        let managed = |id: Id<Location>| {
            self.function(id).filter(|_| self.profile.is_managed(&self.profile.locations[id]))
        };
        let hides_caller = |depth: &usize| {
            let (Some(callee), Some(next)) =
                (managed(stack.frames[depth - 1]), managed(stack.frames[*depth]))
            else {
                return false;
            };
            RuntimeId::all().any(|runtime| runtime.hides_caller(callee, next))
        };
        let hidden =
            Vec::from_iter((stack.kernel_frames + 1..stack.frames.len()).filter(hides_caller));
        hidden.iter().for_each(|depth| stack.frames[*depth] = self.unknown());
        !hidden.is_empty()
    }
}
