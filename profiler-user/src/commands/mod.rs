//! The command line, and the wiring of each subcommand.

mod agent;
mod annotate;
mod choices;
mod debug_dirs;
mod diff;
mod doctor;
mod duration;
mod feedback;
mod filter_options;
mod gate;
mod input;
mod label_options;
mod live;
mod output;
mod output_options;
mod record;
mod report;
mod rolling_folder;
mod sample_type_options;
mod size;
mod target_options;
mod time_bound;
mod top;
mod wait_options;

use std::ffi::OsString;
use std::fmt;

use anyhow::{Context, bail};
use bpfprof_linux::os::launch::LaunchError;
use bpfprof_linux::os::{capabilities, limits, signals, threads};
use bpfprof_linux::{jit, perf_data, symbols, unwind};
use clap::{CommandFactory, Parser, Subcommand};

use crate::ui;

const EXAMPLES: &str = "\
Examples:
  sudo bpfprof --duration 30                  the whole machine, to flamegraph.svg and profile.pb.gz
  sudo bpfprof -d 30 --container web --split  one container, user and kernel time apart
  sudo bpfprof -- ./server --bench            a command, from its first instruction
  bpfprof report profile.pb.gz                the hottest functions of a stored profile";

/// A whole-system profiler for Linux. Without a subcommand, it records.
#[derive(Parser)]
#[command(name = "bpfprof", version, args_conflicts_with_subcommands = true, after_help = EXAMPLES, subcommand_value_name = "SUBCOMMAND", subcommand_help_heading = "Subcommands", override_usage = "bpfprof [record] [OPTIONS] [-- COMMAND...]\n       bpfprof SUBCOMMAND [OPTIONS]")]
struct Cli {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    record: record::Args,
}

#[derive(Subcommand)]
enum Action {
    /// Sample, then write a flame graph and a profile
    Record(Box<record::Args>),
    /// View stored profiles, merged; needs no root
    Report(Box<report::Args>),
    /// Say what changed between profiles, and how sure that is; needs no root
    Diff(Box<diff::Args>),
    /// Show one function's samples by source line and instruction; needs no root
    Annotate(annotate::Args),
    /// Watch what is hot right now, or browse a stored profile, in the terminal
    Top(Box<top::Args>),
    /// Profile continuously, to an OTLP or Pyroscope server, or to a folder
    Agent(Box<agent::Args>),
    /// Check what works on this host, and say how to fix the rest
    Doctor(doctor::Args),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    #[command(hide = true)]
    Manual { folder: std::path::PathBuf },
}

/// A usage error that clap cannot detect.
#[derive(Debug)]
struct UsageError(String);

impl std::error::Error for UsageError {}

impl fmt::Display for UsageError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

type Serve = fn() -> anyhow::Result<()>;
const WORKERS: [(&str, Serve); 5] = [
    (symbols::worker::SUBCOMMAND, symbols::worker::serve),
    (unwind::worker::SUBCOMMAND, unwind::worker::serve),
    (bpfprof_linux::uprobes::worker::SUBCOMMAND, bpfprof_linux::uprobes::worker::serve),
    (perf_data::worker::SUBCOMMAND, perf_data::worker::serve),
    (jit::worker::SUBCOMMAND, jit::worker::serve),
];

/// Returns the exit status.
pub fn run() -> u8 {
    let words = Vec::from_iter(std::env::args_os());
    // A worker starts here, so that it need not pay for building clap's whole command line.
    if let Some((_, serve)) = WORKERS.iter().find(|worker| words.len() == 2 && words[1] == worker.0)
    {
        return serve().inspect_err(ui::error).is_err().into();
    }
    if let Err(error) = capabilities::restrict_to_user() {
        ui::error(&anyhow::Error::new(error).context("cannot switch capabilities off"));
        return 1;
    }
    signals::reset_inherited();
    threads::watch_for_panics();
    let cli = Cli::parse_from(with_subcommand_first(words));
    let action = cli.action.unwrap_or(Action::Record(cli.record.into()));
    // A recorded command's exit status is passed on, so our own failure must have a status that
    // commands rarely use.
    let failure =
        if matches!(&action, Action::Record(args) if args.runs_command()) { 125 } else { 1 };
    let result = perform(action).and_then(|status| match threads::first_panic() {
        Some(panic) => {
            bail!("{panic}\n  this is a fault in bpfprof; what had been recorded is stored")
        }
        None => Ok(status),
    });
    bpfprof_linux::worker::reap_killed_workers();
    result.map_err(limits::blame_open_file_limit).unwrap_or_else(|error| {
        ui::error(&error);
        match error.downcast_ref::<LaunchError>() {
            Some(launch) => launch.status(),
            None if error.is::<UsageError>() => 2,
            None => failure,
        }
    })
}

impl Action {
    fn samples(&self) -> bool {
        match self {
            Self::Record(_) | Self::Agent(_) | Self::Doctor(_) => true,
            Self::Top(args) => args.samples(),
            _ => false,
        }
    }
}

fn perform(action: Action) -> anyhow::Result<u8> {
    if !action.samples() {
        capabilities::drop_permanently().context("cannot drop capabilities")?;
    }
    match action {
        Action::Record(args) => record::run(&args),
        Action::Report(args) => report::run(&args).map(|()| 0),
        Action::Diff(args) => diff::run(&args),
        Action::Annotate(args) => annotate::run(&args).map(|()| 0),
        Action::Top(args) => top::run(&args).map(|()| 0),
        Action::Agent(args) => agent::run(&args).map(|()| 0),
        Action::Doctor(args) => doctor::run(&args),
        Action::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "bpfprof", &mut script);
            ui::print(&script).map(|_| 0)
        }
        Action::Manual { folder } => {
            clap_mangen::generate_to(Cli::command(), folder).map(|()| 0).map_err(Into::into)
        }
    }
}

/// Lets `-q` and `-v` stand before a subcommand too.
fn with_subcommand_first(mut words: Vec<OsString>) -> Vec<OsString> {
    let is_verbosity =
        |word: &&OsString| ["-q", "-v", "--quiet", "--verbose"].iter().any(|flag| *word == flag);
    let first = 1 + words.iter().skip(1).take_while(is_verbosity).count();
    if first > 1
        && words.get(first).is_some_and(|word| Cli::command().find_subcommand(word).is_some())
    {
        words[1..=first].rotate_right(1);
    }
    words
}

#[test]
fn the_options_do_not_clash() {
    Cli::command().debug_assert();
}
