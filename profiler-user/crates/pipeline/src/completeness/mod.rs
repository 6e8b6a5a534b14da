//! Decides how much of a user stack can be believed, and whether the stack is complete. No other
//! code sets a recorded stack's [`Stack::end`].
//!
//! The decision has two steps. [`assess`] has only the addresses and the mappings. A walk by frame
//! pointers cannot tell start code from a broken chain, so [`StackFinisher::settle`] looks again once the
//! frames have symbols.

mod settle;

use bpfprof_profile::Stack;
use profiler_ebpf::abi::{UnwindError, WalkEnd, sample_flag};
use profiler_ebpf::unwind::SKIPPED_FRAME;

use crate::RawSample;
use crate::address_space::{AddressSpace, Region};
use crate::host::MappedFile;
pub use settle::StackFinisher;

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
