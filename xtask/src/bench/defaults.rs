//! Measures the total overhead of `bpfprof --duration 30`, and compares it with what its summary
//! says. Also measures a first recording, whose files are not in the page cache.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use serde_json::Value;

use super::Args;
use super::cost::{self, MEBIBYTE, Overhead};
use super::loads::{Load, LoadKind};
use super::spread::{Spread, verdict};
use crate::shell::{CommandExt, command};

/// Records for 30 s in `folder`, with the defaults and these options.
fn record(binary: &Path, options: &str, folder: &Path) -> Result<Overhead> {
    let script = format!("{} -d 30 {options}", binary.display());
    // The measuring process is profiled too. At its usual polling rate it would be a second load.
    Ok(cost::measure_every(Duration::from_millis(250), &script, folder)?.0)
}

/// Returns the CPU seconds and the MiB, each as the summary says and as measured from outside.
fn run_once(binary: &Path) -> Result<[[f64; 2]; 2]> {
    let folder = tempfile::tempdir()?;
    let cost = record(binary, "--summary summary.json", folder.path())?;
    let summary: Value =
        serde_json::from_slice(&std::fs::read(folder.path().join("summary.json"))?)?;
    let said = |key| summary["overhead"][key].as_f64().unwrap_or(f64::NAN);
    Ok([
        [said("cpu_seconds"), cost.seconds()],
        [said("peak_rss_bytes"), cost.peak_bytes as f64].map(|bytes| bytes / MEBIBYTE),
    ])
}

pub fn total_overhead(args: &Args, binary: &Path) -> Result<()> {
    let _load = Load::start(LoadKind::Service)?;
    let rounds: Vec<_> = (0..args.rounds).map(|_| run_once(binary)).collect::<Result<_>>()?;
    let cpus = std::thread::available_parallelism()?.get() as f64;
    let percents =
        Vec::from_iter(rounds.iter().map(|[[_, seconds], _]| seconds / 30.0 / cpus * 100.0));
    let percent = Spread::of(percents.iter().copied()).median();
    println!(
        "\nWith the defaults, 30 s of a busy machine cost {percent:.2}% of its CPU {percents:.2?}{}",
        verdict(0.1, percent <= 0.1)
    );
    for (index, what) in ["CPU, s", "memory, MiB"].into_iter().enumerate() {
        let [said, measured] =
            [0, 1].map(|by| Spread::of(rounds.iter().map(|round| round[index][by])).median());
        let error = said / measured - 1.0;
        println!(
            "  {what}: the summary says {said:.2} and {measured:.2} was measured, off by {error:+.2}{}",
            verdict(0.2, error.abs() <= 0.2)
        );
    }
    Ok(())
}

/// Drops the binary and the machine's debug files from the page cache. The load's own files stay, since it maps them.
fn evict(binary: &Path) -> Result<()> {
    let files = command("find /usr/lib/debug -type f").read().unwrap_or_default();
    for path in files.lines().map(Path::new).chain([binary]) {
        let file = std::fs::File::open(path)?;
        // A dirty page would stay.
        file.sync_all()?;
        rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed)?;
    }
    Ok(())
}

pub fn cold_start(args: &Args, binary: &Path) -> Result<()> {
    let (_load, folder) = (Load::start(LoadKind::Service)?, tempfile::tempdir()?);
    let round = |_| {
        evict(binary)?;
        Ok(record(binary, "", folder.path())?.seconds())
    };
    let rounds: Vec<f64> = (0..args.rounds).map(round).collect::<Result<_>>()?;
    let seconds = Spread::of(rounds.iter().copied()).median();
    println!(
        "\nOn a cold page cache, the same 30 s take {seconds:.2} s of CPU {rounds:.2?}{}",
        verdict(0.5, seconds <= 0.5)
    );
    Ok(())
}
