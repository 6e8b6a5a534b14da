//! Measures the time to a flame graph with inlined frames for a program with much DWARF: bpfprof
//! itself.

use std::path::{Path, PathBuf};

use anyhow::Result;
use bpfprof_tests::Running;

use super::loads::SERVICE;
use super::{Args, spread, tools};
use crate::shell::{CommandExt, cargo, command, target_dir};

fn folder() -> PathBuf {
    target_dir().join("debug-build")
}

pub fn build() -> Result<()> {
    let mut build = cargo("build --release --package bpfprof --target-dir");
    build
        .arg(folder())
        .env("CARGO_PROFILE_RELEASE_DEBUG", "2")
        .env("RUSTFLAGS", "-Cforce-frame-pointers=yes")
        .run()
}

pub fn compare(args: &Args, binary: &Path) -> Result<()> {
    let (program, work) = (folder().join("release/bpfprof"), tempfile::tempdir()?);
    let mut record = std::process::Command::new(binary);
    record
        .args(["-q", "-o", "input.pb.gz", "--", &SERVICE.path(), "2"])
        .current_dir(&work)
        .read()?;
    let mut load = command("sh -c");
    load.arg("echo; while $0 report input.pb.gz --format svg > /dev/null; do :; done")
        .arg(&program);
    let load = Running::spawn(load.current_dir(&work));
    let title = format!("A {} MB debug build at 999 Hz", program.metadata()?.len() / 1_000_000);
    let scripts = [
        format!("{} -a -F 999 -- ./timer", binary.display()),
        tools::perf_script("-g -F 999", "--inline"),
    ];
    let seconds = |script| anyhow::Ok(tools::run(script, args.seconds)?.seconds_after);
    let pairs: Vec<_> = (0..args.rounds)
        .map(|_| Ok((seconds(&scripts[0])?, seconds(&scripts[1])?)))
        .collect::<Result<_>>()?;
    spread::heading(&title, "bpfprof", "perf");
    spread::row("end of sampling to graph, s", &pairs, Some(0.25));
    drop(load);
    Ok(())
}
