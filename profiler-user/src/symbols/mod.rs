//! From an address to its frames, or to the reason why it has none. Imports `process` and above.
//!
//! Files that strangers control are parsed only in a worker process (`worker`), so one that is cut
//! short, enormous or on a stalled mount costs its own names and nothing else.

mod debuginfod;
mod demangle;
mod elf;
pub mod kernel;
pub mod later;
mod namer;
mod protocol;
pub mod worker;

pub use namer::{Job, Namer, Subject};
pub use protocol::Reply;
