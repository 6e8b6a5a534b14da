//! The signal settings that we inherited, and what a signal does once sampling has ended: the
//! first cuts the slow work short, and the second ends the process.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// How often a wait looks whether it should be cut short.
pub const LOOK_EVERY: Duration = Duration::from_millis(20);
/// After the first signal, work that is quick may go on for this long.
const GRACE_NANOSECONDS: u64 = 1_000_000_000;
/// `timeout` and sudo can deliver one request as two signals, well within this time.
const REPEAT_NANOSECONDS: u64 = 100_000_000;
const ALL: std::ops::RangeInclusive<i32> = 1..=64;

/// Bit N - 1 stands for signal N.
static IGNORED: AtomicU64 = AtomicU64::new(0);
static BLOCKED: AtomicU64 = AtomicU64::new(0);

static IS_FINISHING: AtomicBool = AtomicBool::new(false);
static LAST_SIGNAL_AT: AtomicU64 = AtomicU64::new(0);
static HURRIED_AT: AtomicU64 = AtomicU64::new(0);

/// Runs before `main`, since Rust's own start-up code ignores SIGPIPE.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = remember_inherited;

extern "C" fn remember_inherited() {
    // SAFETY: all zeros are a valid set and a valid action, and the calls only fill them in.
    unsafe {
        let mut blocked: libc::sigset_t = std::mem::zeroed();
        libc::sigprocmask(libc::SIG_BLOCK, std::ptr::null(), &mut blocked);
        for signal in ALL {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            IGNORED
                .fetch_or(u64::from(action.sa_sigaction == libc::SIG_IGN) << (signal - 1), SeqCst);
            BLOCKED.fetch_or(
                u64::from(libc::sigismember(&blocked, signal) == 1) << (signal - 1),
                SeqCst,
            );
        }
    }
}

fn signals_in(set: &AtomicU64) -> impl Iterator<Item = i32> {
    let bits = set.load(SeqCst);
    ALL.filter(move |signal| bits >> (signal - 1) & 1 != 0)
}

fn block_only(signals: impl Iterator<Item = i32>) {
    // SAFETY: all zeros are the empty set, and the calls use nothing else.
    unsafe {
        let mut set: libc::sigset_t = std::mem::zeroed();
        for signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        libc::sigprocmask(libc::SIG_SETMASK, &set, std::ptr::null_mut());
    }
}

pub fn was_ignored(signal: i32) -> bool {
    signals_in(&IGNORED).any(|ignored| ignored == signal)
}

/// Undoes the inherited settings that would break us. While SIGCHLD is ignored, the kernel throws
/// children's exit statuses away.
pub fn reset_inherited() {
    // SAFETY: the default disposition runs no code of ours.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    block_only(std::iter::empty());
}

/// Gives a command the settings that it would have had without us. It is safe between fork and exec.
pub fn restore_inherited() {
    for signal in signals_in(&IGNORED) {
        // SAFETY: ignoring a signal runs no code of ours.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    block_only(signals_in(&BLOCKED));
}

fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Makes `signal` count while a [`Finishing`] lives.
pub fn hurry_on(signal: i32) -> io::Result<()> {
    let handle = move || {
        let now = now();
        if now.saturating_sub(LAST_SIGNAL_AT.load(SeqCst)) < REPEAT_NANOSECONDS {
            return;
        }
        LAST_SIGNAL_AT.store(now, SeqCst);
        if IS_FINISHING.load(SeqCst) && HURRIED_AT.swap(now, SeqCst) != 0 {
            // SAFETY: this call may be made in a signal handler.
            unsafe { libc::_exit(128 + signal) };
        }
    };
    // SAFETY: the handler uses only the clock, atomics and `_exit`.
    unsafe { signal_hook_registry::register(signal, handle) }.map(drop)
}

/// Lives from the end of sampling until all is written.
pub struct Finishing(());

impl Finishing {
    pub fn begin() -> Self {
        IS_FINISHING.store(true, SeqCst);
        Self(())
    }
}

impl Drop for Finishing {
    fn drop(&mut self) {
        IS_FINISHING.store(false, SeqCst);
    }
}

/// Whether waiting for anything slow should end now.
pub fn is_hurried() -> bool {
    HURRIED_AT.load(SeqCst) != 0
}

/// Whether all work but storing the profile should end now.
pub fn is_out_of_time() -> bool {
    is_hurried() && now() > HURRIED_AT.load(SeqCst) + GRACE_NANOSECONDS
}
