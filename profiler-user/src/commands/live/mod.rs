//! What `record`, `top` and `agent` share: what to sample, the sampling, and what ends it.

mod cost;
mod describe;
mod ending;
mod sampling;
mod session;

use std::time::Duration;

use tokio::time::{Instant, Interval, MissedTickBehavior};

use crate::capture::host;
use crate::os::limits;
pub use ending::Ending;
pub use sampling::Sampling;
pub use session::{Plan, Session};

pub const DEFAULT_HERTZ: u64 = 99;

/// tokio runs only the edges, so one thread is enough.
pub fn block_on<T>(future: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    host::raise_open_file_limit();
    // tokio panics if it cannot make its own descriptors.
    limits::check_open_files()?;
    limits::check_memory()?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(future)
}

/// Ticks after `first`, and then each `period`. One that is missed is not made up for.
pub fn every(first: Duration, period: Duration) -> Interval {
    let mut ticks = tokio::time::interval_at(Instant::now() + first, period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    ticks
}
