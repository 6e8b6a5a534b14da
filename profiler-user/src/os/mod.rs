//! This process's own dealings with the operating system: its capabilities, threads, signals and
//! limits, and safe ways to open files. Imports only `profile`.

pub mod capabilities;
pub mod files;
pub mod limits;
pub mod seccomp;
pub mod signals;
mod temporary;
pub mod threads;

pub use temporary::TemporaryFile;
