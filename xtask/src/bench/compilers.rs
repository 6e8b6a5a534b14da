//! Measures how much faster real programs get when Go's compiler, clang and BOLT have our profiles of them.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};
use bpfprof_tests::programs::{Go, source};

use super::{Args, spread};
use crate::install;
use crate::shell::{CommandExt, cargo};

/// Each program is profiled on one input and timed on another.
const BUILD: &str = r#"bpfprof=$0 go=$1 zstd=$2 driver=$3; root=$($go env GOROOT)
    $go build -pgo=off -o gofmt cmd/gofmt
    $bpfprof -q -F 4999 -o go.pb.gz -- ./gofmt -l $root/src/runtime $root/src/net $root/src/crypto > /dev/null 2>&1 || true
    $go build -pgo=$PWD/go.pb.gz -o gofmt-pgo cmd/gofmt
    cat $root/src/runtime/*.go $root/src/net/http/*.go > training; cat $root/src/cmd/compile/internal/*/*.go > input
    build() { clang-22 -O2 -gline-tables-only -fdebug-info-for-profiling -Wl,--emit-relocs -I$zstd "$@" $driver $zstd/common/*.c $zstd/compress/*.c; }
    build -o zstd
    $bpfprof -q -F 9999 -o zstd.pb.gz -- ./zstd training 20 > /dev/null
    $bpfprof -q report zstd.pb.gz -o zstd.llvmprof -o zstd.fdata
    build -fprofile-sample-use=zstd.llvmprof -o zstd-pgo
    llvm-bolt-22 zstd -o zstd-bolt -data=zstd.fdata -reorder-blocks=ext-tsp -reorder-functions=hfsort -split-functions > /dev/null
    ln -s $root/src/cmd/compile/internal/ssa sources"#;

pub fn prepare() -> Result<()> {
    install::packages(&[("/usr/bin/clang-22", "clang-22"), ("/usr/bin/llvm-bolt-22", "bolt-22")])?;
    install::from_conda_forge("go", &[crate::test::NEW_GO], &[])
}

/// Returns the folder of zstd's library, which is in a crate that bpfprof depends on.
fn zstd_source() -> Result<String> {
    let metadata: serde_json::Value =
        serde_json::from_str(&cargo("metadata --format-version 1").read()?)?;
    let package = metadata["packages"]
        .as_array()
        .into_iter()
        .flatten()
        .find(|package| package["name"] == "zstd-sys");
    let manifest = package
        .and_then(|package| package["manifest_path"].as_str())
        .context("zstd-sys is not a dependency")?;
    Ok(manifest.replace("Cargo.toml", "zstd/lib"))
}

pub fn compare(args: &Args, binary: &Path) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut build = Command::new("sh");
    build
        .args(["-ec", BUILD])
        .arg(binary)
        .args([Go::New.path(), zstd_source()?])
        .arg(source("compress.c"));
    build.env("CGO_ENABLED", "0").env_remove("GOROOT").current_dir(&folder).run()?;
    let seconds = |program: &str, arguments: &[&str]| {
        let start = Instant::now();
        Command::new(folder.path().join(program))
            .args(arguments)
            .env("GOMAXPROCS", "1")
            .current_dir(&folder)
            .read()?;
        anyhow::Ok(start.elapsed().as_secs_f64())
    };
    spread::heading("The time of a program that was built with our profile", "with", "without");
    for (measure, [with, without], arguments) in [
        ("gofmt, by go build -pgo, s", ["gofmt-pgo", "gofmt"], ["-l", "sources/rewriteAMD64.go"]),
        ("zstd, by clang, s", ["zstd-pgo", "zstd"], ["input", "1"]),
        ("zstd, by BOLT, s", ["zstd-bolt", "zstd"], ["input", "1"]),
    ] {
        let pair = |_| Ok((seconds(with, &arguments)?, seconds(without, &arguments)?));
        spread::row(measure, &(0..10 * args.rounds).map(pair).collect::<Result<Vec<_>>>()?, None);
    }
    Ok(())
}
