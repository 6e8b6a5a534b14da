//! Measures `report` on large inputs.

use std::fmt::Write;
use std::path::Path;
use std::time::SystemTime;

use anyhow::Result;
use bpfprof_tests::browser;

use super::{Args, cost, spread};

/// Generates distinct stacks of 25 frames and about 500 bytes. As in a large service, they share
/// their outer frames and branch towards the leaves.
fn folded(stacks: u64) -> String {
    let mut text = String::new();
    for stack in 0..stacks {
        let path = stack.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        for depth in 0..25 {
            let choice = if depth < 3 { 0 } else { path >> (2 * depth) & 3 };
            let _ = write!(
                text,
                "{}service::layer{depth}::f{choice}",
                if depth == 0 { "" } else { ";" }
            );
        }
        let _ = writeln!(text, " {}", 1 + 1000 / (1 + stack % 1000));
    }
    text
}

pub fn compare(args: &Args, binary: &Path) -> Result<()> {
    let folder = tempfile::tempdir()?;
    for (name, stacks) in [("small", 20_000), ("page", 100_000), ("large", 200_000)] {
        std::fs::write(folder.path().join(name), folded(stacks))?;
    }
    let measure = |script: String| {
        let start = SystemTime::now();
        let (cost, end) = cost::measure(&script, folder.path())?;
        anyhow::Ok((
            end.duration_since(start)?.as_secs_f64(),
            cost.peak_bytes as f64 / cost::MEBIBYTE,
        ))
    };
    let ours = |name| measure(format!("{} report {name} -o out.svg", binary.display()));
    let round = |_| {
        Ok([ours("large")?, measure("inferno-flamegraph large > out.svg".into())?, ours("small")?])
    };
    let rounds: Vec<[(f64, f64); 3]> = (0..args.rounds).map(round).collect::<Result<_>>()?;
    let megabytes = folder.path().join("large").metadata()?.len() / 1_000_000;
    for (peer, name, targets) in
        [(1, "inferno", [Some(1.0), None]), (2, "a tenth", [Some(11.0); 2])]
    {
        spread::heading(&format!("{megabytes} MB of folded stacks to an SVG"), "bpfprof", name);
        spread::row(
            "time, s",
            &Vec::from_iter(rounds.iter().map(|round| (round[0].0, round[peer].0))),
            targets[0],
        );
        spread::row(
            "peak memory, MiB",
            &Vec::from_iter(rounds.iter().map(|round| (round[0].1, round[peer].1))),
            targets[1],
        );
    }

    measure(format!("{} report page -o page.html", binary.display()))?;
    let script = "const opened = performance.now(); let slowest = 0;
        for (let step = 0; step < 12; step++) {
            const start = performance.now(); zoomTo(childrenOf(view.zoomed)[0]); slowest = Math.max(slowest, performance.now() - start);
        }
        return [opened, slowest].map(Math.round);";
    let times = browser::evaluate(&folder.path().join("page.html"), "", script);
    println!(
        "\nA page of 100,000 stacks opens in {} ms (target 1000), and its slowest zoom takes {} ms",
        times[0], times[1]
    );
    Ok(())
}
