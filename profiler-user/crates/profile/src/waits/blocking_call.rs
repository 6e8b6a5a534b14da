//! Finds the frame that names a wait or a wake-up. The innermost frame is always the scheduler's, which says nothing.

use crate::{Id, Location, Profile, Stack};

/// A kernel function whose name has one of these only passes a wait or a wake-up on.
const PLUMBING: [&str; 5] = ["schedule", "task_switch", "cond_resched", "wake_up", "wake_function"];

/// Go makes any system call through the functions that have one of these in their names.
const GO_SYSTEM_CALLS: [&str; 3] =
    ["syscall.Syscall", "syscall.RawSyscall", "syscall/linux.Syscall"];

/// Returns the index in the stack's frames of the program's call to libc, or else of its innermost function that is not
/// internal to a libc that has been linked in. With `in_kernel`, or without user frames, it is a kernel function.
pub fn blocking_call(profile: &Profile, stack: &Stack, in_kernel: bool) -> usize {
    let name = |id: &Id<Location>| {
        profile.locations[*id]
            .lines
            .last()
            .map_or("", |line| &profile.functions[line.function].name)
    };
    let (kernel, user) = stack.frames.split_at(stack.kernel_frames);
    if in_kernel || user.is_empty() {
        return kernel
            .iter()
            .position(|id| !PLUMBING.iter().any(|part| name(id).contains(part)))
            .unwrap_or(0);
    }
    let is_in_libc = |id: &Id<Location>| profile.is_in_libc(*id);
    let index = match user.iter().position(|id| !is_in_libc(id)) {
        Some(caller @ 1..) if name(&user[caller - 1]) != "syscall" => Some(caller - 1),
        _ if stack.blocked.is_some_and(|state| !state.is_asleep()) && !is_in_libc(&user[0]) => {
            Some(0)
        }
        _ => user.iter().position(|id| {
            !(name(id).starts_with("__") && !profile.is_managed(&profile.locations[*id])
                || name(id) == "syscall"
                || GO_SYSTEM_CALLS.iter().any(|part| name(id).contains(part)))
        }),
    };
    kernel.len() + index.unwrap_or(0)
}

#[test]
fn the_call_is_the_programs_own_and_not_the_schedulers() {
    let call = |folded: &str, in_kernel| {
        let profile = crate::example::profile(&[(folded, 1)]);
        let stack = &profile.stacks[Id::at(0)];
        let location = &profile.locations[stack.frames[blocking_call(&profile, stack, in_kernel)]];
        crate::view::function_name(&profile, location).into_owned()
    };
    let in_fgets = "p;main;fgets@libc;read@libc;pipe_read_[k];schedule_[k];__schedule_[k]";
    assert_eq!([call(in_fgets, false), call(in_fgets, true)], ["fgets", "pipe_read"]);
    assert_eq!(call("p;main;lock_contended;syscall@libc;__schedule_[k]", false), "lock_contended");
    assert_eq!(
        call("p;main;pthread_mutex_lock;__lll_lock_wait;__schedule_[k]", false),
        "pthread_mutex_lock"
    );
    assert_eq!(
        call("p;syscall.read;syscall.Syscall;syscall.RawSyscall6;schedule_[k]", false),
        "syscall.read"
    );
    assert_eq!(call("p;kthread_[k];worker_thread_[k];schedule_[k]", false), "worker_thread");
}
