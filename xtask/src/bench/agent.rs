//! Measures the agent's steady state on a machine that has a busy server in each of five languages, beside the
//! OpenTelemetry eBPF profiler. Both sample at once, and each exports over gRPC to a Collector of its own.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bpfprof_tests::agent::Agent;
use bpfprof_tests::otlp::{Collector, Sample};
use bpfprof_tests::{Running, scratch, within};
use serde_json::{Value, json};

use super::Args;
use super::cost::{self, MEBIBYTE};
use super::loads::Load;
use super::spread::{self, Spread, verdict};
use crate::servers;
use crate::shell::{CommandExt, command, target_dir};

const PEER_MODULE: &str = "go.opentelemetry.io/ebpf-profiler@v0.0.202640";
/// The agent's default rate and interval, which the peer is given too.
const PEER_OPTIONS: &str =
    "-samples-per-second 19 -reporter-interval 10s -send-error-frames -disable-tls";
const WARM_UP: Duration = Duration::from_secs(90);
const ROUND: Duration = Duration::from_secs(30);
/// The outermost frame that each profiler gives a stack which it could not finish.
const INCOMPLETE: [&str; 3] = ["[broken stack]", "[truncated]", "[abort-marker]"];

fn peer() -> PathBuf {
    target_dir().join("tools/bin/ebpf-profiler")
}

/// Builds the peer with one change. It would stop where it may not lift `RLIMIT_MEMLOCK`, as in most containers, though
/// kernels since 5.11 do not charge BPF maps to that limit. So it is made to ask for none.
pub fn build_peer() -> Result<()> {
    if peer().exists() {
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    let run = |words: &str| {
        let mut go = servers::go();
        go.args(words.split(' ')).current_dir(&folder);
        go
    };
    let module: Value = serde_json::from_str(&run("mod download -json").arg(PEER_MODULE).read()?)?;
    let source = module["Dir"].as_str().context("Go gave no folder for the module")?;
    command("cp -rT --no-preserve=mode").arg(source).arg(folder.path()).run()?;
    let unlimited =
        "package rlimit\nfunc MaximizeMemlock() (func(), error) { return func() {}, nil }\n";
    std::fs::write(folder.path().join("rlimit/rlimit.go"), unlimited)?;
    run("build -buildvcs=false -tags osusergo,netgo -o").arg(peer()).run()
}

/// Returns each process tree's share of the machine's CPU in percent, and its highest memory in MiB.
fn measure_round(roots: [u32; 2]) -> Result<[[f64; 2]; 2]> {
    let (before, start, mut bytes) = (roots.map(cost::so_far), Instant::now(), [0; 2]);
    let mut after = before;
    while start.elapsed() < ROUND {
        std::thread::sleep(Duration::from_secs(1));
        after = roots.map(cost::so_far);
        bytes = [0, 1].map(|tool| after[tool].peak_bytes.max(bytes[tool]));
    }
    let available =
        start.elapsed().as_secs_f64() * std::thread::available_parallelism()?.get() as f64;
    Ok([0, 1].map(|tool| {
        let seconds = after[tool].seconds() - before[tool].seconds();
        [100.0 * seconds / available, bytes[tool] as f64 / MEBIBYTE]
    }))
}

/// Returns the percentage of incomplete stacks among those that were exported after the warm-up.
fn percent_incomplete(collector: Collector, rounds: u32) -> Result<f64> {
    let requests = collector.finish();
    let intervals = (rounds * ROUND).as_secs() as usize / 10;
    let samples = || requests.iter().rev().take(intervals).flatten();
    let is_incomplete =
        |sample: &&Sample| INCOMPLETE.iter().any(|marker| sample.stack.starts_with(marker));
    let all: u64 = samples().map(|sample| sample.value).sum();
    ensure!(all > 0, "a profiler exported no samples");
    Ok(100.0 * samples().filter(is_incomplete).map(|sample| sample.value).sum::<u64>() as f64
        / all as f64)
}

pub fn compare(args: &Args, binary: &Path) -> Result<()> {
    let (_statistics, _load, folder) =
        (cost::enable_bpf_statistics()?, Load::of_every_runtime()?, scratch());
    let mut collectors = [(); 2].map(|()| Collector::new("grpc", json!({})));
    collectors.iter_mut().for_each(Collector::start);
    let mut ours = Command::new(binary);
    ours.env("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc").env_remove("DEBUGINFOD_URLS");
    let url = format!("http://{}", collectors[0].address);
    let ours = Agent::start(ours, &["--otlp", &url, "--spool-dir", &within(&folder, "spool")]);
    // The peer needs tracefs, which is mounted in a namespace for it alone.
    let script = format!(
        "mountpoint -q /sys/kernel/tracing || mount -t tracefs none /sys/kernel/tracing; echo; exec $0 {PEER_OPTIONS} -collection-agent $1 2> log"
    );
    let mut theirs = command("unshare --mount sh -ec");
    let mut theirs = Running::spawn(
        theirs.arg(script).arg(peer()).arg(&collectors[1].address).current_dir(&folder),
    );

    std::thread::sleep(WARM_UP);
    let roots = [ours.child.id(), theirs.child.id()];
    let rounds: Vec<_> = (0..args.rounds).map(|_| measure_round(roots)).collect::<Result<_>>()?;
    let log = std::fs::read_to_string(folder.path().join("log"))?;
    ensure!(theirs.child.try_wait()?.is_none(), "the OpenTelemetry profiler has ended:\n{log}");
    drop((ours, theirs));

    spread::heading("The agent's steady state, with five servers busy", "bpfprof", "OTel");
    let pairs = [0, 1].map(|figure| {
        Vec::from_iter(rounds.iter().map(|[ours, theirs]| (ours[figure], theirs[figure])))
    });
    spread::row("percent of the machine's CPU", &pairs[0], Some(0.33));
    spread::row("MiB", &pairs[1], Some(0.25));
    let [ours, theirs] = collectors.map(|collector| percent_incomplete(collector, args.rounds));
    spread::row("percent of stacks that are incomplete", &[(ours?, theirs?)], Some(1.0));
    for (pairs, unit, target) in [(&pairs[0], "% of the CPU", 0.1), (&pairs[1], " MiB", 50.0)] {
        let ours = Spread::of(pairs.iter().map(|pair| pair.0)).median();
        println!("  The agent takes {ours:.3}{unit}{}", verdict(target, ours <= target));
    }
    Ok(())
}
