//! The live session that `record`, `top` and `agent` share: its options, its loop, and what stops it.

mod describe;
mod overhead;
mod sampling;
mod session;
mod stop;
mod window;

use bpfprof_linux::os::limits;
use bpfprof_linux::preflight;
pub use sampling::SamplingOptions;
pub use session::{IntervalSchedule, Session, SessionOptions};
pub use stop::StopCondition;
pub use window::{Window, merge_intervals};

pub const DEFAULT_HERTZ: u64 = 99;

/// Runs a subcommand's future. tokio only waits for wake-ups, signals and timers, so one thread is
/// enough.
pub fn block_on<T>(future: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    std::sync::LazyLock::force(&overhead::CPU_SECONDS_AT_START);
    preflight::raise_limits();
    // tokio panics if it cannot make its own descriptors.
    limits::check_open_files()?;
    limits::check_memory()?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(future)
}
