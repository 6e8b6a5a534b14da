//! The whole cost of `bpfprof --duration 30`, and what its summary says of that.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use serde_json::Value;

use super::cost::{self, MEBIBYTE};
use super::loads::{Kind, Load};
use super::spread::verdict;

pub fn whole_cost(binary: &Path) -> Result<()> {
    let (_load, folder) = (Load::start(Kind::Service)?, tempfile::tempdir()?);
    // The watcher is profiled too. At its usual pace it would be a second load, with its own costs.
    let (cost, _) = cost::measure_every(
        Duration::from_millis(250),
        &format!("{} -d 30 --summary summary.json", binary.display()),
        folder.path(),
    )?;
    let seconds = cost.cpu_seconds + cost.bpf_seconds;
    let percent = seconds / 30.0 / std::thread::available_parallelism()?.get() as f64 * 100.0;
    println!(
        "\nWith the defaults, 30 s of a busy machine cost {percent:.2}% of its CPU{}",
        verdict(0.3, percent <= 0.3)
    );
    let summary: Value =
        serde_json::from_slice(&std::fs::read(folder.path().join("summary.json"))?)?;
    let [cpu, memory] = ["cpu_seconds", "peak_rss_bytes"]
        .map(|key| summary["overhead"][key].as_f64().unwrap_or(f64::NAN));
    for (what, said, measured) in [
        ("CPU, s", cpu, seconds),
        ("memory, MiB", memory / MEBIBYTE, cost.peak_bytes as f64 / MEBIBYTE),
    ] {
        let error = said / measured - 1.0;
        println!(
            "  {what}: the summary says {said:.2} and {measured:.2} was measured, off by {error:+.2}{}",
            verdict(0.2, error.abs() <= 0.2)
        );
    }
    Ok(())
}
