//! Trials of how the overhead grows with the load on the host, and with the length of the
//! recording.

use std::time::Instant;

use bpfprof_tests::programs::CROWD;
use bpfprof_tests::{Recorded, Recorder, Running, record};

use super::Outcome;

pub fn crowds() -> Outcome {
    let (mut holds, mut figures) = (true, Vec::new());
    for (what, count) in [("threads", 5000), ("processes", 2000), ("mappings", 50_000)] {
        let [none, tenth, all] = [0, count / 10, count].map(|count| {
            let crowd = Running::start(&CROWD.path(), &[what, &count.to_string()]);
            let start = Instant::now();
            let recorder = Recorder::start(&["-d", "1", "-F", "999"]);
            let seconds = start.elapsed().as_secs_f64();
            let own = recorder
                .wait()
                .view(&["--group-by", "pid"])
                .only(&[&format!("[pid {}]", crowd.pid())]);
            holds &= own.total() > 500 && own.share_under(&["_start", "main", "work"]) > 0.95;
            seconds
        });
        // The cost of a tenth of the load may be less than the noise in start-up time, so it has a
        // floor.
        holds &= all - none <= 12.0 * (tenth - none).max(0.02);
        figures.push(format!(
            "{what}: starts in {none:.2}, {tenth:.2} and {all:.2} s with none, a tenth and all"
        ));
    }
    (holds, figures.join("\n  "))
}

pub fn keep_last() -> Outcome {
    let target = Running::start(&CROWD.path(), &["stacks", "14"]);
    let start = |seconds| {
        Recorder::start(&["--keep-last", "30s", "-F", "999", "-d", seconds, "-p", &target.pid()])
    };
    let [short, long] = ["60", "600"].map(start).map(Recorder::wait);
    let (seconds, [early, late]) =
        (long.figure("duration_seconds"), [&short, &long].map(Recorded::mebibytes));
    (
        late <= 1.2 * early && (30.0..31.5).contains(&seconds),
        format!(
            "{early:.0} MiB after one minute and {late:.0} MiB after ten; the last {seconds:.1} s are written, with {} samples",
            long.samples()
        ),
    )
}

/// Records a program that has 2 to the power of `bits` distinct stacks.
fn of_stacks(bits: &str, options: &[&str]) -> Recorded {
    let target = Running::start(&CROWD.path(), &["stacks", bits]);
    record(&[&["-e", "cpu-clock", "-p", &target.pid()], options].concat())
}

/// Records several times. Returns the least memory in MiB, that recording's number of stacks, and
/// the ratio of the most memory to the least.
fn memory_of(recordings: usize, bits: &str, options: &[&str]) -> (f64, f64, f64) {
    let mut all = Vec::from_iter((0..recordings).map(|_| {
        let recorded = of_stacks(bits, options);
        (recorded.mebibytes(), recorded.folded.stacks().count() as f64)
    }));
    all.sort_by(|a, b| a.0.total_cmp(&b.0));
    (all[0].0, all[0].1, all[recordings - 1].0 / all[0].0)
}

pub fn memory() -> Outcome {
    let [short, long] =
        ["6", "60"].map(|seconds| memory_of(2, "8", &["-F", "999", "-d", seconds]).0);
    let [few, some, many] =
        ["4", "12", "16"].map(|bits| memory_of(5, bits, &["-F", "20000", "-d", "3"]));
    let [each_of_some, each_of_many] =
        [some, many].map(|(memory, stacks, _)| (memory - few.0) * 1024.0 / (stacks - few.1));
    let spread = few.2.max(some.2).max(many.2);
    let figures = format!(
        "{short:.0} MiB for 6 s and {long:.0} MiB for 60 s; {each_of_some:.1} KiB a stack for {} stacks and {each_of_many:.1} KiB for {}; like recordings differ by {spread:.2} times",
        some.1, many.1
    );
    (long <= 1.2 * short && each_of_many <= 1.2 * each_of_some && spread <= 1.2, figures)
}

pub fn limit() -> Outcome {
    let [free, limited] = ["256M", "4M"]
        .map(|limit| of_stacks("22", &["-F", "20000", "-d", "8", "--memory-limit", limit]));
    let (is_said, share) =
        (limited.warning("detail-merged").is_some(), limited.folded.share_under(&["work"]));
    let holds = is_said
        && limited.folded.total() == limited.total("sent")
        && (share - free.folded.share_under(&["work"])).abs() < 0.01;
    let figures = format!(
        "{:.0} MiB in all with a limit of 4M, and {:.0} MiB without; {} of {} samples kept",
        limited.mebibytes(),
        free.mebibytes(),
        limited.folded.total(),
        limited.total("sent")
    );
    (holds && limited.mebibytes() < free.mebibytes() / 2.0, figures)
}
