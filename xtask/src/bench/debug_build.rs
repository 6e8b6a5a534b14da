//! The time to a flame graph with inlined frames, for a program with much DWARF: bpfprof itself.

use std::path::{Path, PathBuf};

use anyhow::Result;
use bpfprof_tests::Running;

use super::Args;
use super::pipeline::{self, Contest};
use crate::shell::{Run, cargo, command, target_dir};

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
        .args(["-q", "-o", "input.pb.gz", "--", &pipeline::SERVICE.path(), "2"])
        .current_dir(&work)
        .read()?;
    let mut load = command("sh -c");
    load.arg("echo; while $0 report input.pb.gz --format svg > /dev/null; do :; done")
        .arg(&program);
    let load = Running::spawn(load.current_dir(&work));
    let title = format!("A {} MB debug build at 999 Hz", program.metadata()?.len() / 1_000_000);
    let contest = Contest {
        title,
        ours: "-F 999",
        perf: "-g -F 999",
        script: "--inline",
        targets: [None, Some(0.25), None],
    };
    pipeline::compare_once(args, binary, &contest)?;
    drop(load);
    Ok(())
}
