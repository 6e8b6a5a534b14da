//! All of the project's automation: `cargo xtask --help`.

mod ebpf;
mod install;
mod shell;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Rebuild the committed BPF objects from their source
    BuildEbpf,
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::BuildEbpf => ebpf::build(),
    }
}
