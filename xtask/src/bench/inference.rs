//! Measures the inference of unwind rules: how often it is right, and what it adds to a recording.

use std::path::Path;

use anyhow::{Context, Result};
use bpfprof_tests::programs::Program;

use super::spread::{self, verdict};
use super::{Args, cost};
use crate::install;
use crate::shell::{CommandExt, cargo, command, target_dir};

const LIBRARIES: [&str; 5] = [
    "/usr/lib/x86_64-linux-gnu/libc.so.6",
    "/usr/lib/x86_64-linux-gnu/libstdc++.so.6",
    "/usr/lib/x86_64-linux-gnu/libcrypto.so.3",
    "/usr/aarch64-linux-gnu/lib/libc.so.6",
    "/usr/aarch64-linux-gnu/lib/libstdc++.so.6",
];

pub fn prepare() -> Result<()> {
    install::packages(&[
        ("/usr/bin/musl-gcc", "musl-tools"),
        (LIBRARIES[2], "libssl3"),
        (LIBRARIES[4], "libstdc++6-arm64-cross"),
    ])?;
    install::rustup("component", &["rustfmt"])?;
    cargo("build --release --package bpfprof-binary --example inference").run()?;
    // The benchmark runs as root, who may have no toolchain.
    let rustfmt = command("rustup which rustfmt").read()?;
    Ok(std::fs::copy(rustfmt.trim(), target_dir().join("rustfmt")).map(drop)?)
}

pub fn compare(args: &Args, binary: &Path) -> Result<()> {
    println!(
        "\nWith its tables hidden, the instructions of a file that get the true rule, and a wrong one"
    );
    let mut measure = std::process::Command::new(target_dir().join("release/examples/inference"));
    for line in measure.args(LIBRARIES).arg(target_dir().join("rustfmt")).read()?.lines() {
        let [count, right, wrong, path] =
            *Vec::from_iter(line.splitn(4, ' ')).first_chunk().context("a short line")?;
        let (right, wrong) = (100.0 * right.parse::<f64>()?, 100.0 * wrong.parse::<f64>()?);
        let verdicts = [verdict(99.0, right >= 99.0), verdict(0.1, wrong <= 0.1)];
        println!("  {path}: of {count}, {right:.2}%{} and {wrong:.3}%{}", verdicts[0], verdicts[1]);
    }

    let record = |name| {
        let program = Program::new(name, "frames.c", "-O2 -fomit-frame-pointer").path();
        let mut load = std::process::Command::new(program).args(["sort", "1000"]).spawn()?;
        let script = format!("{} -d {} -p {}", binary.display(), args.seconds, load.id());
        let measured = cost::measure(&script, tempfile::tempdir()?.path());
        load.kill().and_then(|()| load.wait())?;
        measured.map(|(cost, _)| [cost.seconds(), cost.peak_bytes as f64 / cost::MEBIBYTE])
    };
    let rounds: Vec<_> = (0..args.rounds)
        .map(|_| Ok([record("sorter-musl")?, record("sorter")?]))
        .collect::<Result<_>>()?;
    spread::heading("A recording of a program that sorts", "on musl", "on glibc");
    for (index, what) in ["CPU, BPF included, s", "peak memory, MiB"].into_iter().enumerate() {
        spread::row(
            what,
            &Vec::from_iter(rounds.iter().map(|[musl, glibc]| (musl[index], glibc[index]))),
            Some(1.3),
        );
    }
    Ok(())
}
