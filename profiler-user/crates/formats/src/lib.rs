//! Reads a `Profile` from bytes and writes it to bytes, in every format. This crate opens no file.

mod pprof;
pub mod read;
pub mod summary;
mod write;

pub use write::pprof::encode as stored;
pub use write::{
    BinaryNeed, Difference, Drawing, Format, FormatWriter, Sort, TableView, both_sides, otlp,
    pyroscope,
};
