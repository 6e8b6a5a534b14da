//! Joins the parts of a wait for a lock. A thread that wants Python's GIL, or a Java monitor, sleeps with a timeout, finds
//! that the lock is still held, and at once sleeps again. Its timer ends all but the last of those sleeps, and yet the
//! thread that ends the last is the cause of them all.

use bpfprof_profile::{Id, Stack};
use rustc_hash::FxHashMap;

use super::Wait;

/// A thread that runs for this long between two sleeps has done more than look at its lock.
const MAX_GAP_NANOSECONDS: u64 = 200_000;
/// Or for this part of the longer sleep, if that is more and both are in a lock's function. HotSpot spins before it sleeps
/// again, and does so with cold caches after a long sleep.
const SLEEP_PER_GAP: u64 = 200;
/// Parts are held for at most this long after the last, and at most this many in all.
const MAX_HOLD_NANOSECONDS: u64 = 10_000_000_000;
const MAX_PARTS: usize = 50_000;

impl Wait {
    fn gap_after(&self, earlier: &Self) -> u64 {
        self.time_on_cpu.saturating_sub(earlier.time_on_cpu)
    }

    fn follows(&self, earlier: &Self) -> bool {
        self.gap_after(earlier) <= MAX_GAP_NANOSECONDS
    }

    fn follows_in_lock_function(&self, earlier: &Self) -> bool {
        self.follows(earlier)
            || self.gap_after(earlier) <= self.value.max(earlier.value) / SLEEP_PER_GAP
    }

    fn prepend(&mut self, part: &Self) {
        self.value += part.value;
        (self.span.start, self.counted_from, self.extent.began_earlier) =
            (part.span.start, part.counted_from, part.extent.began_earlier);
    }
}

/// Joins the parts that no thread has ended, as in a deadlock. Only the names of their functions, which come last, tell
/// those from the sleeps of a periodic thread. `waits` are in the order of their ends.
pub fn join_in_lock_functions<'a>(
    waits: &mut Vec<Wait>,
    stack: impl Fn(Id<Stack>) -> &'a Stack,
    mut is_in_lock_function: impl FnMut(Id<Stack>) -> bool,
) {
    // An unfinished wait's kernel stack was read in another way.
    let user_frames = |wait: &Wait| &stack(wait.stack).frames[stack(wait.stack).kernel_frames..];
    let mut timed_out = FxHashMap::<u32, Wait>::default();
    for mut wait in std::mem::take(waits) {
        if !stack(wait.stack).blocked.is_some_and(|state| state.is_asleep()) || wait.is_sampled {
            waits.push(wait);
            continue;
        }
        match timed_out.remove(&wait.ids[1]) {
            Some(part)
                if wait.follows_in_lock_function(&part)
                    && user_frames(&wait) == user_frames(&part) =>
            {
                wait.prepend(&part)
            }
            other => waits.extend(other),
        }
        let by_timer = wait.woken_by.is_some_and(|thread| thread.waker.task.is_none());
        if by_timer && is_in_lock_function(wait.stack) {
            timed_out.insert(wait.ids[1], wait);
        } else {
            waits.push(wait);
        }
    }
    waits.extend(timed_out.into_values());
}

/// For each tid, its sleeps in one place that a timer has ended one after another.
#[derive(Default)]
pub struct TimedOutWaits(FxHashMap<u32, Vec<Wait>>);

impl TimedOutWaits {
    /// Takes a thread's next sleep, and gives `add` the waits that are known to be whole.
    pub fn pass(&mut self, mut wait: Wait, mut add: impl FnMut(Wait)) {
        let (tid, by_thread) =
            (wait.ids[1], wait.woken_by.map(|thread| thread.waker.task.is_some()));
        let mut parts = self.0.remove(&tid).unwrap_or_default();
        if let Some(last) = parts.last() {
            let follows = wait.futex_word != 0 && wait.follows(last);
            let is_same =
                (last.stack, last.futex_word) == (wait.stack, wait.futex_word) && !wait.is_sampled;
            if follows && wait.futex_word != last.futex_word && by_thread == Some(true) {
                // The lock has a mutex of its own, for which its waiters wait in between.
                self.0.insert(tid, parts);
                return add(wait);
            } else if !(follows && is_same) {
                parts.drain(..).for_each(&mut add);
            }
        }
        match by_thread.filter(|_| wait.futex_word != 0 && !wait.is_sampled) {
            Some(false) => {
                parts.push(wait);
                self.0.insert(tid, parts);
            }
            Some(true) if !parts.is_empty() => {
                parts.iter().rev().for_each(|part| wait.prepend(part));
                add(wait);
            }
            _ => parts.into_iter().chain([wait]).for_each(add),
        }
    }

    /// Gives up the parts that are too old or too many, as waits of their own.
    pub fn release(&mut self, now: u64, add: impl FnMut(Wait)) {
        let is_full = self.0.values().map(Vec::len).sum::<usize>() > MAX_PARTS;
        let is_old = |last: &Wait| now.saturating_sub(last.span.end) > MAX_HOLD_NANOSECONDS;
        self.0
            .extract_if(|_, parts| is_full || parts.last().is_some_and(is_old))
            .flat_map(|(_, parts)| parts)
            .for_each(add);
    }

    pub fn waits(&mut self) -> impl Iterator<Item = &mut Wait> {
        self.0.values_mut().flatten()
    }
}
