//! Remembers the signal settings that bpfprof inherited, and handles signals that arrive after
//! sampling has ended. The first such signal cancels slow work, and the second ends the process.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// How often a blocking wait checks [`is_cancelled`].
pub const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// The grace period: how long quick work may continue after a signal has cancelled slow work.
const GRACE_NANOSECONDS: u64 = 1_000_000_000;
/// Two signals within this time count as one, because `timeout` and sudo can deliver one request
/// twice.
const DEBOUNCE_NANOSECONDS: u64 = 100_000_000;
const ALL_SIGNALS: std::ops::RangeInclusive<i32> = 1..=64;

/// The signals that were ignored at startup. Bit N - 1 stands for signal N.
static INHERITED_IGNORED: AtomicU64 = AtomicU64::new(0);
/// The signals that were blocked at startup. Bit N - 1 stands for signal N.
static INHERITED_BLOCKED: AtomicU64 = AtomicU64::new(0);

static IS_SHUTTING_DOWN: AtomicBool = AtomicBool::new(false);
static LAST_SIGNAL_AT: AtomicU64 = AtomicU64::new(0);
/// The monotonic time in nanoseconds at which a signal cancelled slow work, or 0 if none has.
static CANCELLED_AT: AtomicU64 = AtomicU64::new(0);

/// The inherited settings are read before `main`, because Rust's own startup code sets SIGPIPE to
/// be ignored.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = remember_inherited;

extern "C" fn remember_inherited() {
    // SAFETY: all zeros are a valid set and a valid action, and the calls only fill them in.
    unsafe {
        let mut blocked: libc::sigset_t = std::mem::zeroed();
        libc::sigprocmask(libc::SIG_BLOCK, std::ptr::null(), &mut blocked);
        for signal in ALL_SIGNALS {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            INHERITED_IGNORED
                .fetch_or(u64::from(action.sa_sigaction == libc::SIG_IGN) << (signal - 1), SeqCst);
            INHERITED_BLOCKED.fetch_or(
                u64::from(libc::sigismember(&blocked, signal) == 1) << (signal - 1),
                SeqCst,
            );
        }
    }
}

fn signals_in(set: &AtomicU64) -> impl Iterator<Item = i32> {
    let bits = set.load(SeqCst);
    ALL_SIGNALS.filter(move |signal| bits >> (signal - 1) & 1 != 0)
}

fn set_signal_mask(signals: impl Iterator<Item = i32>) {
    // SAFETY: all zeros are the empty set, and the calls use nothing else.
    unsafe {
        let mut set: libc::sigset_t = std::mem::zeroed();
        for signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        libc::sigprocmask(libc::SIG_SETMASK, &set, std::ptr::null_mut());
    }
}

/// Whether `signal` was ignored when bpfprof started, as SIGHUP is under `nohup`.
pub fn was_ignored(signal: i32) -> bool {
    signals_in(&INHERITED_IGNORED).any(|ignored| ignored == signal)
}

/// Unblocks all signals and restores the default action for SIGCHLD. While SIGCHLD is ignored, the
/// kernel discards the exit statuses of child processes.
pub fn reset_inherited() {
    // SAFETY: the default disposition runs no code of ours.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    set_signal_mask(std::iter::empty());
}

/// Restores the inherited signal settings, so that a launched command behaves as it would without
/// bpfprof. This is safe to call between fork and exec.
pub fn restore_inherited() {
    for signal in signals_in(&INHERITED_IGNORED) {
        // SAFETY: ignoring a signal runs no code of ours.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    set_signal_mask(signals_in(&INHERITED_BLOCKED));
}

fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Installs a handler for `signal` that acts while a [`ShutdownGuard`] lives. The first signal
/// cancels slow work, and the second exits at once.
pub fn cancel_on(signal: i32) -> io::Result<()> {
    let handle = move || {
        let now = now();
        if now.saturating_sub(LAST_SIGNAL_AT.load(SeqCst)) < DEBOUNCE_NANOSECONDS {
            return;
        }
        LAST_SIGNAL_AT.store(now, SeqCst);
        if IS_SHUTTING_DOWN.load(SeqCst) && CANCELLED_AT.swap(now, SeqCst) != 0 {
            // SAFETY: `_exit` is async-signal-safe.
            unsafe { libc::_exit(128 + signal) };
        }
    };
    // SAFETY: the handler uses only the clock, atomics and `_exit`.
    unsafe { signal_hook_registry::register(signal, handle) }.map(drop)
}

/// A guard that marks the time from the end of sampling until all output is written. Signals cancel
/// work only during that time.
pub struct ShutdownGuard(());

impl ShutdownGuard {
    pub fn begin() -> Self {
        IS_SHUTTING_DOWN.store(true, SeqCst);
        Self(())
    }
}

impl Drop for ShutdownGuard {
    fn drop(&mut self) {
        IS_SHUTTING_DOWN.store(false, SeqCst);
    }
}

/// Whether a signal has cancelled slow work, so that every long wait should end now.
pub fn is_cancelled() -> bool {
    CANCELLED_AT.load(SeqCst) != 0
}

/// Whether the grace period after a cancellation is over. All work except storing the profile
/// should then stop.
pub fn is_past_grace_period() -> bool {
    is_cancelled() && now() > CANCELLED_AT.load(SeqCst) + GRACE_NANOSECONDS
}
