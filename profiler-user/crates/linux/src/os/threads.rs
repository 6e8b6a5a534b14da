//! Starts threads, abandons those that hang, and reports those that panic.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{LazyLock, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use super::limits::Limit;
use super::{capabilities, signals};

/// A thread that is stuck in a file system cannot be killed, so only this many detached threads may
/// exist at once.
const MAX_DETACHED_THREADS: usize = 64;
/// Tests set this environment variable to the name of a thread, to make that thread panic once.
const PANIC_VARIABLE: &str = "BPFPROF_TEST_PANIC";

static FIRST_PANIC: OnceLock<String> = OnceLock::new();
static PANICKED: LazyLock<Notify> = LazyLock::new(Notify::new);

/// Starts a thread on which lent capabilities are not effective. Unlike `std::thread::spawn`, this
/// returns an error when a resource limit is hit.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    // A new thread inherits the capabilities of the thread that creates it.
    let _user = capabilities::lower();
    std::thread::Builder::new().name(name.into()).spawn(work).inspect_err(|_| {
        Limit::Processes.record_hit();
    })
}

/// Starts a thread that may hang, and so is never joined.
pub fn spawn_detached(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    static ALIVE: AtomicUsize = AtomicUsize::new(0);
    struct AliveGuard;
    impl Drop for AliveGuard {
        fn drop(&mut self) {
            ALIVE.fetch_sub(1, Ordering::Relaxed);
        }
    }
    let (alive, guard) = (ALIVE.fetch_add(1, Ordering::Relaxed), AliveGuard);
    if alive >= MAX_DETACHED_THREADS {
        return Err(io::Error::other("too many threads are stuck in file systems"));
    }
    let work = move || {
        let _guard = guard;
        work();
    };
    spawn(name, work).map(drop)
}

/// Runs `work` on a detached thread. Returns `None` if the thread cannot be started, if `work`
/// takes longer than `timeout`, or if a signal cancels the wait. A thread that is still running is
/// abandoned.
pub fn run_with_timeout<T: Send + 'static>(
    name: &str,
    timeout: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let (done, result) = mpsc::channel();
    spawn_detached(name, move || drop(done.send(work()))).ok()?;
    recv_cancellable(&result, timeout).ok()
}

/// Waits like `recv_timeout`, but also gives up when a signal cancels slow work.
pub fn recv_cancellable<T>(
    receiver: &Receiver<T>,
    timeout: Duration,
) -> Result<T, RecvTimeoutError> {
    let start = Instant::now();
    loop {
        let left = timeout.saturating_sub(start.elapsed());
        match receiver.recv_timeout(left.min(signals::POLL_INTERVAL)) {
            Err(RecvTimeoutError::Timeout) if !left.is_zero() && !signals::is_cancelled() => {}
            result => return result,
        }
    }
}

/// Installs a panic hook, so that a panic on any thread makes [`wait_for_panic`] return.
pub fn watch_for_panics() {
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print(panic);
        let thread = std::thread::current();
        let (thread, message) = (thread.name().unwrap_or("unnamed"), panic.payload_as_str());
        FIRST_PANIC
            .get_or_init(|| format!("the {thread} thread failed: {}", message.unwrap_or("")));
        PANICKED.notify_one();
    }));
}

pub async fn wait_for_panic() {
    while FIRST_PANIC.get().is_none() {
        PANICKED.notified().await;
    }
}

/// Returns the thread name and message of the first panic, if there has been one.
pub fn first_panic() -> Option<&'static str> {
    FIRST_PANIC.get().map(String::as_str)
}

/// Runs one unit of a thread's work, and returns `None` if it panics. The panic hook reports the
/// panic and ends the recording, but the thread survives to help store what was recorded.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    // The variable is unset outside tests.
    static THREAD_TO_PANIC: LazyLock<Option<String>> =
        LazyLock::new(|| std::env::var(PANIC_VARIABLE).ok());
    static HAS_PANICKED: AtomicBool = AtomicBool::new(false);
    let work = || {
        let should_panic = THREAD_TO_PANIC.is_some()
            && THREAD_TO_PANIC.as_deref() == std::thread::current().name();
        assert!(
            !should_panic || HAS_PANICKED.swap(true, Ordering::Relaxed),
            "{PANIC_VARIABLE} is set"
        );
        work()
    };
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).ok()
}

#[test]
fn work_that_hangs_is_abandoned() {
    let (_never, hang) = mpsc::channel::<()>();
    assert_eq!(run_with_timeout("test", Duration::from_millis(30), move || hang.recv()), None);
    assert_eq!(run_with_timeout("test", Duration::from_secs(60), || 7), Some(7));
}
