//! Measures bpfprof beside a peer, on the same load in the same run, and prints ratios.

mod agent;
mod allocations;
mod compilers;
mod cost;
mod debug_build;
mod defaults;
mod diff_trial;
mod dwarf;
mod gate_trial;
mod inference;
mod jit_runtimes;
mod jvm;
mod loads;
mod peers;
mod perf_data;
mod reports;
mod scripts;
mod soak;
mod spread;
mod tools;
mod top;
mod waits;
mod walker;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::build::Architecture;
use crate::shell::{CommandExt, as_root, cargo, is_root, target_dir};
use crate::{build, install, servers, test, versions};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Benchmark {
    /// From the start to a flame graph, against every peer on every load
    Peers,
    /// The total overhead of a recording with the defaults, and what its summary says of that
    Defaults,
    /// The same recording on a cold page cache
    Cold,
    /// The agent's steady state with five servers busy, against the OpenTelemetry profiler
    Agent,
    /// The BPF program's time for a sample, against the kernel's walker and as on an old kernel
    Walker,
    /// A sample of Python against a native one, and a recording of Python against py-spy's
    Scripts,
    /// A sample of Java against a native one, and the memory that a large Java program takes
    Jvm,
    /// A sample of each of Node, .NET and Erlang against a native one
    JitRuntimes,
    /// How much --wakers and --off-cpu slow a pipe ping-pong, against perf
    Waits,
    /// How much --alloc slows Redis, beside heaptrack and bpftrace
    Allocations,
    /// A flame graph with inlined frames of a large debug build, against perf
    DebugBuild,
    /// Our DWARF reader, against blazesym's
    Dwarf,
    /// How often inferred unwind rules are right, and a recording on musl against one on glibc
    Inference,
    /// Large folded files against inferno, and a large HTML page in Chromium
    Reports,
    /// How often `diff` finds a real change, and how often one that is not there
    Diff,
    /// How often the manual's recipe for a gate is right
    Gate,
    /// From a perf.data file to a flame graph, against perf and inferno
    PerfData,
    /// How much faster programs get from Go's compiler, clang and BOLT with our profiles
    Compilers,
    /// How soon `top` shows a hot function, and what it costs
    Top,
    /// The agent through an outage and twenty minutes of churn; only when asked for
    Soak,
}

#[derive(clap::Args)]
pub struct Args {
    /// Run only these parts
    #[arg(long, value_delimiter = ',')]
    only: Vec<Benchmark>,
    /// Compare the peers only on these loads
    #[arg(long, value_delimiter = ',')]
    loads: Vec<loads::LoadKind>,
    /// Compare start-up and the time for a sample with this other build of bpfprof, and run no other
    /// part unless --only names it
    #[arg(long, value_name = "BINARY")]
    against: Option<PathBuf>,
    /// How often each tool runs; they alternate
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// How long each run samples
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Everything is built and installed: measure this binary
    #[arg(long, hide = true)]
    binary: Option<PathBuf>,
}

impl Args {
    fn wants(&self, part: Benchmark) -> bool {
        self.only.is_empty() && self.against.is_none() && part != Benchmark::Soak
            || self.only.contains(&part)
    }
}

pub fn run(args: &Args) -> Result<()> {
    let Some(binary) = &args.binary else { return prepare_and_run_as_root(args) };
    ensure!(is_root(), "the benchmark needs root");

    if let Some(earlier) = &args.against {
        walker::compare_with_earlier(args, binary, &std::path::absolute(earlier)?)?;
    }
    let mut parts = Benchmark::value_variants().iter().filter(|part| args.wants(**part));
    parts.try_for_each(|part| match part {
        Benchmark::Peers => peers::compare(args, binary),
        Benchmark::Defaults => defaults::total_overhead(args, binary),
        Benchmark::Cold => defaults::cold_start(args, binary),
        Benchmark::Agent => agent::compare(args, binary),
        Benchmark::Walker => walker::compare(args, binary),
        Benchmark::Scripts => scripts::compare(args, binary),
        Benchmark::Jvm => jvm::compare(args, binary),
        Benchmark::JitRuntimes => jit_runtimes::compare(args, binary),
        Benchmark::Waits => waits::compare(args, binary),
        Benchmark::Allocations => allocations::compare(args, binary),
        Benchmark::DebugBuild => debug_build::compare(args, binary),
        Benchmark::Dwarf => dwarf::compare(args),
        Benchmark::Inference => inference::compare(args, binary),
        Benchmark::Reports => reports::compare(args, binary),
        Benchmark::Diff => diff_trial::run(binary),
        Benchmark::Gate => gate_trial::run(binary),
        Benchmark::PerfData => perf_data::compare(args, binary),
        Benchmark::Compilers => compilers::compare(args, binary),
        Benchmark::Top => top::run(binary),
        Benchmark::Soak => soak::run(binary),
    })
}

fn prepare_and_run_as_root(args: &Args) -> Result<()> {
    install::packages(&[
        ("perf", "linux-perf"),
        ("gcc", "gcc"),
        ("runc", "runc"),
        ("chromium", "chromium"),
    ])?;
    let tools = target_dir().join("tools");
    if !tools.join("bin/inferno-flamegraph").exists() {
        cargo("install inferno --locked --version 0.12.8 --root").arg(&tools).run()?;
    }
    if args.wants(Benchmark::Peers) {
        install::packages(&[("bpftrace", "bpftrace"), ("redis-server", "redis-server")])?;
        if !tools.join("bin/probee").exists() {
            cargo("install profile-bee --locked --version 0.3.13 --no-default-features --features tui --root").arg(&tools).run()?;
        }
    }
    if args.wants(Benchmark::Agent) || args.wants(Benchmark::Soak) {
        test::install_for_host()?;
    }
    if args.wants(Benchmark::Agent) {
        versions::install_web_servers()?;
        servers::build_collector()?;
        agent::build_peer()?;
    }
    if args.wants(Benchmark::Allocations) {
        install::packages(&["bpftrace", "heaptrack", "redis-server"].map(|name| (name, name)))?;
    }
    if args.wants(Benchmark::Scripts) {
        install::packages(&[("/usr/bin/python3.11", "python3.11")])?;
        versions::install_spies()?;
    }
    if args.wants(Benchmark::Jvm) {
        install::packages(&[install::JDK])?;
        versions::install_jdks()?;
    }
    if args.wants(Benchmark::JitRuntimes) {
        install::packages(&[("/usr/bin/node", "nodejs"), install::ERLANG])?;
        versions::install_runtimes()?;
    }
    if args.wants(Benchmark::DebugBuild) {
        debug_build::build()?;
    }
    if args.wants(Benchmark::Dwarf) {
        install::packages(&[
            ("/usr/bin/time", "time"),
            ("/usr/share/doc/libc6-dbg/copyright", "libc6-dbg"),
        ])?;
        dwarf::build()?;
    }
    if args.wants(Benchmark::Compilers) {
        compilers::prepare()?;
    }
    if args.wants(Benchmark::Inference) {
        inference::prepare()?;
    }
    let path = format!("PATH={}:{}", tools.join("bin").display(), std::env::var("PATH")?);
    // xtask is sampled too while it measures the tools. In a debug build, it would be their largest
    // job.
    let watcher = build::executable(&mut cargo("build --release --package xtask"))?;
    let mut again = as_root(&[path], watcher);
    again
        .args(std::env::args_os().skip(1))
        .arg("--binary")
        .arg(build::statically(Architecture::NATIVE)?.binary)
        .run()
}
