//! Trials with every runtime at once, and with every kind of probe on.

use std::time::{Duration, Instant};

use bpfprof_tests::managed::{RUNTIME_COUNT, start_runtime};
use bpfprof_tests::programs::CROWD;
use bpfprof_tests::{Recorded, Recorder, Running, record};

use super::Outcome;

const PROBES: [&str; 3] = ["--wakers", "--alloc", "--value=cpu"];
const MAX_MEBIBYTES: f64 = 400.0;

/// Returns how many runtimes were sampled, and the lowest share of one's samples that have a function of its language.
fn script_frames(recorded: &Recorded) -> (usize, f64) {
    let count = recorded.summary["runtimes"].as_array().map_or(0, Vec::len);
    let shares =
        (0..count).map(|index| recorded.figure(&format!("runtimes/{index}/script_frames")));
    (count, shares.fold(1.0, f64::min))
}

fn outcome(recorded: &Recorded, min_script_frames: f64, died: usize) -> Outcome {
    let ((runtimes, lowest), complete) =
        (script_frames(recorded), recorded.figure("complete_stacks"));
    let (lost, mebibytes) =
        (recorded.figure("lost_samples") / recorded.samples() as f64, recorded.mebibytes());
    let holds =
        runtimes == RUNTIME_COUNT && lowest >= min_script_frames && complete > 0.95 && lost < 0.01;
    let mut figures = format!(
        "{runtimes} runtimes, of which {died} died; {complete:.4} of {} stacks are complete, and {lost:.4} are lost; \
        at least {lowest:.3} of each runtime's have script frames; {mebibytes:.0} MiB",
        recorded.samples()
    );
    if !holds {
        figures += &format!("\n  warnings: {}", recorded.summary["warnings"]);
    }
    (holds && died == 0 && mebibytes < MAX_MEBIBYTES, figures)
}

fn has_died(runtime: &mut Running) -> bool {
    runtime.child.try_wait().is_ok_and(|status| status.is_some())
}

pub fn together() -> Outcome {
    let mut runtimes = Vec::from_iter((0..RUNTIME_COUNT).map(start_runtime));
    let pids = Vec::from_iter(runtimes.iter().map(Running::pid)).join(",");
    let recorded = record(&[&PROBES[..], &["-d", "30", "-F", "999", "-p", &pids]].concat());
    outcome(&recorded, 0.9, runtimes.iter_mut().map(has_died).filter(|died| *died).count())
}

/// The runtimes are children of this process, whose own samples count too. Much of a short life is a runtime's native start-up.
pub fn coming_and_going() -> Outcome {
    let recorder = Recorder::start(
        &[&PROBES[..], &["-F", "999", "-p", &std::process::id().to_string()]].concat(),
    );
    let (start, mut died) = (Instant::now(), 0);
    for index in
        (0..RUNTIME_COUNT).cycle().take_while(|_| start.elapsed() < Duration::from_secs(60))
    {
        let mut runtime = start_runtime(index);
        std::thread::sleep(Duration::from_secs(1));
        died += usize::from(has_died(&mut runtime));
    }
    outcome(&recorder.stop(), 0.5, died)
}

pub fn short_processes() -> Outcome {
    let recorded = record(&[&PROBES[..], &["--", &CROWD.path(), "spawn", "20"]].concat());
    let (complete, mebibytes) = (recorded.figure("complete_stacks"), recorded.mebibytes());
    let rate = 20_000.0 / recorded.figure("duration_seconds");
    let figures = format!(
        "{rate:.0} processes a second; {complete:.4} of stacks are complete; {mebibytes:.0} MiB"
    );
    (complete > 0.9 && mebibytes < MAX_MEBIBYTES, figures)
}
