//! Starts threads, gives up on those that hang, and notices those that panic.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{LazyLock, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use super::limits::Limit;
use super::{capabilities, signals};

/// A thread that is stuck in a file system cannot be ended. Past this many at once, no more start.
const MAX_EXPENDABLE: usize = 64;
/// Names a thread that is to panic, so that tests can see what follows.
const PANIC_VARIABLE: &str = "BPFPROF_TEST_PANIC";

static FIRST_PANIC: OnceLock<String> = OnceLock::new();
static PANICKED: LazyLock<Notify> = LazyLock::new(Notify::new);

/// Unlike `std::thread::spawn`, this does not panic at a limit. The thread has the user's own rights.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    // A thread starts with the capabilities of the one that made it.
    let _user = capabilities::lower();
    std::thread::Builder::new().name(name.into()).spawn(work).inspect_err(|_| {
        Limit::Processes.note();
    })
}

/// Starts a thread that may hang, and that nobody will wait for.
pub fn spawn_expendable(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    static ALIVE: AtomicUsize = AtomicUsize::new(0);
    struct Counted;
    impl Drop for Counted {
        fn drop(&mut self) {
            ALIVE.fetch_sub(1, Ordering::Relaxed);
        }
    }
    let (alive, counted) = (ALIVE.fetch_add(1, Ordering::Relaxed), Counted);
    if alive >= MAX_EXPENDABLE {
        return Err(io::Error::other("too many threads are stuck in file systems"));
    }
    let work = move || {
        let _counted = counted;
        work();
    };
    spawn(name, work).map(drop)
}

/// `None` if the work takes longer than `limit`, in which case it is left to itself.
pub fn with_deadline<T: Send + 'static>(
    name: &str,
    limit: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let (done, result) = mpsc::channel();
    spawn_expendable(name, move || drop(done.send(work()))).ok()?;
    receive_within(&result, limit).ok()
}

/// Like `recv_timeout`, but the wait also ends when a signal tells us to hurry.
pub fn receive_within<T>(receiver: &Receiver<T>, limit: Duration) -> Result<T, RecvTimeoutError> {
    let start = Instant::now();
    loop {
        let left = limit.saturating_sub(start.elapsed());
        match receiver.recv_timeout(left.min(signals::LOOK_EVERY)) {
            Err(RecvTimeoutError::Timeout) if !left.is_zero() && !signals::is_hurried() => {}
            result => return result,
        }
    }
}

/// From now on, a panic on any thread makes [`until_panic`] return.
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

pub async fn until_panic() {
    while FIRST_PANIC.get().is_none() {
        PANICKED.notified().await;
    }
}

pub fn first_panic() -> Option<&'static str> {
    FIRST_PANIC.get().map(String::as_str)
}

/// Does one piece of a thread's work. After a panic, which ends the recording, the thread is still
/// there for what has to be stored.
pub fn survive_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    static DOOMED: LazyLock<Option<String>> = LazyLock::new(|| std::env::var(PANIC_VARIABLE).ok());
    static HAS_PANICKED: AtomicBool = AtomicBool::new(false);
    let work = || {
        let is_doomed = DOOMED.is_some() && DOOMED.as_deref() == std::thread::current().name();
        assert!(
            !is_doomed || HAS_PANICKED.swap(true, Ordering::Relaxed),
            "{PANIC_VARIABLE} is set"
        );
        work()
    };
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).ok()
}

#[test]
fn work_that_hangs_is_left_behind() {
    let (_never, hang) = mpsc::channel::<()>();
    assert_eq!(with_deadline("test", Duration::from_millis(30), move || hang.recv()), None);
    assert_eq!(with_deadline("test", Duration::from_secs(60), || 7), Some(7));
}
