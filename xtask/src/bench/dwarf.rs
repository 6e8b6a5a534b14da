//! Measures our DWARF reader against blazesym's, which is the reason for having our own.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{Args, cost, spread};
use crate::shell::{CommandExt, cargo, command, target_dir};

/// The two readers, as examples of the binary crate, each with the features that it needs.
const READERS: [(&str, &str); 2] =
    [("symbolize", ""), ("symbolize_with_blazesym", "--features blazesym-dwarf")];

/// Builds the readers one at a time, because the peer's feature would change ours too.
pub fn build() -> Result<()> {
    for (name, features) in READERS {
        cargo(&format!("build --release --package bpfprof-binary --example {name} {features}"))
            .run()?;
    }
    Ok(())
}

pub fn compare(args: &Args) -> Result<()> {
    let libc = PathBuf::from(command("gcc -print-file-name=libc.so.6").read()?.trim());
    let symbols = command("nm --dynamic --defined-only").arg(&libc).read()?;
    let functions = Vec::from_iter(symbols.lines().filter(|line| line.contains(" T ")));
    // Every stack of a C program has this function, so every recording pays for it.
    let start_code = functions.iter().find(|line| line.contains(" __libc_start_main@"));
    let start_code = [*start_code.context("libc has no __libc_start_main")?];
    let spread_out = Vec::from_iter(functions.iter().copied().step_by(functions.len() / 50));
    for (title, functions) in [("One function", &start_code[..]), ("Fifty functions", &spread_out)]
    {
        let addresses = Vec::from_iter(functions.iter().filter_map(|line| line.split(' ').next()));
        let measure = |(name, _)| measure(name, &libc, &addresses);
        let rounds: Vec<[(f64, f64); 2]> = (0..args.rounds)
            .map(|_| Ok([measure(READERS[0])?, measure(READERS[1])?]))
            .collect::<Result<_>>()?;
        spread::heading(&format!("{title} of libc, with its debug file"), "bpfprof", "blazesym");
        let times = Vec::from_iter(rounds.iter().map(|[ours, peer]| (ours.0, peer.0)));
        spread::row("CPU, s", &times, Some(1.0));
        let memory = Vec::from_iter(rounds.iter().map(|[ours, peer]| (ours.1, peer.1)));
        spread::row("peak memory, MiB", &memory, Some(1.0));
    }
    Ok(())
}

/// Runs one reader, and returns its CPU seconds and its peak memory in MiB. It ends too soon for its
/// memory to be polled, so GNU time reports that.
fn measure(reader: &str, file: &Path, addresses: &[&str]) -> Result<(f64, f64)> {
    let (folder, reader) =
        (tempfile::tempdir()?, target_dir().join("release/examples").join(reader));
    let script = format!(
        "/usr/bin/time -f %M -o kilobytes {} {} {} > frames",
        reader.display(),
        file.display(),
        addresses.join(" ")
    );
    let (overhead, _) = cost::measure(&script, folder.path())?;
    let read = |name| std::fs::read_to_string(folder.path().join(name));
    let with_lines = read("frames")?.lines().filter(|frame| !frame.ends_with(" 0")).count();
    ensure!(with_lines >= addresses.len(), "{} did not read the DWARF", reader.display());
    Ok((overhead.cpu_seconds, read("kilobytes")?.trim().parse::<f64>()? / 1024.0))
}
