//! All of the project's automation: `cargo xtask --help`.

mod bench;
mod build;
mod dist;
mod ebpf;
mod fuzz;
mod guest;
mod install;
mod layout;
mod servers;
mod shell;
mod snapshot;
mod stress;
mod test;
mod versions;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum XtaskCommand {
    /// Build bpfprof and run it with these arguments, through sudo when needed
    #[command(disable_help_flag = true)]
    Run {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        arguments: Vec<OsString>,
    },
    /// Install what the tests need, and run the lints and the tests
    Test(test::Args),
    /// Measure bpfprof against its peers on the same load
    Bench(bench::Args),
    /// Check that bpfprof stays right on a host at its worst
    Stress(stress::Args),
    /// Fuzz our parsers, or the runtimes' readers on damaged snapshots
    Fuzz(fuzz::Args),
    /// Save the stacks of test programs as snapshots, which replay without root
    Snapshot(snapshot::Args),
    /// Add a version of a runtime to its table of offsets, from that version's headers
    Layout(layout::Args),
    /// Rebuild the committed BPF objects from their source
    BuildEbpf,
    /// Make a tarball and a .deb of the static binary for each architecture, in target/dist
    Dist,
}

fn main() -> ExitCode {
    // A backtrace of this program would push the reason for a failure out of the end of a log.
    dispatch()
        .inspect_err(|error| eprintln!("error: {error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn dispatch() -> anyhow::Result<()> {
    match XtaskCommand::parse() {
        // clap drops a leading `--`, which bpfprof needs to see.
        XtaskCommand::Run { .. } => run(std::env::args_os().skip(2).collect()),
        XtaskCommand::Test(args) => test::run(&args),
        XtaskCommand::Bench(args) => bench::run(&args),
        XtaskCommand::Stress(args) => stress::run(&args),
        XtaskCommand::Fuzz(args) => fuzz::run(&args),
        XtaskCommand::Snapshot(args) => snapshot::run(&args),
        XtaskCommand::Layout(args) => layout::run(&args),
        XtaskCommand::BuildEbpf => ebpf::build(),
        XtaskCommand::Dist => dist::build().map(|folder| println!("{}", folder.display())),
    }
}

fn run(arguments: Vec<OsString>) -> anyhow::Result<()> {
    let binary = build::release()?;
    let unprivileged = [
        "report",
        "diff",
        "annotate",
        "manual",
        "completions",
        "help",
        "--help",
        "-h",
        "--version",
        "-V",
    ];
    let needs_root =
        arguments.first().is_none_or(|first| unprivileged.iter().all(|word| first != word));
    let mut command =
        if needs_root { shell::as_root(&[], binary) } else { std::process::Command::new(binary) };
    Err(command.args(arguments).exec().into())
}
