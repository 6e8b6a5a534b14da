//! What the off-CPU probes know of each thread, and which of its waits they report.
//!
//! A thread that leaves its CPU may be asleep for a time, and is then runnable until it is back. Each of those two
//! spans is a wait. A long wait is always reported, and so are a thread's first few short ones in each window of time.
//! The other short ones are sampled by their length: each time that they add up to [`LONG_WAIT`], one stands for that.

use bytemuck::{Pod, Zeroable};

use super::{MAX_KERNEL_FRAMES, SampleHeader, SnapshotHeader};

/// The most threads whose off-CPU time is tracked at once: the capacity of the `THREADS` map.
pub const MAX_TRACKED_THREADS: u32 = 32_768;
/// In nanoseconds.
pub const LONG_WAIT: u64 = 1_000_000;
/// A window is 2^27 ns, about an eighth of a second.
const WINDOW_BITS: u32 = 27;
const EXACT_WAITS_A_WINDOW: u32 = 16;
/// A wait for a lock that has timed out may go on as a short one, whose waker is the holder of the lock.
const EXACT_WAITS_AFTER_LONG: u32 = 2;

/// How one wait is reported.
pub mod wait_choice {
    pub const SKIPPED: u8 = 0;
    pub const EXACT: u8 = 1;
    /// The wait stands for as many of its length as make [`super::LONG_WAIT`].
    pub const SAMPLED: u8 = 2;
}

/// The bits of [`WaitRecord::flags`].
pub mod wait_flag {
    pub const UNINTERRUPTIBLE: u8 = 1;
    /// The thread was off its CPU already when it was first seen, at `switched_out`.
    pub const BEGAN_EARLIER: u8 = 2;
    /// The sample is of the code that woke the thread.
    pub const WAKER: u8 = 4;
    /// The thread is still off its CPU, and userspace has to read its stack.
    pub const OPEN: u8 = 8;
    /// The thread had run on before its stack could be walked, so the sample has none.
    pub const NOT_WALKED: u8 = 16;
    /// An open wait is of a 32-bit program.
    pub const IS_32_BIT: u8 = 32;
    /// The sleep was ended by an interrupt that landed in a probe, and so could not be sampled.
    pub const WOKEN_IN_PROBE: u8 = 64;
    /// The probe did not see the wake-up: it came while the thread was leaving its CPU, or the kernel skipped the probe.
    pub const WOKEN_UNSEEN: u8 = 128;
}

/// One time off the CPU. It comes before the sample that has its stack, or its waker's. As a
/// [`super::record_kind::THREAD_EXIT`], it has the thread's final time on the CPU.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct WaitRecord {
    pub kind: u8,
    pub flags: u8,
    /// The [`wait_choice`] of the time asleep, and that of the time for which the thread was runnable.
    pub choices: [u8; 2],
    pub tid: u32,
    /// When the thread was made. This tells apart threads that have had the same tid.
    pub born: u64,
    /// The CPU that the thread left, and when.
    pub cpu: u64,
    pub switched_out: u64,
    /// When it became runnable, or 0 until then.
    pub woken: u64,
    /// When it ran again, or 0 until then.
    pub switched_in: u64,
    /// For how much of the time since `woken` its cgroup was throttled.
    pub throttled: u64,
    /// The address on which it waited in the `futex` system call, or 0.
    pub futex: u64,
    /// Its time on the CPU until `switched_out`, since it was made.
    pub time_on_cpu: u64,
}

impl WaitRecord {
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.switched_in == 0
    }

    #[inline(always)]
    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// The thread's time on the CPU until `now`.
    #[inline(always)]
    pub fn time_on_cpu_at(&self, now: u64) -> u64 {
        self.time_on_cpu + if self.is_open() { 0 } else { now.saturating_sub(self.switched_in) }
    }
}

/// A value of the `THREADS` map, whose key is the address of a `task_struct`.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct TrackedThread {
    /// The present wait, or the last.
    pub wait: WaitRecord,
    /// The run queue of its cgroup that the thread left, and for how long that had been throttled by then.
    pub run_queue: u64,
    pub throttled_before: u64,
    /// The kernel's count of the thread's time on run queues, as it left its CPU.
    pub run_delay_before: u64,
    /// For each of [`WaitRecord::choices`], the nanoseconds of short waits before the next one is sampled. These start
    /// at random below [`LONG_WAIT`].
    pub until_sampled: [u32; 2],
    pub window: u32,
    pub exact_waits_left: u32,
}

impl TrackedThread {
    #[inline(always)]
    pub fn switch_out(&mut self, now: u64, is_runnable: bool, flags: u8) {
        let wait = &mut self.wait;
        wait.time_on_cpu = wait.time_on_cpu_at(now);
        (wait.flags, wait.choices, wait.throttled) = (flags, [wait_choice::SKIPPED; 2], 0);
        (wait.switched_out, wait.switched_in) = (now, 0);
        wait.woken = if is_runnable { now } else { 0 };
    }

