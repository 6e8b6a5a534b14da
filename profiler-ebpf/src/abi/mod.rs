//! The types that the BPF program and userspace both lay over the same bytes. They are private to
//! one build of bpfprof, which embeds the program, so they may change freely.

mod allocations;
mod config;
mod labels;
mod maps;
mod records;
mod runtimes;
mod tables;
mod waits;
mod walk_end;

pub use allocations::*;
pub use config::*;
pub use labels::*;
pub use maps::*;
pub use records::*;
pub use runtimes::*;
pub use tables::*;
pub use waits::*;
pub use walk_end::*;
