//! bpfprof is a whole-system profiler for Linux. This crate has its command line and its terminal
//! output. ARCHITECTURE.md describes the library crates that do the rest.

mod annotate;
mod commands;
mod ui;

#[cfg(target_env = "musl")]
#[global_allocator]
static ALLOCATOR: bpfprof_linux::os::allocator::Allocator = bpfprof_linux::os::allocator::Allocator;

fn main() -> std::process::ExitCode {
    commands::run().into()
}
