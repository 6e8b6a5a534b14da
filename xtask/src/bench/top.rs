//! Measures how soon `top` shows a hot function, and its overhead.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;
use bpfprof_tests::Running;
use bpfprof_tests::programs::ALPHA;
use bpfprof_tests::terminal::Terminal;

use super::cost;
use super::spread::verdict;

pub fn run(binary: &Path) -> Result<()> {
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
    let percent = (after.seconds() - before.seconds()) / start.elapsed().as_secs_f64() * 100.0;
    println!("top takes {percent:.2}% of a core on a quiet machine{}", verdict(2.0, percent < 2.0));
    Ok(())
}
