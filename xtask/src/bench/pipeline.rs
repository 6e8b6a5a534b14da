//! From the command to a flame graph: bpfprof against perf and inferno.

use std::path::Path;

use anyhow::Result;
use bpfprof_tests::Running;
use bpfprof_tests::programs::Program;

use super::cost::{self, Cost};
use super::{Args, spread};

pub const SERVICE: Program = Program::new("service", "service.c", "");

struct Outcome {
    cost: Cost,
    /// From the end of sampling to the flame graph.
    seconds_after: f64,
}

/// Each tool samples for as long as a command runs, which notes the time of its own end.
fn run(script: &str, seconds: u32) -> Result<Outcome> {
    let folder = tempfile::tempdir()?;
    let timer = format!("sh -c 'sleep {seconds}; date +%s%N > ended'");
    let (cost, done) = cost::measure(&script.replace("TIMER", &timer), folder.path())?;
    let ended: u64 = std::fs::read_to_string(folder.path().join("ended"))?.trim().parse()?;
    let done = done.duration_since(std::time::UNIX_EPOCH)?;
    Ok(Outcome {
        cost,
        seconds_after: (done - std::time::Duration::from_nanos(ended)).as_secs_f64(),
    })
}

/// The same job for both tools, on a load that is running.
pub struct Contest<'a> {
    pub title: String,
    /// The options of bpfprof, of `perf record` and of `perf script`.
    pub ours: &'a str,
    pub perf: &'a str,
    pub script: &'a str,
    /// The highest ratios wanted of CPU, of the time to the graph and of memory.
    pub targets: [Option<f64>; 3],
}

pub fn compare_once(args: &Args, binary: &Path, contest: &Contest) -> Result<()> {
    let ours = format!("{} -a {} -- TIMER", binary.display(), contest.ours);
    let perf = format!(
        "perf record -o perf.data -a {} -- TIMER; perf script -i perf.data {} | inferno-collapse-perf | inferno-flamegraph > flamegraph.svg",
        contest.perf, contest.script
    );
    let round = |_| Ok((run(&ours, args.seconds)?, run(&perf, args.seconds)?));
    let rounds: Vec<(Outcome, Outcome)> = (0..args.rounds).map(round).collect::<Result<_>>()?;
    let row = |measure, target, value: fn(&Outcome) -> f64| {
        spread::row(
            measure,
            &Vec::from_iter(rounds.iter().map(|it| (value(&it.0), value(&it.1)))),
            target,
        );
    };
    let [cpu, time, memory] = contest.targets;
    spread::heading(&format!("{}, for {} s", contest.title, args.seconds), "bpfprof", "perf");
    row("total CPU, s", cpu, |it| it.cost.cpu_seconds + it.cost.bpf_seconds);
    row("end of sampling to graph, s", time, |it| it.seconds_after);
    row("peak memory, MiB", memory, |it| it.cost.peak_bytes as f64 / f64::from(1 << 20));
    Ok(())
}

pub fn compare(args: &Args, binary: &Path) -> Result<()> {
    let cpus = std::thread::available_parallelism()?.get();
    let _load: Vec<Running> =
        (0..cpus).map(|_| Running::start(&SERVICE.path(), &["86400"])).collect();
    for hertz in [99, 999] {
        let (title, ours, perf) = (
            format!("{cpus} busy CPUs at {hertz} Hz"),
            &format!("-F {hertz}"),
            &format!("-g -F {hertz}"),
        );
        compare_once(
            args,
            binary,
            &Contest { title, ours, perf, script: "", targets: [Some(1.0), Some(0.5), None] },
        )?;
    }
    Ok(())
}

pub fn compare_without_frame_pointers(args: &Args, binary: &Path) -> Result<()> {
    let cpus = std::thread::available_parallelism()?.get();
    let service = Program::new("service-bare", "service.c", "-O2 -fomit-frame-pointer").path();
    let _load: Vec<Running> = (0..cpus).map(|_| Running::start(&service, &["86400"])).collect();
    for hertz in [99, 999] {
        let title = format!(
            "{cpus} CPUs busy without frame pointers at {hertz} Hz, against --call-graph dwarf"
        );
        let (ours, perf) = (
            &format!("-F {hertz} --no-inline -o flamegraph.svg"),
            &format!("--call-graph dwarf -F {hertz}"),
        );
        compare_once(
            args,
            binary,
            &Contest {
                title,
                ours,
                perf,
                script: "--no-inline",
                targets: [Some(0.33), None, Some(0.5)],
            },
        )?;
    }
    Ok(())
}
