//! Measures the time from a `perf.data` file with copies of stacks to a flame graph.

use std::path::Path;
use std::time::SystemTime;

use anyhow::Result;

use super::loads::BARE_SERVICE;
use super::{Args, cost, spread};

pub fn compare(args: &Args, binary: &Path) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let seconds = |script: &str| {
        let start = SystemTime::now();
        // perf keeps its cache of builds in the home folder.
        let script = &format!("export HOME=$PWD; {script}");
        anyhow::Ok(cost::measure(script, folder.path())?.1.duration_since(start)?.as_secs_f64())
    };
    seconds(&format!(
        "perf record -q -e cpu-clock --call-graph dwarf -o perf.data {} {} > /dev/null",
        BARE_SERVICE.path(),
        args.seconds
    ))?;
    let megabytes = folder.path().join("perf.data").metadata()?.len() / 1_000_000;
    spread::heading(
        &format!("A perf.data of {megabytes} MB, with --call-graph dwarf, to an SVG"),
        "bpfprof",
        "perf",
    );
    for (measure, option, target) in
        [("time, s", "", Some(0.25)), ("time with --no-inline, s", "--no-inline", None)]
    {
        let ours = format!("{} report perf.data {option} -o out.svg", binary.display());
        let theirs = format!(
            "perf script -i perf.data {option} | inferno-collapse-perf | inferno-flamegraph > out.svg"
        );
        let pairs: Vec<_> = (0..args.rounds)
            .map(|_| Ok((seconds(&ours)?, seconds(&theirs)?)))
            .collect::<Result<_>>()?;
        spread::row(measure, &pairs, target);
    }
    Ok(())
}
