//! A `Profile` to and from bytes. It opens nothing.

mod pprof;
pub mod read;
pub mod summary;
mod write;

pub use write::pprof::write as stored;
pub use write::{Difference, Drawing, Format, both_sides, pyroscope};
