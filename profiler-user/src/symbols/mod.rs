//! From an address to its frames, or to the reason why it has none. Files are parsed only in a
//! worker process. Imports `worker`, `process` and above.

mod debuginfod;
mod files;
pub mod kernel;
pub mod later;
mod namer;
mod protocol;
pub mod worker;

pub use files::open_code;
pub use namer::{Job, Namer, Subject};
pub use protocol::Reply;
