//! Manages bpfprof's own process: its memory, capabilities, threads, signals and resource limits, the command
//! that it launches, and safe ways to open files. May import `procfs`.

pub mod allocator;
pub mod capabilities;
pub mod clock;
pub mod file_pages;
pub mod files;
pub mod launch;
pub mod limits;
pub(crate) mod resident;
pub mod seccomp;
pub mod signals;
mod temporary_file;
pub mod threads;
pub mod user;

pub use temporary_file::TemporaryFile;
