//! Trials of bpfprof on a host at its worst. Each prints what it measured, and whether that holds.

mod churn;
mod fault_injection;
mod growth;
mod inputs;
mod load;
mod runtimes;

use anyhow::{Result, ensure};
use bpfprof_tests::recording::BINARY_VARIABLE;
use clap::ValueEnum;

use crate::build::{self, Architecture};
use crate::shell::{CommandExt, as_root};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Trial {
    /// 10,000 Hz on every CPU, with stacks of 100 frames
    Fast,
    /// bpfprof is stopped for 5 s
    Stopped,
    /// 1,000 short processes a second, for a minute
    Churn,
    /// 5,000 threads, 2,000 processes and 50,000 mappings
    Crowds,
    /// Ten times the duration, and ten times the stacks
    Memory,
    /// --keep-last 30s for ten minutes
    KeepLast,
    /// The memory limit is reached
    Limit,
    /// 2,000 new executable mappings a second, and ten times as long
    Mappings,
    /// A program writes, runs and deletes 200 libraries a second on a disk of 4 MiB
    Deleted,
    /// 120,000 short threads, with time off the CPU
    Threads,
    /// A perf map of 1.5 million lines
    BigMap,
    /// Small profiles that stand for gigabytes
    Expansion,
    /// The agent starts on a disk that its spool has filled
    FullSpool,
    /// Each key of top, with 50,000 functions
    Keys,
    /// Eight runtimes at once, with --wakers and --alloc
    Runtimes,
    /// Runtimes start and exit for a minute, with --wakers and --alloc
    RuntimeChurn,
    /// 1,000 short processes a second, with --wakers and --alloc
    ProbedChurn,
    /// kill -9 at any moment, with --wakers and --alloc
    Killed,
    /// Four recordings at once
    Together,
    /// A stream of 256 CPUs at 999 Hz, through userspace
    Replay,
}

#[derive(clap::Args)]
pub struct Args {
    /// Run only these trials
    #[arg(long, value_delimiter = ',')]
    only: Vec<Trial>,
}

/// Whether a trial met its target, and the figures that it measured.
type Outcome = (bool, String);
const UNIT_TESTS_VARIABLE: &str = "BPFPROF_UNIT_TESTS";

pub fn run(args: &Args) -> Result<()> {
    let trials = if args.only.is_empty() { Trial::value_variants() } else { &args.only };
    if std::env::var_os(BINARY_VARIABLE).is_none() {
        let mut variables = vec![format!(
            "{BINARY_VARIABLE}={}",
            build::statically(Architecture::NATIVE)?.binary.display()
        )];
        if trials.contains(&Trial::Runtimes) || trials.contains(&Trial::RuntimeChurn) {
            crate::test::install_for_host()?;
        }
        if trials.contains(&Trial::Replay) {
            variables.push(format!(
                "{UNIT_TESTS_VARIABLE}={}",
                build::optimized_unit_tests()?.display()
            ));
        }
        return as_root(&variables, std::env::current_exe()?)
            .args(std::env::args_os().skip(1))
            .run();
    }
    let mut failures = 0;
    for trial in trials {
        let (holds, figures) = match trial {
            Trial::Fast => load::fast(),
            Trial::Stopped => fault_injection::stopped(),
            Trial::Churn => load::churn(),
            Trial::Crowds => growth::crowds(),
            Trial::Memory => growth::memory(),
            Trial::KeepLast => growth::keep_last(),
            Trial::Limit => growth::limit(),
            Trial::Mappings => churn::mappings(),
            Trial::Deleted => churn::deleted(),
            Trial::Threads => churn::threads(),
            Trial::BigMap => churn::big_map(),
            Trial::Expansion => inputs::expansion()?,
            Trial::FullSpool => fault_injection::full_spool(),
            Trial::Keys => inputs::keys()?,
            Trial::Runtimes => runtimes::together(),
            Trial::RuntimeChurn => runtimes::coming_and_going(),
            Trial::ProbedChurn => runtimes::short_processes(),
            Trial::Killed => fault_injection::killed()?,
            Trial::Together => load::together(),
            Trial::Replay => load::replay()?,
        };
        let about = trial.to_possible_value().and_then(|value| Some(value.get_help()?.to_string()));
        println!(
            "{}: {}\n  {figures}",
            about.unwrap_or_default(),
            if holds { "holds" } else { "FAILS" }
        );
        failures += usize::from(!holds);
    }
    ensure!(failures == 0, "{failures} of the trials failed");
    Ok(())
}
