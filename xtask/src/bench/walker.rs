//! Measures the BPF program's time for one sample, with bpfprof's walk and with the kernel's.

use std::path::Path;

use anyhow::Result;
use bpfprof_tests::Running;
use bpfprof_tests::programs::DEEP;

use super::{Args, cost, spread};

/// Reads the time for one run from the kernel's BPF statistics. The workload has its CPU to itself,
/// so every run samples it.
fn nanoseconds(binary: &Path, options: &str) -> Result<f64> {
    let script =
        format!("taskset -c 1 {} -d 1.5 -F 999 --cpu 0 -o out.folded {options}", binary.display());
    let (cost, _) = cost::measure(&script, tempfile::tempdir()?.path())?;
    Ok(cost.bpf_seconds * 1e9 / cost.bpf_runs as f64)
}

pub fn compare(args: &Args, binary: &Path) -> Result<()> {
    for (ours, peer, names, targets) in [
        ("--unwind fp", "--kernel-walker", ["fp", "kernel's"], [Some(1.0), Some(0.6), None]),
        ("--unwind auto", "--unwind fp", ["auto", "fp"], [Some(2.0); 3]),
        ("--name no-such-name", "", ["rejected", "kept"], [Some(0.1); 3]),
    ] {
        spread::heading(
            "BPF time a sample, ns (the kernel's walker stops at 127 frames)",
            names[0],
            names[1],
        );
        for (depth, target) in [32, 100, 300].into_iter().zip(targets) {
            // `main`, its caller and `bottom` count towards the depth too.
            let _load = Running::start(
                "taskset",
                &["-c", "0", &DEEP.path(), "86400", &(depth - 3).to_string()],
            );
            let round = |_| Ok((nanoseconds(binary, ours)?, nanoseconds(binary, peer)?));
            let pairs: Vec<(f64, f64)> = (0..args.rounds).map(round).collect::<Result<_>>()?;
            spread::row(&format!("depth {depth}"), &pairs, target);
        }
    }
    Ok(())
}
