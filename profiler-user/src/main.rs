//! bpfprof, a whole-system CPU profiler for Linux. ARCHITECTURE.md is the map of these folders.

mod annotate;
mod capture;
mod collect;
mod commands;
mod http;
mod jit;
mod musl;
mod os;
mod process;
mod symbols;
mod target;
mod ui;
mod unwind;
mod worker;

fn main() -> std::process::ExitCode {
    commands::run().into()
}
