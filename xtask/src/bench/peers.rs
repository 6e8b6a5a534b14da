//! Runs every tool on every load, and checks bpfprof's ratios to the best peers against their
//! targets.

use std::path::Path;

use anyhow::Result;
use clap::ValueEnum;

use super::Args;
use super::cost::MEBIBYTE;
use super::loads::{Load, LoadKind};
use super::spread::{Spread, verdict};
use super::tools::{self, ALL, Tool, ToolRun};

/// A peer counts as unwinding equally well if its share of complete stacks is within this much of
/// ours.
const COMPLETE_TOLERANCE: f64 = 0.05;

type Measure = fn(&ToolRun) -> f64;
const CPU: Measure = |run| run.cost.cpu_seconds;
const IN_BPF: Measure = |run| run.cost.bpf_seconds;
const ALL_CPU: Measure = |run| run.cost.seconds();
const BEFORE: Measure = |run| run.seconds_before;
const AFTER: Measure = |run| run.seconds_after;
const MEMORY: Measure = |run| run.cost.peak_bytes as f64 / MEBIBYTE;
const COMPLETE: Measure = |run| run.complete;

/// Each tool's rounds, in the order of [`Tool`].
struct Results(Vec<Vec<ToolRun>>);

impl Results {
    /// Returns the median over a tool's rounds, or NaN if the tool did not run.
    fn median(&self, tool: Tool, measure: Measure) -> f64 {
        let rounds = &self.0[tool as usize];
        if rounds.is_empty() { f64::NAN } else { Spread::of(rounds.iter().map(measure)).median() }
    }

    fn judge(&self, what: &str, measure: Measure, ours: Tool, peers: &[Tool], target: f64) {
        let best = peers.iter().map(|peer| (self.median(*peer, measure), ALL[*peer as usize].1));
        match best.filter(|peer| peer.0.is_finite()).min_by(|a, b| a.0.total_cmp(&b.0)) {
            Some((theirs, name)) => {
                let [ratio, without_svg] =
                    [ours, Tool::OursWithoutSvg].map(|tool| self.median(tool, measure) / theirs);
                let aside = match ours {
                    Tool::Ours => format!(" ({without_svg:.2} without the SVG)"),
                    _ => String::new(),
                };
                let verdict = verdict(target, ratio <= target);
                println!("  {what}: {ratio:.2} of {name}'s{aside}{verdict}");
            }
            None => println!("  {what}: no peer to hold it against"),
        }
    }
}

pub fn compare(args: &Args, binary: &Path) -> Result<()> {
    let mut refusing = std::collections::BTreeSet::new();
    for &kind in if args.loads.is_empty() { LoadKind::value_variants() } else { &args.loads } {
        let _load = Load::start(kind)?;
        for hertz in [99, 999] {
            let mut results = Results(vec![Vec::new(); ALL.len()]);
            for _ in 0..args.rounds {
                for (tool, name) in ALL {
                    match tools::run(&tool.script(binary, hertz, args.seconds), args.seconds) {
                        Ok(outcome) => results.0[tool as usize].push(outcome),
                        Err(error) if (tool as usize) < Tool::Perf as usize => {
                            return Err(error);
                        }
                        Err(error) if refusing.insert(name) => {
                            println!("\nCANNOT RUN HERE: {name}: {error:#}")
                        }
                        Err(_) => {}
                    }
                }
            }
            let name = kind
                .to_possible_value()
                .map(|value| value.get_name().to_owned())
                .unwrap_or_default();
            println!("\n{name} at {hertz} Hz, for {} s", args.seconds);
            print(&results);
            judge(&results, kind, hertz);
        }
    }
    Ok(())
}

fn print(results: &Results) {
    println!(
        "  {:<20}{:>8}{:>8}{:>8}{:>8}{:>8}{:>9}",
        "", "CPU s", "BPF s", "start s", "end s", "MiB", "complete"
    );
    for (tool, name) in ALL.into_iter().filter(|(tool, _)| !results.0[*tool as usize].is_empty()) {
        let [cpu, bpf, before, after, memory, complete] =
            [CPU, IN_BPF, BEFORE, AFTER, MEMORY, COMPLETE]
                .map(|measure| results.median(tool, measure));
        let complete = complete * 100.0;
        println!("{}", format!("  {name:<20}{cpu:>8.3}{bpf:>8.3}{before:>8.2}{after:>8.2}{memory:>8.0}{complete:>8.0}%").replace("NaN", "  -"));
    }
}

fn judge(results: &Results, kind: LoadKind, hertz: u32) {
    let peers = Vec::from_iter(ALL[Tool::Perf as usize..].iter().map(|(tool, _)| *tool));
    // If no peer has as many complete stacks as bpfprof, the one that comes nearest sets the bar.
    let complete_shares = peers.iter().map(|peer| results.median(*peer, COMPLETE));
    let bar = complete_shares.fold(0.0, f64::max).min(results.median(Tool::Ours, COMPLETE))
        - COMPLETE_TOLERANCE;
    let is_as_complete =
        |peer: &Tool| results.median(*peer, COMPLETE) >= bar || kind == LoadKind::Idle;
    let perfs = [Tool::Perf, Tool::PerfDwarf];
    results.judge(
        "CPU, against the cheapest as complete",
        CPU,
        Tool::Ours,
        &Vec::from_iter(peers.iter().copied().filter(is_as_complete)),
        if (kind, hertz) == (LoadKind::Build, 99) { 0.33 } else { 0.5 },
    );
    results.judge("end to graph, against perf", AFTER, Tool::Ours, &perfs, 0.25);
    results.judge("end to graph, against all", AFTER, Tool::Ours, &peers, 1.0);
    results.judge("start", BEFORE, Tool::Ours, &perfs, 1.0);
    results.judge("memory with fp", MEMORY, Tool::OursByPointers, &[Tool::Perf], 1.0);
    results.judge("memory with auto", MEMORY, Tool::Ours, &[Tool::BeeDwarf], 0.5);
    if kind == LoadKind::BareService {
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
