//! Measures how much the recording of waits slows two threads that do nothing but wake each other.

use std::path::Path;

use anyhow::Result;
use bpfprof_tests::programs::WAITS;

use super::{Args, spread};
use crate::shell::{CommandExt, command};

/// perf's records are thrown away, which favours it. It finds its tracepoints in a tracefs that only it can see.
const PERF: &str = "mount -t tracefs none /sys/kernel/tracing; perf record -q -g -e sched:sched_switch -e sched:sched_waking --no-bpf-event -B -N -o /dev/null";

/// Returns the nanoseconds of a round trip under a tool, which is a script that takes a command after `--`.
fn round_trip(args: &Args, tool: &str) -> Result<f64> {
    let script =
        format!("{tool} -- taskset -c 0 {} ping-pong {}", WAITS.path(), args.seconds.div_ceil(3));
    Ok(command("unshare --mount sh -ec").arg(script).read()?.trim().parse()?)
}

pub fn compare(args: &Args, binary: &Path) -> Result<()> {
    let ours = |binary: &Path, option| {
        format!("{} -q -F 99 {option} --format text -o /dev/null", binary.display())
    };
    let mut rows = vec![
        ("--wakers, and perf", ours(binary, "--wakers"), PERF.to_owned(), Some(0.5)),
        ("--off-cpu, and perf", ours(binary, "--off-cpu"), PERF.to_owned(), None),
    ];
    if let Some(earlier) = &args.against {
        rows.push((
            "--off-cpu, and the earlier build",
            ours(binary, "--off-cpu"),
            ours(earlier, "--off-cpu"),
            Some(1.0),
        ));
    }
    spread::heading("Time added to a round trip through two pipes, ns", "bpfprof", "peer");
    let mut alone = Vec::new();
    for (what, ours, peer, target) in rows {
        let round = |_| {
            let base = round_trip(args, "env")?;
            alone.push(base);
            Ok((round_trip(args, &ours)? - base, round_trip(args, &peer)? - base))
        };
        spread::row(what, &(0..args.rounds).map(round).collect::<Result<Vec<_>>>()?, target);
    }
    println!("  With no tool, a round trip takes {:.0} ns.", spread::Spread::of(alone).median());
    Ok(())
}
