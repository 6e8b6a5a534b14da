//! Builds a target of `fuzz` with coverage, and runs libFuzzer on it.

use anyhow::Result;

use crate::build::{self, Architecture};
use crate::shell::{CommandExt, cargo, target_dir};

const COVERAGE: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=3 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table";

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_parser = ["parsers", "snapshots"])]
    target: String,
    /// More options for libFuzzer, such as -max_total_time=600, or the file of a failure to run again
    #[arg(allow_hyphen_values = true)]
    options: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let folder = target_dir().join("fuzz");
    // The target is named so that build scripts get no coverage. The dev profile checks each overflow.
    let mut build = cargo("build --package bpfprof-fuzz --config profile.dev.opt-level=1 --bin");
    build.args([
        &args.target,
        "--target",
        &format!("{}-unknown-linux-gnu", Architecture::NATIVE.gnu()),
    ]);
    let fuzzer =
        build::executable(build.arg("--target-dir").arg(&folder).env("RUSTFLAGS", COVERAGE))?;
    let corpus = folder.join(&args.target);
    std::fs::create_dir_all(&corpus)?;
    // A snapshot with more than some thirty edits seldom gets far.
    let length = if args.target == "snapshots" { 256 } else { 4096 };
    let mut command = std::process::Command::new(fuzzer);
    command.args([
        "-timeout=10",
        "-malloc_limit_mb=128",
        "-len_control=0",
        &format!("-max_len={length}"),
    ]);
    command.arg(format!("-artifact_prefix={}/", folder.display())).args(&args.options);
    command.args(args.options.iter().all(|option| option.starts_with('-')).then_some(corpus)).run()
}
