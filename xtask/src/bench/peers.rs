//! Every tool on every load, and the targets that follow from that.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::ValueEnum;

use super::Args;
use super::cost::MEBIBYTE;
use super::loads::{Kind, Load};
use super::spread::{Spread, verdict};
use super::tools::{self, ALL, Outcome, Tool};

/// A peer's stacks count as equally whole if they are within this share of ours.
const AS_WHOLE: f64 = 0.05;

type Measure = fn(&Outcome) -> f64;
const CPU: Measure = |it| it.cost.cpu_seconds;
const IN_BPF: Measure = |it| it.cost.bpf_seconds;
const ALL_CPU: Measure = |it| it.cost.cpu_seconds + it.cost.bpf_seconds;
const BEFORE: Measure = |it| it.seconds_before;
const AFTER: Measure = |it| it.seconds_after;
const MEMORY: Measure = |it| it.cost.peak_bytes as f64 / MEBIBYTE;
const WHOLE: Measure = |it| it.whole;

/// Each tool's rounds, in the order of [`Tool`].
struct Results(Vec<Vec<Outcome>>);

impl Results {
    /// Not a number for a tool that did not run.
    fn median(&self, tool: Tool, measure: Measure) -> f64 {
        let rounds = &self.0[tool as usize];
        if rounds.is_empty() { f64::NAN } else { Spread::of(rounds.iter().map(measure)).median() }
    }

    fn judge(&self, what: &str, measure: Measure, ours: Tool, peers: &[Tool], target: f64) {
        let best = peers.iter().map(|peer| (self.median(*peer, measure), ALL[*peer as usize].1));
        match best.filter(|it| it.0.is_finite()).min_by(|a, b| a.0.total_cmp(&b.0)) {
            Some((theirs, name)) => {
                let ratio = self.median(ours, measure) / theirs;
                println!("  {what}: {ratio:.2} of {name}'s{}", verdict(target, ratio <= target));
            }
            None => println!("  {what}: no peer to hold it against"),
        }
    }
}

pub fn compare(args: &Args, binary: &Path) -> Result<()> {
    let mut refusing = std::collections::BTreeSet::new();
    for &kind in if args.loads.is_empty() { Kind::value_variants() } else { &args.loads } {
        let load = Load::start(kind)?;
        for hertz in [99, 999] {
            let (mut results, mut paces) = (Results(vec![Vec::new(); ALL.len()]), Vec::new());
            for _ in 0..args.rounds {
                let (progress, start) = (load.progress()?, Instant::now());
                std::thread::sleep(Duration::from_secs(args.seconds.into()));
                paces.push((load.progress()? - progress) / start.elapsed().as_secs_f64());
                for (tool, name) in ALL {
                    let script = tool.script(binary, hertz, args.seconds, &load);
                    match script.map(|it| tools::run(&it, args.seconds, &load)).transpose() {
                        Ok(outcome) => results.0[tool as usize].extend(outcome),
                        Err(error) if [Tool::Ours, Tool::OursByPointers].contains(&tool) => {
                            return Err(error);
                        }
                        Err(error) if refusing.insert(name) => {
                            println!("\nCANNOT RUN HERE: {name}: {error:#}")
                        }
                        Err(_) => {}
                    }
                }
            }
            let name =
                kind.to_possible_value().map(|it| it.get_name().to_owned()).unwrap_or_default();
            println!("\n{name} at {hertz} Hz, for {} s", args.seconds);
            print(&results, Spread::of(paces).median());
            judge(&results, kind);
        }
    }
    Ok(())
}

fn print(results: &Results, usual_pace: f64) {
    println!(
        "  {:<20}{:>8}{:>8}{:>8}{:>8}{:>8}{:>8}{:>8}",
        "", "CPU s", "BPF s", "start s", "end s", "MiB", "slowed", "whole"
    );
    for (tool, name) in ALL.into_iter().filter(|(tool, _)| !results.0[*tool as usize].is_empty()) {
        let [cpu, bpf, before, after, memory, pace, whole] =
            [CPU, IN_BPF, BEFORE, AFTER, MEMORY, |it| it.pace, WHOLE]
                .map(|it| results.median(tool, it));
        let [slowed, whole] = [1.0 - pace / usual_pace, whole].map(|it| it * 100.0);
        println!("{}", format!("  {name:<20}{cpu:>8.3}{bpf:>8.3}{before:>8.2}{after:>8.2}{memory:>8.0}{slowed:>7.0}%{whole:>7.0}%").replace("NaN", "  -"));
    }
}

fn judge(results: &Results, kind: Kind) {
    let peers = Vec::from_iter(ALL[2..].iter().map(|(tool, _)| *tool));
    // Where no peer's stacks are as whole as ours, the one that comes nearest sets the bar.
    let wholes = peers.iter().map(|peer| results.median(*peer, WHOLE));
    let bar = wholes.fold(0.0, f64::max).min(results.median(Tool::Ours, WHOLE)) - AS_WHOLE;
    let is_as_whole = |peer: &Tool| results.median(*peer, WHOLE) >= bar || kind == Kind::Idle;
    let perfs = [Tool::Perf, Tool::PerfDwarf];
    results.judge(
        "CPU, against the cheapest as whole",
        CPU,
        Tool::Ours,
        &Vec::from_iter(peers.iter().copied().filter(is_as_whole)),
        0.5,
    );
    results.judge("end to graph, against perf", AFTER, Tool::Ours, &perfs, 0.25);
    results.judge("end to graph, against all", AFTER, Tool::Ours, &peers, 1.0);
    results.judge("start", BEFORE, Tool::Ours, &perfs, 1.0);
    results.judge("memory with fp", MEMORY, Tool::OursByPointers, &[Tool::Perf], 1.0);
    results.judge("memory with auto", MEMORY, Tool::Ours, &[Tool::BeeDwarf], 0.5);
    if kind == Kind::BareService {
        results.judge(
            "all CPU without frame pointers",
            ALL_CPU,
            Tool::Ours,
            &[Tool::PerfDwarf],
            0.33,
        );
        results.judge("memory without frame pointers", MEMORY, Tool::Ours, &[Tool::PerfDwarf], 0.5);
    }
}
