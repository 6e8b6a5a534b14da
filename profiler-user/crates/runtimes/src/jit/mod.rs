//! The symbols of JIT code, in the two formats that runtimes write for perf: perf maps and jitdump
//! files. These files are untrusted, so a recording reads them only in a worker.

mod dropped;
pub mod jitdump;
pub mod names;
pub mod perf_map;
pub mod reader;
mod stored;
mod symbol;
mod table;
#[cfg(test)]
mod tests;

pub use stored::StoredJitdump;
pub use symbol::JitSymbol;
pub use table::JitSymbolTable;
