//! Decides how much of a user stack can be believed, and whether the stack is complete. No other
//! code sets a recorded stack's [`Stack::end`].
//!
//! The decision has two steps. [`assess`] has only the addresses and the mappings. A walk by frame
//! pointers cannot tell start code from a broken chain, so [`StackFinisher::settle`] looks again once the
//! frames have symbols.

use bpfprof_profile::{Function, Id, Location, Profile, Stack, StackEnd, Unnamed};
use bpfprof_runtimes::RuntimeId;
use profiler_ebpf::abi::{UnwindError, WalkEnd, sample_flag};
use profiler_ebpf::unwind::SKIPPED_FRAME;

use crate::RawSample;
use crate::address_space::{AddressSpace, Region};
use crate::host::MappedFile;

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

/// All that is known about how a stack ends, until its frames have symbols.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct WalkOutcome {
    native: NativeEnd,
    /// Why the walk of a runtime's frames stopped early, if it did.
    script_error: Option<UnwindError>,
    /// Whether every step was by a rule, and none by a frame pointer alone.
    had_rules: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
enum NativeEnd {
    #[default]
    Root,
    /// The walk failed, whatever the symbols say.
    Failed(UnwindError),
    /// A walk by frame pointers alone stopped, perhaps because start code keeps no frame pointer.
    FramePointersEnded(UnwindError),
    /// A walk by tables met code without one, and went on by frame pointers. The frames after the
    /// first `trusted` of the whole stack are believed only if they lead to start code.
    FallbackEnded { trusted: usize },
    /// As before, but it is known that the frame pointers led nowhere, and their frames are gone.
    FallbackFailed,
    /// The sink had no room for the outer frames.
    OverMemoryLimit,
    /// The stack stands for time in which no stack was walked.
    NotWalked,
}

/// A user frame whose address can be believed.
pub(crate) struct UserFrame<'a, F> {
    /// For a caller, this address is within its call instruction.
    pub address: u64,
    pub region: Option<&'a Region<F>>,
}

