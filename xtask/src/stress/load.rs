//! Trials with more samples, processes and recordings than usual.

use std::process::Command;

use anyhow::Result;
use bpfprof_tests::programs::{CROWD, DEEP, SHARES};
use bpfprof_tests::{Recorder, Running, record, text};

use super::{Outcome, UNIT_TESTS_VARIABLE};

pub fn fast() -> Outcome {
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    let load = Vec::from_iter((0..cpus).map(|_| Running::start(&DEEP.path(), &["600", "95"])));
    let pids = Vec::from_iter(load.iter().map(Running::pid)).join(",");
    let recorded = record(&["-d", "10", "-F", "10000", "-e", "cpu-clock", "-p", &pids]);
    let (lost, complete) = (recorded.figure("lost_samples"), recorded.figure("complete_stacks"));
    let figures = format!(
        "{} samples, {} dropped, {} skipped by the kernel, {complete:.4} complete",
        recorded.samples(),
        recorded.total("dropped"),
        recorded.total("skipped")
    );
    (lost == 0.0 && recorded.samples() as usize > 80_000 * cpus && complete > 0.99, figures)
}

pub fn churn() -> Outcome {
    let recorded = record(&["--", &CROWD.path(), "spawn", "60"]);
    let short = recorded.view(&["-U"]).only(&["crowd"]);
    let symbolized = short.share(short.weight_where(|frames| {
        !frames[frames.len() - 1].starts_with('[') && !frames.contains(&"[unknown]")
    }));
    let rate = 60_000.0 / recorded.figure("duration_seconds");
    (
        symbolized >= 0.99 && rate > 950.0,
        format!(
            "{rate:.0} processes a second; {symbolized:.4} of their {} samples symbolized, {:.4} of stacks complete",
            short.total(),
            recorded.figure("complete_stacks")
        ),
    )
}

pub fn together() -> Outcome {
    let target = Running::start(&SHARES.path(), &["600"]);
    let pid = target.pid();
    let options = [
        ["-F", "997", "-p", &pid],
        ["-F", "1499", "--name", "shares"],
        ["-F", "1999", "--unwind", "fp"],
        ["-F", "1201", "--off-cpu", "-a"],
    ];
    let recorders = options.map(|options| Recorder::start(&[&["-d", "5"], &options[..]].concat()));
    let errors = recorders.map(|recorder| {
        let own = recorder.wait().view(&["--group-by", "pid"]).only(&[&format!("[pid {pid}]")]);
        let truth = [("parse", 0.45), ("query", 0.25), ("render", 0.2), ("flush", 0.1)];
        truth
            .map(|(name, share)| (own.share_under(&[name]) - share).abs())
            .into_iter()
            .fold(0.0, f64::max)
    });
    (
        errors.iter().all(|error| *error < 0.03),
        format!("each one's largest error in a known share: {errors:.3?}"),
    )
}

pub fn replay() -> Result<Outcome> {
    let output = Command::new(std::env::var(UNIT_TESTS_VARIABLE)?)
        .args(["--ignored", "--nocapture", "replay::"])
        .output()?;
    let figures =
        text(&output.stdout).lines().find(|line| line.contains("of a core")).map(str::to_owned);
    Ok((output.status.success() && figures.is_some(), figures.unwrap_or(text(&output.stderr))))
}