    /// Returns whether the sleep that ends now is reported.
    #[inline(always)]
    pub fn wake(&mut self, now: u64, has_wakers: bool) -> bool {
        let length = now.saturating_sub(self.wait.switched_out);
        (self.wait.woken, self.wait.choices[0]) = (now, self.choose(0, length, now));
        if has_wakers && length >= LONG_WAIT {
            self.exact_waits_left = self.exact_waits_left.max(EXACT_WAITS_AFTER_LONG);
        }
        self.wait.choices[0] != wait_choice::SKIPPED
    }

    /// Returns whether the time off the CPU that ends now is reported.
    #[inline(always)]
    pub fn switch_in(&mut self, now: u64) -> bool {
        if self.wait.woken == 0 {
            self.wait.woken = self.wait.switched_out;
            self.wait.flags |= wait_flag::WOKEN_UNSEEN;
        }
        self.wait.switched_in = now;
        self.wait.choices[1] = match self.wait.choices[0] {
            wait_choice::EXACT => wait_choice::EXACT,
            _ => self.choose(1, now.saturating_sub(self.wait.woken), now),
        };
        self.wait.choices[0] | self.wait.choices[1] != wait_choice::SKIPPED
    }

    /// Dates an unseen wake-up by the kernel's count of the thread's time on run queues, which is 0 if it keeps none.
    #[inline(always)]
    pub fn date_unseen_wake(&mut self, run_delay: u64) {
        let wait = &mut self.wait;
        let length = wait.switched_in.saturating_sub(wait.switched_out);
        if wait.has(wait_flag::WOKEN_UNSEEN) && length >= LONG_WAIT && run_delay != 0 {
            wait.woken =
                wait.switched_in - run_delay.saturating_sub(self.run_delay_before).min(length);
            wait.choices = [wait_choice::EXACT; 2];
        }
    }

    #[inline(always)]
    fn choose(&mut self, span: usize, length: u64, now: u64) -> u8 {
        let (window, until_sampled) = ((now >> WINDOW_BITS) as u32, &mut self.until_sampled[span]);
        if self.window != window {
            (self.window, self.exact_waits_left) = (window, EXACT_WAITS_A_WINDOW);
        }
        if length >= LONG_WAIT {
            wait_choice::EXACT
        } else if self.exact_waits_left > 0 {
            self.exact_waits_left -= 1;
            wait_choice::EXACT
        } else if length as u32 <= *until_sampled {
            *until_sampled -= length as u32;
            wait_choice::SKIPPED
        } else {
            *until_sampled += (LONG_WAIT - length) as u32;
            wait_choice::SAMPLED
        }
    }
}

/// What the task iterator says of one thread. It ends after `header.kernel_frames` of `frames`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ListedThread {
    pub header: SampleHeader,
    pub wait: WaitRecord,
    /// The thread's key in the `THREADS` map.
    pub task: u64,
    pub thread_pointer: u64,
    /// The registers at which a walk of its user stack starts, if `header` says that the walk is deferred.
    pub snapshot: SnapshotHeader,
    pub frames: [u64; MAX_KERNEL_FRAMES],
}

#[test]
fn a_sleep_whose_wake_up_was_not_seen_is_still_a_sleep() {
    let woken = |seen: Option<u64>, run_delay| {
        let mut thread = TrackedThread { run_delay_before: 700, ..TrackedThread::default() };
        thread.switch_out(1, false, 0);
        seen.map(|time| thread.wake(time, false));
        thread.switch_in(50_000_000);
        thread.date_unseen_wake(run_delay);
        (thread.wait.woken, thread.wait.choices[0])
    };
    assert_eq!(woken(None, 1_700), (49_999_000, wait_choice::EXACT));
    assert_eq!(woken(Some(40_000_000), 1_700), (40_000_000, wait_choice::EXACT));
    assert_eq!(woken(None, 0), (1, wait_choice::SKIPPED));
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(proptest::test_runner::Config { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn long_waits_are_exact_and_all_add_up_to_within_one_sample(
        lengths in proptest::collection::vec([0..1_200_000u64, 0..1_200_000], 0..300),
        phase in 0..LONG_WAIT as u32,
    ) {
        let mut thread = TrackedThread { until_sampled: [phase; 2], ..TrackedThread::default() };
        let (mut now, mut errors) = (1, [0i64; 2]);
        for spans in &lengths {
            thread.switch_out(now, false, 0);
            thread.wake(now + spans[0], true);
            let is_reported = thread.switch_in(now + spans[0] + spans[1]);
            now += spans[0] + spans[1] + 7;
            for ((choice, length), error) in thread.wait.choices.into_iter().zip(spans).zip(&mut errors) {
                proptest::prop_assert!(*length < LONG_WAIT || choice == wait_choice::EXACT && is_reported);
                *error += [0, *length, LONG_WAIT][usize::from(choice)] as i64 - *length as i64;
            }
        }
        proptest::prop_assert!(errors.iter().all(|error| error.unsigned_abs() <= LONG_WAIT), "{errors:?}");
        proptest::prop_assert_eq!(thread.wait.time_on_cpu_at(now), 7 * lengths.len() as u64);
    }
}
