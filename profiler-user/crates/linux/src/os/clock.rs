//! The clock of all records.

use std::sync::LazyLock;

use crate::procfs::ClockOffsets;

/// Returns nanoseconds on the host's `CLOCK_MONOTONIC`, without what our time namespace adds to it.
pub fn now() -> u64 {
    static OFFSET: LazyLock<i64> = LazyLock::new(|| ClockOffsets::of("self").monotonic);
    let mut time = libc::timespec::default();
    // SAFETY: the call only fills in `time`. In a static binary, rustix would enter the kernel.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    (time.tv_sec * 1_000_000_000 + time.tv_nsec - *OFFSET) as u64
}
