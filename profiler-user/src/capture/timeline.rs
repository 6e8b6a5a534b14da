//! Puts what many buffers delivered back into the order in which it happened.

use std::sync::LazyLock;

use crate::target::procfs::ClockOffsets;

/// Nanoseconds on the clock that every record carries: the host's `CLOCK_MONOTONIC`, whatever our
/// time namespace adds to it.
pub fn now() -> u64 {
    static OFFSET: LazyLock<i64> = LazyLock::new(|| ClockOffsets::of("self").monotonic);
    let mut time = libc::timespec::default();
    // SAFETY: the call only fills in `time`. In a static binary, rustix would enter the kernel.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    (time.tv_sec * 1_000_000_000 + time.tv_nsec - *OFFSET) as u64
}

pub struct Timeline<T>(Vec<(u64, T)>);

impl<T> Default for Timeline<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Timeline<T> {
    pub fn push(&mut self, time: u64, item: T) {
        self.0.push((time, item));
    }

    /// Removes everything up to `time`, earliest first. Equal times keep their order.
    pub fn take_until(&mut self, time: u64) -> Vec<(u64, T)> {
        // Each buffer's part is already in order, which a stable sort makes use of.
        self.0.sort_by_key(|(time, _)| *time);
        let later = self.0.split_off(self.0.partition_point(|(at, _)| *at <= time));
        std::mem::replace(&mut self.0, later)
    }
}

#[test]
fn what_is_too_recent_waits_for_its_turn() {
    let mut timeline = Timeline::default();
    [(5, 'a'), (9, 'b'), (2, 'c'), (5, 'd')].into_iter().for_each(|(at, it)| timeline.push(at, it));
    assert_eq!(timeline.take_until(5), [(2, 'c'), (5, 'a'), (5, 'd')]);
    timeline.push(7, 'e');
    assert_eq!(timeline.take_until(u64::MAX), [(7, 'e'), (9, 'b')]);
}
