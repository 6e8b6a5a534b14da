//! Finds who held a lock. When several threads wait for one, its holder wakes only the first, which wakes the next a moment
//! later. Each wait is charged to the thread that held the lock for longest during it, and not to the one that passed it on.

use std::ops::Range;

use bpfprof_profile::{Id, Location, Profile, Stack, Waker};
use rustc_hash::FxHashMap;

use super::Wait;

/// The code that released a lock, and when it had held it.
type Holder = (Waker, Range<u64>);

/// Sets the cause of each wait. `is_queued` says whether a stack is in one of a runtime's lock functions, where each thread
/// sleeps on a word of its own. Those of one process then count as one lock.
pub fn find(waits: &mut [Wait], mut is_queued: impl FnMut(Id<Stack>) -> bool) {
    waits.sort_unstable_by_key(|wait| wait.span.end);
    // For each thread and lock, when it last got the lock after a wait, and from whom.
    let mut acquired = FxHashMap::<_, (u64, Option<Holder>)>::default();
    for wait in waits.iter_mut().filter(|wait| wait.futex_word != 0) {
        let ([pid, tid], span) = (wait.ids, wait.span.clone());
        let lock = (pid, if is_queued(wait.stack) { 0 } else { wait.futex_word });
        let during = |held: &Range<u64>| held.start.max(span.start)..held.end.max(span.start);
        let holder = wait.woken_by.filter(|thread| thread.waker.task.is_some()).map(|thread| {
            let (since, before) = acquired.get(&(thread.tid, lock)).cloned().unwrap_or_default();
            let own = (thread.waker, during(&(since..span.end)));
            let before = before.map(|(waker, held)| (waker, during(&held)));
            before
                .filter(|(_, held)| held.end - held.start > own.1.end - own.1.start)
                .unwrap_or(own)
        });
        // An earlier call may have seen waits that are gone now, so a waker does not replace a holder.
        let waker = wait.woken_by.map(|thread| thread.waker);
        wait.cause = holder
            .as_ref()
            .map(|(holder, _)| *holder)
            .filter(|holder| Some(*holder) != waker)
            .or(wait.cause);
        acquired.insert((tid, lock), (span.end, holder));
    }
}

/// Whether a location of a symbolized profile is in one of the runtimes' lock functions.
pub fn is_in_lock_function(profile: &Profile, location: Id<Location>) -> bool {
    let is_lock_function =
        |name: &str| bpfprof_runtimes::hints().iter().any(|hint| hint.is_lock_function(name));
    profile.locations[location]
        .lines
        .iter()
        .any(|line| is_lock_function(&profile.functions[line.function].name))
}
