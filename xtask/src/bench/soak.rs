//! Measures how the agent bears an outage, and twenty minutes in which programs, containers and runtimes come and go.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;
use bpfprof_tests::agent::{Agent, survive_outage};
use bpfprof_tests::container::{Bundle, Runtime};
use bpfprof_tests::managed::{RUNTIME_COUNT, start_runtime};
use bpfprof_tests::programs::ALPHA;
use bpfprof_tests::pyroscope::Server;
use bpfprof_tests::{random_id, scratch, within};

use super::cost;
use super::spread::verdict;

const SOAK_MINUTES: u64 = 20;

pub fn run(binary: &Path) -> Result<()> {
    println!(
        "\nAfter a minute's outage and a kill, all {} intervals arrived",
        survive_outage(binary, "10s", Duration::from_secs(60))
    );
    let (server, folder, runtime) = (Server::start(), scratch(), Runtime::default());
    let agent = Agent::start(
        Command::new(binary),
        &[
            "--push",
            &server.url,
            "--output-dir",
            &within(&folder, "kept"),
            "--runtime-root",
            runtime.root(),
        ],
    );
    println!(
        "The agent, while programs, containers and runtimes come and go\n  minute  containers    MiB  descriptors"
    );
    let (start, mut containers, mut levels) = (Instant::now(), 0, Vec::new());
    for minute in 1..=SOAK_MINUTES {
        let mut readings = Vec::new();
        while start.elapsed().as_secs() < 60 * minute {
            let _runtime = start_runtime(containers % RUNTIME_COUNT);
            // Each container has its own copy of the program, which is a new file for the agent to
            // hold open and to symbolize.
            let id = random_id();
            let bundle = Bundle::new(ALPHA, "0.1", &format!("docker-{id}.scope"));
            runtime.run_command(&id, &bundle).output()?;
            Command::new("sh")
                .args(["-c", "for n in 1 2 3 4 5; do $0 0.005; done"])
                .arg(bundle.root().join("app"))
                .output()?;
            containers += 1;
            readings.push([
                cost::so_far(agent.child.id()).peak_bytes as f64 / cost::MEBIBYTE,
                agent.metric("process_open_fds"),
            ]);
            std::thread::sleep(Duration::from_millis(700));
        }
        let [memory, descriptors] =
            [0, 1].map(|which| readings.iter().map(|reading| reading[which]).fold(0.0, f64::max));
        println!("  {minute:>6}  {containers:>10}  {memory:>5.1}  {descriptors:>11}");
        levels.push([memory, descriptors]);
    }
    for (which, (name, target)) in [("memory", 1.02), ("descriptors", 1.1)].into_iter().enumerate()
    {
        let highest =
            |minutes: &[[f64; 2]]| minutes.iter().map(|minute| minute[which]).fold(0.0, f64::max);
        let ratio = highest(&levels[15..]) / highest(&levels[5..10]);
        println!(
            "  {name} in the last five minutes, over that in the second five: {ratio:.3}{}",
            verdict(target, ratio <= target)
        );
    }
    print!("{}", agent.stop());
    Ok(())
}
