//! Symbolization: turns an address into its frames, or into the reason why it has none.
//!
//! Binaries are untrusted, so they are parsed only in a worker process.

mod debuginfod;
mod files;
pub mod offline;
mod protocol;
mod symbolizer;
pub mod worker;

pub use files::open_code;
pub(crate) use protocol::SymbolizeResult;
pub use symbolizer::Symbolizer;
pub(crate) use symbolizer::{SymbolSource, SymbolizeJob};
