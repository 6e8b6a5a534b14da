//! The manual's own recipe for a gate, on real runs of a program whose changes are known.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};
use bpfprof_tests::programs::Program;

use super::spread::verdict;
use crate::shell::{CommandExt, workspace};

const RELEASE: Program = Program::new("release", "release.c", "");
const SECONDS_OF_ONE_RUN: f64 = 0.4;

/// Returns the script under the heading of the gate.
fn recipe() -> Result<String> {
    let page = std::fs::read_to_string(workspace().join("docs/comparing.md"))?;
    let script = || {
        Some(page.split_once("## A gate in CI")?.1.split_once("```sh\n")?.1.split_once("```")?.0)
    };
    Ok(script().context("the manual has no recipe")?.replace("sudo ", ""))
}

/// Returns the recipe's exit status, and how many runs of each side it took.
fn gate(binary: &Path, change: &str, rounds: u64) -> Result<(Option<i32>, usize)> {
    let folder = tempfile::tempdir()?;
    for (side, change) in [("base", "none"), ("head", change)] {
        let benchmark = folder.path().join(side).join("benchmark");
        std::fs::create_dir(folder.path().join(side))?;
        std::fs::write(
            &benchmark,
            format!("#!/bin/sh\nexec {} {change} {rounds}\n", RELEASE.path()),
        )?;
        std::fs::set_permissions(benchmark, PermissionsExt::from_mode(0o755))?;
    }
    let path =
        format!("{}:{}", binary.parent().context("no folder")?.display(), std::env::var("PATH")?);
    let output = Command::new("sh")
        .args(["-c", &recipe()?])
        .env("PATH", path)
        .current_dir(&folder)
        .output()?;
    let names = std::fs::read_dir(&folder)?.flatten().map(|entry| entry.file_name());
    Ok((
        output.status.code(),
        names.filter(|name| name.as_encoded_bytes().starts_with(b"head-")).count(),
    ))
}

pub fn run(binary: &Path) -> Result<()> {
    let (program, start) = (RELEASE.path(), Instant::now());
    Command::new(program).args(["none", "2000"]).run()?;
    let rounds = (2000.0 * SECONDS_OF_ONE_RUN / start.elapsed().as_secs_f64()) as u64;
    println!("\nThe gate's recipe, on runs of {SECONDS_OF_ONE_RUN} s");
    for (change, what, wanted, trials, target) in [
        ("slower", "failed, where all is 31% slower", 3, 5, 5),
        ("calls", "failed, where a function starts to call a dear one", 3, 5, 5),
        ("wobble", "passed, where a function of 0.6% is 60% slower", 0, 5, 5),
        ("none", "passed, with no change", 0, 100, 99),
    ] {
        let outcomes: Vec<_> =
            (0..trials).map(|_| gate(binary, change, rounds)).collect::<Result<_>>()?;
        let others = Vec::from_iter(
            outcomes.iter().map(|(status, _)| *status).filter(|status| *status != Some(wanted)),
        );
        let (count, runs) =
            (trials - others.len(), outcomes.iter().map(|(_, runs)| runs).sum::<usize>());
        println!(
            "  {count} of {trials} {what}, after {:.1} runs a side on average{}  other statuses: {others:?}",
            runs as f64 / trials as f64,
            verdict(target as f64, count >= target)
        );
    }
    Ok(())
}
