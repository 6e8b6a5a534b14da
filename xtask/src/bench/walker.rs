//! Measures the BPF program's time for one sample, with bpfprof's walk and with the kernel's.

use std::path::Path;
use std::process::Command;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Result;
use bpfprof_tests::Running;
use bpfprof_tests::programs::DEEP;
use bpfprof_tests::recording::FEATURES_VARIABLE;

use super::{Args, cost, spread};
use crate::shell::CommandExt;

/// All that Linux 5.10 lacks on either architecture.
const NEWER_FEATURES: &str = "typed-task,task-registers,symbol-lookup,growing-maps,tail-calls";

/// Reads the time for one run from the kernel's BPF statistics. The workload has its CPU to itself,
/// so every run samples it.
fn nanoseconds(command: &str) -> Result<f64> {
    let script = format!("taskset -c 1 {command} -d 1.5 -F 999 --cpu 0 -o out.folded");
    let (cost, _) = cost::measure(&script, tempfile::tempdir()?.path())?;
    Ok(cost.bpf_seconds * 1e9 / cost.bpf_runs as f64)
}

pub fn on_first_cpu(words: &[&str]) -> Running {
    Running::start("taskset", &[&["-c", "0"], words].concat())
}

/// Starts a native program whose stacks have this many frames. `main`, its caller and `bottom` are among them.
pub fn native_load(frames: u32) -> Running {
    on_first_cpu(&[&DEEP.path(), "86400", &(frames - 3).to_string()])
}

/// Prints one row of a runtime's time for a sample against that of a native stack of as many frames.
pub fn compare_with_native(
    args: &Args,
    binary: &Path,
    name: &str,
    frames: u32,
    start: impl Fn() -> Running,
) -> Result<()> {
    let time_of = |_load: Running| nanoseconds(&binary.display().to_string());
    let round = |_| Ok((time_of(start())?, time_of(native_load(frames))?));
    let pairs: Vec<(f64, f64)> = (0..args.rounds).map(round).collect::<Result<_>>()?;
    spread::row(&format!("{name}, {frames} frames"), &pairs, Some(2.0));
    Ok(())
}

/// Prints a table of two commands' times for a sample, with a target for each depth.
fn compare_commands(
    args: &Args,
    sides: [(&str, String); 2],
    targets: [Option<f64>; 3],
) -> Result<()> {
    let [(our_name, ours), (peer_name, peer)] = sides;
    spread::heading(
        "BPF time a sample, ns (the kernel's walker stops at 127 frames)",
        our_name,
        peer_name,
    );
    for (depth, target) in [32, 100, 300].into_iter().zip(targets) {
        let _load = native_load(depth);
        let round = |_| Ok((nanoseconds(&ours)?, nanoseconds(&peer)?));
        let pairs: Vec<(f64, f64)> = (0..args.rounds).map(round).collect::<Result<_>>()?;
        spread::row(&format!("depth {depth}"), &pairs, target);
    }
    Ok(())
}

pub fn compare(args: &Args, binary: &Path) -> Result<()> {
    let with = |name, options| (name, format!("{} {options}", binary.display()));
    let as_on_old_kernel = format!("env {FEATURES_VARIABLE}={NEWER_FEATURES} {}", binary.display());
    [
        (
            [with("fp", "--unwind fp"), with("kernel's", "--kernel-walker")],
            [Some(1.0), Some(0.6), None],
        ),
        ([with("auto", "--unwind auto"), with("fp", "--unwind fp")], [Some(2.0); 3]),
        ([with("rejected", "--name no-such-name"), with("kept", "")], [Some(0.1); 3]),
        ([("as on 5.10", as_on_old_kernel), with("as here", "")], [Some(1.3); 3]),
    ]
    .into_iter()
    .try_for_each(|(sides, targets)| compare_commands(args, sides, targets))
}

/// Returns the milliseconds from the start of bpfprof until its command runs.
fn start_up(binary: &Path) -> Result<f64> {
    let start = SystemTime::now().duration_since(UNIX_EPOCH)?;
    let arguments = "-q --format text -o /dev/null -- date +%s.%N".split(' ');
    let started: f64 = Command::new(binary).args(arguments).read()?.trim().parse()?;
    Ok((started - start.as_secs_f64()) * 1e3)
}

/// Compares start-up and the time for a sample with those of another build of bpfprof.
pub fn compare_with_earlier(args: &Args, binary: &Path, earlier: &Path) -> Result<()> {
    const TARGET: Option<f64> = Some(1.05);
    let sides = [("this", binary), ("earlier", earlier)]
        .map(|(name, path)| (name, path.display().to_string()));
    compare_commands(args, sides, [TARGET; 3])?;
    spread::heading("Start-up, ms", "this", "earlier");
    let round = |_| Ok((start_up(binary)?, start_up(earlier)?));
    let pairs: Vec<(f64, f64)> = (0..10 * args.rounds).map(round).collect::<Result<_>>()?;
    spread::row("until the command runs", &pairs, TARGET);
    Ok(())
}
