//! Measures the overhead of `top`, and how the agent bears an outage and twenty minutes of churn.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;
use bpfprof_tests::agent::{Agent, survive_outage};
use bpfprof_tests::container::{Bundle, Runtime};
use bpfprof_tests::programs::ALPHA;
use bpfprof_tests::pyroscope::Server;
use bpfprof_tests::terminal::Terminal;
use bpfprof_tests::{Running, random_id, scratch, within};

use super::cost;
use super::spread::verdict;

const SOAK_MINUTES: u64 = 20;

pub fn top(binary: &Path) -> Result<()> {
    let (busy, start) = (Running::start(&ALPHA.path(), &["600"]), Instant::now());
    let terminal = Terminal::start(Command::new(binary).arg("top"));
    let screen = terminal.expect(&["function", "alpha_work"]);
    let seconds = start.elapsed().as_secs_f64();
    let is_first = screen
        .split("function")
        .nth(1)
        .and_then(|rest| rest.lines().nth(1))
        .is_some_and(|line| line.contains("alpha_work"));
    println!(
        "\ntop shows the hot function after {seconds:.2} s{}",
        verdict(2.0, is_first && seconds <= 2.0)
    );
    drop(busy);

    let _statistics = cost::enable_bpf_statistics()?;
    std::thread::sleep(Duration::from_secs(2));
    let (before, start) = (cost::so_far(terminal.child.id()), Instant::now());
    std::thread::sleep(Duration::from_secs(20));
    let after = cost::so_far(terminal.child.id());
    let percent = (after.cpu_seconds + after.bpf_seconds - before.cpu_seconds - before.bpf_seconds)
        / start.elapsed().as_secs_f64()
        * 100.0;
    println!("top takes {percent:.2}% of a core on a quiet machine{}", verdict(2.0, percent < 2.0));
    Ok(())
}

pub fn soak(binary: &Path) -> Result<()> {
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
        "The agent, while new programs and containers come and go\n  minute  containers    MiB  descriptors"
    );
    let (start, mut containers, mut levels) = (Instant::now(), 0, Vec::new());
    for minute in 1..=SOAK_MINUTES {
        let mut readings = Vec::new();
        while start.elapsed().as_secs() < 60 * minute {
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
            std::thread::sleep(Duration::from_millis(300));
        }
        let [memory, descriptors] =
            [0, 1].map(|which| readings.iter().map(|reading| reading[which]).fold(0.0, f64::max));
        println!("  {minute:>6}  {containers:>10}  {memory:>5.1}  {descriptors:>11}");
        levels.push([memory, descriptors]);
    }
    for (which, name) in ["memory", "descriptors"].iter().enumerate() {
        let highest =
            |minutes: &[[f64; 2]]| minutes.iter().map(|minute| minute[which]).fold(0.0, f64::max);
        let ratio = highest(&levels[15..]) / highest(&levels[5..10]);
        println!(
            "  {name} in the last five minutes, over that in the second five: {ratio:.2}{}",
            verdict(1.1, ratio <= 1.1)
        );
    }
    print!("{}", agent.stop());
    Ok(())
}
