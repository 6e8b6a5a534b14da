//! Joins the parts of a wait for a lock. A thread that wants Python's GIL, or a Java monitor, sleeps with a timeout, finds
//! that the lock is still held, and at once sleeps again. Its timer ends all but the last of those sleeps, and yet the
//! thread that ends the last is the cause of them all.

use profiler_ebpf::abi::LONG_WAIT;
use rustc_hash::FxHashMap;

use super::Wait;

/// A thread that goes this long between two sleeps has done more than look at its lock.
const MAX_GAP_NANOSECONDS: u64 = 200_000;
/// Parts are held for at most this long after the last, and at most this many in all.
const MAX_HOLD_NANOSECONDS: u64 = 10_000_000_000;
const MAX_PARTS: usize = 50_000;

/// For each tid, its sleeps in one place that a timer has ended one after another, and when it last ran again.
#[derive(Default)]
pub struct TimedOutWaits(FxHashMap<u32, (Vec<Wait>, u64)>);

impl TimedOutWaits {
    /// Takes a thread's next sleep, and gives `add` the waits that are known to be whole.
    pub fn pass(&mut self, mut wait: Wait, ran_again: u64, mut add: impl FnMut(Wait)) {
        let (mut parts, last_ran) = self.0.remove(&wait.ids[1]).unwrap_or_default();
        let follows = wait.span.start.saturating_sub(last_ran) <= MAX_GAP_NANOSECONDS;
        let is_same = |part: &Wait| {
            (part.stack, part.futex_word) == (wait.stack, wait.futex_word) && !wait.is_sampled
        };
        if follows
            && !parts.is_empty()
            && !parts.last().is_some_and(is_same)
            && wait.length() < LONG_WAIT
        {
            // The lock has a mutex of its own, for which its waiters wait in between.
            self.0.insert(wait.ids[1], (parts, ran_again));
            return add(wait);
        } else if !(follows && parts.last().is_some_and(is_same)) {
            parts.drain(..).for_each(&mut add);
        }
        match wait
            .woken_by
            .filter(|_| wait.futex_word != 0 && !wait.is_sampled)
            .map(|thread| thread.waker.task)
        {
            Some(None) => {
                let tid = wait.ids[1];
                parts.push(wait);
                self.0.insert(tid, (parts, ran_again));
            }
            Some(Some(_)) if !parts.is_empty() => {
                wait.value += parts.iter().map(|part| part.value).sum::<u64>();
                (wait.span.start, wait.counted_from, wait.extent) =
                    (parts[0].span.start, parts[0].counted_from, parts[0].extent);
                add(wait);
            }
            _ => parts.into_iter().chain([wait]).for_each(add),
        }
    }

    /// Gives up the parts that are too old or too many, as waits of their own.
    pub fn release(&mut self, now: u64, add: impl FnMut(Wait)) {
        let is_full = self.0.values().map(|(parts, _)| parts.len()).sum::<usize>() > MAX_PARTS;
        let released = self
            .0
            .extract_if(|_, (_, ran)| is_full || now.saturating_sub(*ran) > MAX_HOLD_NANOSECONDS);
        released.flat_map(|(_, (parts, _))| parts).for_each(add);
    }

    pub fn waits(&mut self) -> impl Iterator<Item = &mut Wait> {
        self.0.values_mut().flat_map(|(parts, _)| parts)
    }
}
