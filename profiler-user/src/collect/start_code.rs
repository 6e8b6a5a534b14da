//! Tells whether a walk by frame pointers got as far as the code that starts a process or thread.
//! libc's start code keeps no frame pointer, so such a walk cannot tell by itself.

use bpfprof_profile::{Id, Location, Profile, Stack};

const START_FUNCTIONS: [&str; 13] = [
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
    "runtime.goexit",
    "runtime.goexit.abi0",
    "erts_beamasm:normal_exit/0",
];

fn name<'a>(profile: &'a Profile, id: &Id<Location>) -> Option<&'a str> {
    profile.locations[*id].lines.last().map(|line| profile.functions[line.function].name.as_str())
}

pub fn is_named_as_start(profile: &Profile, stack: &Stack) -> bool {
    let mut names = stack.frames[stack.kernel_frames..].iter().rev().map(|id| name(profile, id));
    // Only a program's `_start` calls libc's, whether or not it has a name.
    names.next().flatten().is_some_and(|name| START_FUNCTIONS.contains(&name))
        || names.next().flatten() == Some("__libc_start_main")
}

pub fn ends(profile: &Profile, stack: &Stack, ended_in_zero: bool) -> bool {
    let name = |id| name(profile, id);
    let in_libc = |id: &Id<Location>| {
        let file = profile.locations[*id].module.map(|module| profile.modules[module].file_name());
        file.is_some_and(|file| {
            ["libc.so", "libc-", "libpthread", "ld-musl"].iter().any(|it| file.starts_with(it))
        })
    };
    match &stack.frames[stack.kernel_frames..] {
        _ if is_named_as_start(profile, stack) => true,
        // A stripped libc has no name for the caller of `main` or of a thread's first function.
        [.., callee, outermost] if name(outermost).is_none() && in_libc(outermost) => {
            ended_in_zero || name(callee) == Some("main")
        }
        _ => false,
    }
}
