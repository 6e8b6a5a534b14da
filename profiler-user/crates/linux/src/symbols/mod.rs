//! Symbolization: turns an address into its frames, or into the reason why it has none.
//!
//! Binaries are untrusted, so they are parsed only in a worker process.

mod debuginfod;
mod files;
pub mod offline;
mod protocol;
mod queue;
mod symbolizer;
pub mod worker;

pub(crate) use files::BuildSearch;
pub use files::open_code;
pub(crate) use queue::SymbolQueue;
pub use symbolizer::Symbolizer;
use symbolizer::{SymbolSource, SymbolizeJob};
