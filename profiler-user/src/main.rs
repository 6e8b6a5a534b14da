//! bpfprof is a whole-system profiler for Linux. This crate has its command line and its terminal
//! output. ARCHITECTURE.md describes the library crates that do the rest.

mod annotate;
mod commands;
mod ui;

/// musl's own allocator spends most of its time giving memory back to the kernel.
#[cfg(target_env = "musl")]
#[global_allocator]
static ALLOCATOR: dlmalloc::GlobalDlmalloc = dlmalloc::GlobalDlmalloc;

fn main() -> std::process::ExitCode {
    commands::run().into()
}
