//! Trials with programs that make mappings, files, threads and JIT symbols without end.

use std::time::Duration;

use bpfprof_tests::disk::SmallDisk;
use bpfprof_tests::programs::{CHURN, FIRST_PLUGIN, JIT};
use bpfprof_tests::{Recorded, Recorder, record, scratch};

use super::Outcome;

fn cores(recorded: &Recorded) -> f64 {
    recorded.figure("overhead/cpu_seconds") / recorded.figure("duration_seconds")
}

pub fn mappings() -> Outcome {
    let all = [("keep", "12"), ("unmap", "12"), ("unmap", "120")].map(|(mode, seconds)| {
        record(&["--memory-limit", "8M", "--", &CHURN.path(), mode, seconds])
    });
    let is_within = |recorded: &Recorded| {
        recorded.mebibytes() < 100.0
            && cores(recorded) < 0.1
            && recorded.total("dropped") == 0
            && recorded.warning("lost-mappings").is_none()
    };
    let [kept, short, long] = all.each_ref().map(|recorded| {
        format!("{:.0} MiB and {:.3} of a core", recorded.mebibytes(), cores(recorded))
    });
    let figures =
        format!("kept: {kept}; unmapped at once: {short}, and for ten times as long {long}");
    (all.iter().all(is_within) && all[2].mebibytes() <= 1.2 * all[1].mebibytes(), figures)
}

pub fn deleted() -> Outcome {
    let folder = scratch();
    let disk = SmallDisk::mount(folder.path(), "4m");
    let mut recorder = Recorder::start(&[
        "-U",
        "--",
        &CHURN.path(),
        "plugins",
        &FIRST_PLUGIN.path(),
        &disk.path,
        "30",
    ]);
    let mut most = 0;
    while recorder.child.try_wait().is_ok_and(|status| status.is_none()) {
        most = disk.used_bytes().max(most);
        std::thread::sleep(Duration::from_millis(10));
    }
    let recorded = recorder.wait();
    let symbolized = recorded.folded.only(&["call"]).share_under(&["first_work"]);
    let figures = format!(
        "at most {} KiB are held; {symbolized:.3} of the libraries' samples are symbolized; {:.0} MiB",
        most >> 10,
        recorded.mebibytes()
    );
    (most < 1 << 20 && symbolized > 0.95, figures)
}

pub fn threads() -> Outcome {
    let [few, many] = ["12000", "120000"].map(|count| {
        record(&["--off-cpu", "--memory-limit", "4M", "--", &CHURN.path(), "threads", count])
    });
    let complete = many.figure("complete_stacks");
    let figures = format!(
        "{:.0} MiB, against {:.0} MiB for a tenth of them, with a limit of 4M; {complete:.4} of stacks complete",
        many.mebibytes(),
        few.mebibytes()
    );
    (many.mebibytes() <= few.mebibytes() + 4.0 && complete > 0.995, figures)
}

pub fn big_map() -> Outcome {
    let script = "exec 3< $0; mount -t tmpfs none /tmp; cat <&3 > /tmp/jit; chmod +x /tmp/jit; exec /tmp/jit big 1";
    let recorded = record(&["-U", "--", "unshare", "--mount", "sh", "-ec", script, &JIT.path()]);
    let kept = recorded.folded.only(&["early"]).share_under(&["first_[j]"]);
    let wrong = recorded.folded.under(&["late", "first_[j]"]);
    let figures = format!(
        "{kept:.3} of the samples in its first function are symbolized, and {wrong} past the limit are wrong; {:.0} MiB",
        recorded.mebibytes()
    );
    (kept > 0.95 && wrong == 0 && recorded.mebibytes() < 256.0, figures)
}
