//! The options that say what to sample, and how often.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use bpfprof_linux::capture::SamplingEvent;
use bpfprof_linux::filter::{Target, TargetRequest};
use bpfprof_linux::os::capabilities;
use bpfprof_linux::preflight;
use bpfprof_profile::Rate;
use bpfprof_profile::text::printable;

use crate::commands::debug_dirs::DebugDirs;
use crate::commands::target_options::TargetOptions;
use crate::commands::{UsageError, size};

#[derive(clap::Args)]
#[command(next_help_heading = "What to sample")]
pub struct SamplingOptions {
    /// Samples a second on each CPU [default: 99; 997 for a command; 19 for agent]
    #[arg(short = 'F', long, value_name = "HZ", value_parser = clap::value_parser!(u64).range(1..=1_000_000_000))]
    frequency: Option<u64>,
    /// One sample every N events, instead of a frequency [default: 1 for a tracepoint or a uprobe]
    #[arg(short = 'c', long, value_name = "N", conflicts_with = "frequency", value_parser = clap::value_parser!(u64).range(1..1 << 62))]
    period: Option<u64>,
    /// One of perf's events, such as cycles, cpu-clock, major-faults, LLC-load-misses, r01c2 or PMU/TERM=VALUE/, perhaps with :u (user only), :k (kernel only) or :p (least skid); a tracepoint, as GROUP:NAME; or a function's calls, as uprobe:FILE:SYMBOL [default: cycles, or else cpu-clock; cpu-clock for agent and --off-cpu]
    #[arg(short, long, value_name = "E")]
    pub event: Option<SamplingEvent>,
    #[command(flatten)]
    pub target: TargetOptions,
    /// With --pid or --name: also the descendants that already run, such as a server's workers
    #[arg(long)]
    children: bool,
    /// The whole machine, which is the default unless a command is started
    #[arg(short, long)]
    all: bool,
    /// Accepted from perf's habit; stacks are always recorded
    #[arg(short = 'g')]
    call_graph: bool,
    /// How to walk user stacks
    #[arg(long, value_name = "HOW", default_value = "auto")]
    pub unwind: Unwind,
    /// Keep the idle loop's samples
    #[arg(long)]
    pub idle: bool,
    /// The memory for a profile's stacks and rows; past it, detail is given up and totals stay
    #[arg(long, value_name = "SIZE", default_value = "256M", value_parser = size::bytes)]
    pub memory_limit: u64,
    /// Which running processes to ask for their functions' names: a JVM or a .NET that cannot be read
    #[arg(long, value_name = "WHICH", default_value = "targets")]
    attach: Attach,
    /// Also look for container names in this data or state folder of a runtime (repeatable)
    #[arg(long = "runtime-root", value_name = "DIR")]
    pub runtime_roots: Vec<PathBuf>,
    #[command(flatten)]
    pub debug_dirs: DebugDirs,
    /// Leave user stacks to the kernel's walker, to measure it against ours
    #[arg(long, hide = true)]
    pub kernel_walker: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Unwind {
    /// By unwind tables; code that has none gets rules inferred from its instructions, or frame pointers
    Auto,
    /// By frame pointers only
    Fp,
}

/// Which processes `--attach` allows us to attach to.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Attach {
    /// Those that a target option or a command selects
    Targets,
    /// Also in a recording of the whole machine
    All,
    /// Only read the symbols that runtimes write by themselves
    None,
}

impl SamplingOptions {
    pub fn resolve_target(&self, command: Option<&OsString>) -> Result<Target> {
        let request = TargetRequest { children: self.children, ..self.target.request() };
        ensure!(
            !(self.children && request.pids.is_empty() && request.names.is_empty()),
            UsageError(
                "--children needs --pid or --name\n  other targets have their children already"
                    .into()
            )
        );
        let command_is_target = !self.all && request.describe().is_none();
        let _raised = capabilities::raise();
        Target::resolve(request, command.filter(|_| command_is_target))
    }

    pub fn may_attach(&self, target: &Target) -> bool {
        self.attach == Attach::All || self.attach == Attach::Targets && target.selects_tasks()
    }

    /// Returns the sampling rate. The default is lowered to the kernel's limit, but a rate that the
    /// user gave is not.
    pub fn rate(&self, default_hertz: u64) -> Result<Rate> {
        if let Some(event) = self.event.as_ref().filter(|event| event.counter().is_none()) {
            let refusal = format!(
                "{} is counted at its hits, and has no frequency\n  leave out -F, or use -c N for one sample in every N hits",
                printable(&event.to_string())
            );
            ensure!(self.frequency.is_none(), UsageError(refusal));
            return Ok(Rate::Period(self.period.unwrap_or(1)));
        }
        let limit =
            preflight::sysctl(preflight::MAX_RATE_SYSCTL).map_or(u64::MAX, |hertz| hertz as u64);
        Ok(self.period.map_or(
            Rate::Frequency(self.frequency.unwrap_or(default_hertz.min(limit))),
            Rate::Period,
        ))
    }
}
