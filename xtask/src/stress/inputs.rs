//! Trials with stored profiles that are much larger than usual.

use std::time::{Duration, Instant};

use anyhow::Result;
use bpfprof_tests::recording::{binary, plain};
use bpfprof_tests::terminal::Terminal;
use bpfprof_tests::{bpfprof, pprof, scratch, text};

use super::Outcome;

pub fn expansion() -> Result<Outcome> {
    let (folder, mut holds, mut figures) = (scratch(), true, Vec::new());
    for name in pprof::write_bombs(folder.path()) {
        let (start, mut report) = (Instant::now(), plain("prlimit"));
        report.arg("--as=1073741824").arg(binary()).args(["report", name, "-o", "out.svg"]);
        let (output, seconds) =
            (report.current_dir(&folder).output()?, start.elapsed().as_secs_f64());
        holds &= output.status.code() == Some(1)
            && text(&output.stderr).contains("the limit of")
            && seconds < 1.0;
        figures.push(format!("{name} in {seconds:.2} s"));
    }
    Ok((holds, format!("refused under a cap of 1 GiB: {}", figures.join(", "))))
}

/// Times each key of `top`, from when it is sent until the screen has changed.
pub fn keys() -> Result<Outcome> {
    const ROUNDS: usize = 9;
    let folder = scratch();
    let line = |number: u64| {
        format!(
            "main;part{};group{};f{number} {}\n",
            number % 20,
            number % 1000,
            900 + number * 7919 % 200
        )
    };
    std::fs::write(folder.path().join("wide"), String::from_iter((0..50_000).map(line)))?;
    let mut top = Terminal::start(bpfprof(&["top", "wide"]).current_dir(&folder));
    top.expect(&["function", "f"]);
    // Each of these keys changes the screen, and together they come back to where they began.
    let keys = [
        "\x1b[6~", "\x1b[F", "o", "\r", "\x7f", "o", "/", "7", "\x7f", "\r", "3", "\r", "4", "j",
        "\x7f", "1",
    ];
    let mut times = keys.map(|_| Vec::new());
    for index in (0..ROUNDS).flat_map(|_| 0..keys.len()) {
        std::thread::sleep(Duration::from_millis(50));
        let (before, start) = (top.text(), Instant::now());
        top.press(keys[index]);
        while top.text() == before && start.elapsed() < Duration::from_secs(1) {
            std::thread::sleep(Duration::from_micros(200));
        }
        times[index].push(start.elapsed());
    }
    let medians = times.map(|mut times| *times.select_nth_unstable(ROUNDS / 2).1);
    let (slowest, key) = medians.into_iter().zip(keys).max().unwrap_or_default();
    let figures = format!(
        "the slowest of {} keys, {key:?}, takes {:.1} ms in the median",
        keys.len(),
        slowest.as_secs_f64() * 1e3
    );
    Ok((slowest < Duration::from_millis(16), figures))
}
