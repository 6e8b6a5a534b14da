//! Each tool, with its best settings for one job: sample the machine, and make a flame graph and
//! folded stacks. None of the peers shows inlined frames at these settings, so bpfprof does not either.

use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use bpfprof_tests::Folded;

use super::cost::{self, Overhead};

/// A stack counts as complete if it has one of these functions, since the tools differ in how much
/// start code they show.
const ROOTS: [&str; 8] = [
    "main",
    "__libc_start_main",
    "__libc_start_call_main",
    "_dl_start",
    "start_thread",
    "kthread",
    "do_idle",
    "_start",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Tool {
    Ours,
    OursByPointers,
    /// It writes only the folded stacks, which shows how much of each figure is inferno's.
    OursWithoutSvg,
    Perf,
    PerfDwarf,
    Bpftrace,
    Bee,
    BeeDwarf,
}

#[derive(Clone, Copy)]
pub struct ToolRun {
    pub cost: Overhead,
    /// The time from the tool's start until it samples, or NaN if that cannot be measured.
    pub seconds_before: f64,
    /// The time from the end of sampling until the flame graph is written.
    pub seconds_after: f64,
    pub complete: f64,
}

pub const ALL: [(Tool, &str); 8] = [
    (Tool::Ours, "bpfprof"),
    (Tool::OursByPointers, "bpfprof --unwind fp"),
    (Tool::OursWithoutSvg, "bpfprof, no SVG"),
    (Tool::Perf, "perf -g"),
    (Tool::PerfDwarf, "perf dwarf"),
    (Tool::Bpftrace, "bpftrace"),
    (Tool::Bee, "profile-bee"),
    (Tool::BeeDwarf, "profile-bee dwarf"),
];

/// The exit status is ignored because inferno fails when there are no samples, as on an idle
/// machine.
const TO_GRAPH: &str = "tee out.folded | { inferno-flamegraph > out.svg || true; }";
/// bpftrace prints `@[kernel stack, user stack, name]: count`, with a line for each frame.
const FOLD_BPFTRACE: &str = r#"awk '/^@/ {s = ""} /^    / {sub(/\+[0-9]+$/, "", $1); s = $1 ";" s} /\]: [0-9]+$/ {print s "x", $NF}'"#;

/// Without `--no-bpf-event` perf idles for most of a second at its end, and without `-B -N` it reads
/// its samples twice, for build ids that it does not need here.
pub fn perf_script(record: &str, script: &str) -> String {
    format!(
        "perf record --no-bpf-event -B -N -o perf.data -a {record} -- ./timer; perf script -i perf.data {script} | inferno-collapse-perf | {TO_GRAPH}"
    )
}

impl Tool {
    /// Returns the shell script that runs the tool.
    pub fn script(self, binary: &Path, hertz: u32, seconds: u32) -> String {
        let ours = |more| {
            format!(
                "{} -a -F {hertz} {more} --no-inline --interrupts inline -o out.folded -- ./timer",
                binary.display()
            )
        };
        // profile-bee needs tracefs, which is mounted in a namespace for it alone.
        let bee = |dwarf| {
            format!(
                "unshare --mount sh -c 'mount -t tracefs none /sys/kernel/tracing; exec probee -f {hertz} -t {seconds}000 --skip-idle --dwarf {dwarf} -o out.svg -o out.folded'"
            )
        };
        match self {
            Self::Ours => ours("-o out.svg"),
            Self::OursByPointers => ours("-o out.svg --unwind fp"),
            Self::OursWithoutSvg => ours(""),
            Self::Perf => perf_script(&format!("-g -F {hertz} -e cpu-clock:I"), "--no-inline"),
            Self::PerfDwarf => {
                perf_script(&format!("--call-graph dwarf -F {hertz} -e cpu-clock:I"), "--no-inline")
            }
            Self::Bpftrace => format!(
                "BPFTRACE_CACHE_USER_SYMBOLS=1 BPFTRACE_MAP_KEYS_MAX=65536 bpftrace -c '/bin/sh timer' -e 'profile:hz:{hertz} /pid/ {{ @[kstack, ustack, comm] = count() }}' | {FOLD_BPFTRACE} | {TO_GRAPH}"
            ),
            Self::Bee => bee(false),
            Self::BeeDwarf => bee(true),
        }
    }
}

/// Runs a tool's script. A tool that can run a command samples for as long as the command `timer`
/// runs, which writes down when it began and ended.
pub fn run(script: &str, seconds: u32) -> Result<ToolRun> {
    let folder = tempfile::tempdir()?;
    let timer = format!("#!/bin/sh\ndate +%s%N > began; sleep {seconds}; date +%s%N > ended\n");
    std::fs::write(folder.path().join("timer"), timer)?;
    std::fs::set_permissions(
        folder.path().join("timer"),
        std::os::unix::fs::PermissionsExt::from_mode(0o755),
    )?;
    let start = SystemTime::now();
    let (cost, done) = cost::measure(script, folder.path())?;
    let read = |name: &str| std::fs::read_to_string(folder.path().join(name)).ok();
    let time = |name| Some(UNIX_EPOCH + Duration::from_nanos(read(name)?.trim().parse().ok()?));
    let ended = time("ended").or(cost.last_run).context("the tool took no sample")?;
    let folded = Folded {
        text: read("out.folded")
            .unwrap_or_default()
            .lines()
            .filter(|line| line.contains(' '))
            .map(|line| format!("{line}\n"))
            .collect(),
    };
    let is_root = |frame: &&str| {
        ROOTS.contains(
            &frame
                .trim_end_matches("_[k]")
                .trim_end_matches("_k")
                .split('@')
                .next()
                .unwrap_or_default(),
        )
    };
    let complete = match folded.total() {
        // A tool may write no stacks, as on an idle machine.
        0 => f64::NAN,
        total => folded.weight_where(|frames| frames.iter().any(is_root)) as f64 / total as f64,
    };
    Ok(ToolRun {
        cost,
        seconds_before: time("began")
            .and_then(|began| began.duration_since(start).ok())
            .map_or(f64::NAN, |delay| delay.as_secs_f64()),
        seconds_after: done.duration_since(ended).unwrap_or_default().as_secs_f64(),
        complete,
    })
}
