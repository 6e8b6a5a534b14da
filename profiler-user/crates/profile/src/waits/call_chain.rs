//! Shortens the stack of a wait or of its waker to the calls that tell it from others.

use super::report::CallChain;
use super::{Blocked, blocking_call};
use crate::view::{Frames, StackPart, ViewOptions, function_name, names};
use crate::{Id, Location, Profile, Stack};

/// Of the native frames on top of a script's, a wait shows this many, and its waker one.
const NATIVE_FRAMES_OF_WAIT: usize = 3;
const FRAMES_OF_INTERRUPT: usize = 3;
/// A standard library's frames between the call and the program's own code are shown as one ellipsis.
const STANDARD_LIBRARIES: [&str; 4] = ["std::", "core::", "__gthread_", "__gnu_cxx::"];

/// A runtime's own frames differ as it compiles a function, so most of them are left out unless all frames are wanted.
pub fn call_chain(profile: &Profile, stack: &Stack, options: &ViewOptions) -> CallChain {
    let is_kernel_only = options.only == Some(StackPart::Kernel);
    let (call, end) = (
        blocking_call(profile, stack, is_kernel_only),
        if is_kernel_only { stack.kernel_frames } else { stack.frames.len() },
    );
    let is_script = |id: &Id<Location>| profile.is_managed(&profile.locations[*id]);
    let frames = &stack.frames[call..end];
    // Every thread starts in libc, and every interrupt in the kernel's entry code.
    let is_start = |id: &Id<Location>| {
        profile.is_in_libc(*id) || function_name(profile, &profile.locations[*id]) == "_start"
    };
    let frames = match stack.interrupt {
        Some(_) => &frames[..frames.len().min(FRAMES_OF_INTERRUPT)],
        None => {
            &frames[..frames
                .iter()
                .rposition(|id| !is_start(id))
                .map_or(frames.len(), |last| last + 1)]
        }
    };
    let first_script = frames.iter().position(is_script).filter(|_| options.frames != Frames::All);
    let natives = if stack.blocked.is_some() { NATIVE_FRAMES_OF_WAIT } else { 1 };
    let mut chain = Vec::new();
    // What a disk or a kernel lock keeps waiting says more than the program's call does.
    if stack.blocked == Some(Blocked::Uninterruptible)
        && options.only.is_none()
        && (1..=call).contains(&stack.kernel_frames)
    {
        let location = &profile.locations[stack.frames[blocking_call(profile, stack, true)]];
        chain.push(format!("{}_[k]", names(profile, location, options)[0]));
    }
    for (depth, id) in frames.iter().enumerate() {
        let (names, suffix) = (
            names(profile, &profile.locations[*id], options),
            if call + depth < stack.kernel_frames { "_[k]" } else { "" },
        );
        let shown = match first_script {
            _ if is_script(id) => names.len(),
            Some(first) => usize::from(depth < first.min(natives)),
            None if depth == 0 && profile.is_in_libc(*id) => 1,
            None => names.len(),
        };
        chain.extend(names[..shown].iter().rev().map(|name| format!("{name}{suffix}")));
    }
    let is_hidden = |name: &str| options.hidden.iter().any(|pattern| pattern.is_match(name));
    chain.retain(|name| !is_hidden(name) && !is_hidden(name.trim_end_matches("_[k]")));
    for name in chain.iter_mut().skip(1).filter(|_| options.frames != Frames::All) {
        if STANDARD_LIBRARIES.iter().any(|start| name.starts_with(start)) {
            *name = "…".into();
        }
    }
    chain.dedup_by(|name, before| name == "…" && before == "…");
    chain.extend(stack.end.marker().filter(|_| !is_kernel_only).map(str::to_owned));
    chain.into()
}
