//! bpfprof, a whole-system CPU profiler for Linux. ARCHITECTURE.md is the map of these folders.

mod annotate;
mod capture;
mod collect;
mod commands;
mod formats;
mod jit;
mod process;
mod profile;
mod symbols;
mod target;
mod ui;
mod unwind;
mod worker;

/// musl's own allocator spends most of its time giving memory back to the kernel.
#[cfg(target_env = "musl")]
#[global_allocator]
static ALLOCATOR: dlmalloc::GlobalDlmalloc = dlmalloc::GlobalDlmalloc;

fn main() -> std::process::ExitCode {
    commands::run().into()
}
