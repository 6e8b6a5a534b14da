//! Gets the symbols of JIT code from live processes. A worker reads their perf maps and jitdump
//! files, and a runtime that writes those only on request is attached to. What differs between
//! runtimes is in the `runtimes` crate.

mod attach;
mod files;
mod process;
mod process_root;
mod requests;
mod stored;
mod tracker;
pub mod worker;

pub use stored::open_jitdump;
pub use tracker::JitOptions;
pub(crate) use tracker::JitTracker;