/// Returns the user frames of a sample that can be believed, innermost first, and how its walk
/// ended. The sample's stack has `kernel_depth` kernel frames.
pub(crate) fn assess<'a, F: MappedFile + Clone>(
    sample: &RawSample,
    space: Option<&'a AddressSpace<F>>,
    kernel_depth: usize,
    kernel_walker_depth: usize,
) -> (Vec<UserFrame<'a, F>>, WalkOutcome) {
    let (header, addresses) = (&sample.header, sample.user_addresses());
    let is_kernel_walked = header.flags & sample_flag::KERNEL_WALKED != 0;
    let is_after_system_call = header.flags & sample_flag::AFTER_SYSTEM_CALL != 0;
    let mut error = match header.end() {
        _ if is_kernel_walked && addresses.len() >= kernel_walker_depth => {
            Some(UnwindError::TooDeep)
        }
        WalkEnd::Root => None,
        WalkEnd::Deferred => Some(UnwindError::SnapshotLost),
        WalkEnd::Failed(error) => Some(error),
    };
    let mut frames = Vec::with_capacity(addresses.len());
    let is_unwound_by_runtime = |depth: usize| {
        let mut frames = sample.runtime_stack.iter().flat_map(|stack| stack.jit_frames());
        frames.any(|frame| usize::from(frame.native_depth) == depth)
    };
    for (depth, &address) in addresses.iter().enumerate() {
        // A call is charged to itself, and not to what follows it, which may be another function's.
        let is_after_call = if depth == 0 { is_after_system_call } else { is_kernel_walked };
        let address = address.wrapping_sub(is_after_call.into());
        let region = space.and_then(|space| space.region_at(address));
        // An address outside executable memory is no return address, so the walk had gone astray.
        if region.is_none() && depth > 0 && address != SKIPPED_FRAME {
            error = Some(UnwindError::OutsideMappings);
            break;
        }
        frames.push(UserFrame { address, region });
        let is_newer = |(space, region)| {
            AddressSpace::has_other_rules_since(space, region, header.mappings_sequence)
        };
        // The BPF program went on by the rules of the file that had been at this address before.
        if header.mappings_sequence != 0
            && depth < sample.walked_in_kernel
            && space.zip(region).is_some_and(is_newer)
            && !is_unwound_by_runtime(depth)
        {
            error = Some(UnwindError::StaleMappings);
            break;
        }
    }

    let before_fallback = header.frames_before_fallback as usize;
    let has_script = sample.runtime_stack.as_ref().is_some_and(|stack| !stack.frames.is_empty());
    let ends_in_jit_code =
        frames.last().and_then(|frame| frame.region).is_some_and(Region::may_hold_jit_code);
    let slots = sample.runtime_stack.iter().flat_map(|stack| &stack.state.slots);
    let script_error =
        slots.filter(|slot| slot.instance.walker != 0).find_map(|slot| match slot.end() {
            WalkEnd::Failed(error) => Some(error),
            WalkEnd::Root | WalkEnd::Deferred => None,
        });
    let native = match error {
        None => NativeEnd::Root,
        // A Ruby fiber's first function has a table that leads to zeroed registers.
        Some(UnwindError::ZeroFramePointer)
            if before_fallback == 0 && has_script && script_error.is_none() =>
        {
            NativeEnd::Root
        }
        Some(error @ (UnwindError::TooDeep | UnwindError::BadRuntimeFrame)) => {
            NativeEnd::Failed(error)
        }
        Some(error) if before_fallback == 0 && (header.mappings_sequence != 0 || has_script) => {
            NativeEnd::Failed(error)
        }
        Some(error) if before_fallback == 0 => NativeEnd::FramePointersEnded(error),
        // Erlang's stacks end in JIT code.
        Some(error)
            if !has_script && (error == UnwindError::ZeroFramePointer || ends_in_jit_code) =>
        {
            NativeEnd::FallbackEnded { trusted: kernel_depth + before_fallback }
        }
        Some(_) => {
            frames.truncate(before_fallback);
            // The last caller may still be start code, since musl's has no table.
            if before_fallback > 1 && !has_script {
                NativeEnd::FallbackEnded { trusted: kernel_depth + before_fallback }
            } else {
                NativeEnd::FallbackFailed
            }
        }
    };
    (
        frames,
        WalkOutcome {
            native,
            script_error,
            had_rules: before_fallback == 0 && header.mappings_sequence != 0,
        },
    )
}

impl WalkOutcome {
    /// The outcome for an empty stack, which stands for time in which no stack was walked.
    pub(crate) const NOT_WALKED: Self =
        Self { native: NativeEnd::NotWalked, script_error: None, had_rules: false };

    /// The outcome for a sample whose user stack cannot be believed at all.
    pub(crate) const IN_KERNEL_ENTRY: Self = Self {
        native: NativeEnd::Failed(UnwindError::InKernelEntry),
        script_error: None,
        had_rules: false,
    };

    /// The outcome once the stack has been cut where the frames of its runtime ran out of room.
    pub(crate) fn cut_by_runtime(self) -> Self {
        Self { native: NativeEnd::Failed(UnwindError::TooDeep), ..self }
    }

    pub(crate) fn reached_root(self) -> bool {
        self.native == NativeEnd::Root
    }

    /// Cuts a stack down to its innermost `depth` frames to save memory, and returns its new outcome.
    pub fn cut_for_memory(self, stack: &mut Stack, mut depth: usize) -> Self {
        if let NativeEnd::FallbackEnded { trusted } = self.native {
            depth = depth.min(trusted);
        }
        stack.frames = stack.frames[..depth].to_vec();
        (stack.kernel_frames, stack.kernel_truncated) = (stack.kernel_frames.min(depth), false);
        if let Some(interrupt) = &mut stack.interrupt {
            interrupt.frames = interrupt.frames.min(depth);
        }
        Self { native: NativeEnd::OverMemoryLimit, script_error: None, had_rules: false }
    }
}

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
