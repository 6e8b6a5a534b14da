use std::time::Duration;

use bpfprof_tests::programs::{ALPHA, CHURN, CROWD, DEEP};
use bpfprof_tests::recording::{binary, plain};
use bpfprof_tests::{Recorder, Running, record, scratch, succeed};
use rustix::process::Signal;

#[test]
fn a_signal_ends_the_recording_and_everything_is_written() {
    let target = Running::start(&ALPHA.path(), &["600"]);
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        let recorder = Recorder::start(&["-d", "1h", "-F", "499", "-p", &target.pid()]);
        std::thread::sleep(Duration::from_millis(500));
        recorder.signal(signal);
        let recorded = recorder.wait();
        recorded.folded.assert_mostly(0.9, &["main", "alpha_work"]);
        assert_eq!(recorded.view(&[]).text, recorded.folded.text);
    }
}

#[test]
fn every_sample_that_finds_no_room_is_counted() {
    let mut target = Running::start(&DEEP.path(), &["2.5", "1000"]);
    let options = ["-e", "cpu-clock", "-F", "999", "-p", &target.pid()];
    let [recorder, verbose] =
        [&[][..], &["-v"]].map(|verbosity| Recorder::start(&[verbosity, &options].concat()));
    verbose.signal(Signal::STOP);
    recorder.signal(Signal::STOP);
    target.wait();
    recorder.signal(Signal::CONT);
    verbose.signal(Signal::CONT);
    let recorded = recorder.wait();
    assert!(
        recorded.total("dropped") > 200 && recorded.warning("lost-samples").is_some(),
        "{}",
        recorded.messages
    );
    assert_eq!(recorded.samples(), recorded.total("sent"));
    assert_eq!(
        recorded.figure("lost_samples") as u64,
        recorded.total("dropped") + recorded.total("skipped")
    );
    assert!(
        verbose.wait().messages.contains("bpf: this CPU's ring is full"),
        "-v shows the program's log"
    );
}

#[test]
fn a_recording_with_no_samples_says_why_and_succeeds() {
    let sleeper = Running::start("sh", &["-c", "echo; read line"]);
    let recorded = record(&["-d", "300ms", "-p", &sleeper.pid()]);
    assert_eq!((recorded.samples(), recorded.folded.text.as_str()), (0, ""));
    assert!(
        recorded.warning("no-samples").is_some() && recorded.summary["complete_stacks"].is_null()
    );
    assert_eq!(recorded.view(&[]).total(), 0);
}

#[test]
fn progress_and_colour_show_only_on_a_terminal() {
    let (target, folder) = (Running::start(&ALPHA.path(), &["600"]), scratch());
    let line = format!("stty cols 100; {} -d 1 -p {}", binary().display(), target.pid());
    let in_terminal = |no_color| {
        let mut script = plain("script");
        succeed(
            script
                .args(["-qec", &line, "/dev/null"])
                .envs([("TERM", "xterm"), ("NO_COLOR", no_color)])
                .current_dir(&folder),
        )
    };
    let shown = in_terminal("");
    assert!(
        shown.contains("=>")
            && shown.contains("samples (Ctrl-C stops)")
            && shown.contains("\x1b[1mSampled"),
        "{shown}"
    );
    assert!(!in_terminal("1").contains("\x1b[1m"));
    let piped = record(&["-d", "300ms", "-p", &target.pid()]).messages;
    assert!(!piped.contains(['\x1b', '\r']) && piped.contains("alpha_work"), "{piped}");
}

#[test]
fn at_the_memory_limit_stacks_lose_outer_frames_and_totals_stay() {
    let target = Running::start(&CROWD.path(), &["stacks", "20"]);
    let recorded = bpfprof_tests::record(&[
        "-d",
        "1",
        "-F",
        "4999",
        "--memory-limit",
        "200K",
        "-p",
        &target.pid(),
    ]);
    assert!(
        recorded.warning("detail-merged").is_some_and(|message| message.contains("outer frames")),
        "{}",
        recorded.messages
    );
    assert_eq!(recorded.folded.total(), recorded.total("sent"));
    let folded = &recorded.folded;
    assert!(
        folded.share_under(&["work"]) > 0.9
            && folded.share_under(&["[truncated]", "work"]) > 0.3
            && folded.under(&["main", "work"]) > 100,
        "{folded}"
    );
}

#[test]
fn records_other_than_samples_that_find_no_room_are_counted() {
    let mut target =
        Running::start("sh", &["-c", "echo; read go; exec $0 threads 20000", &CHURN.path()]);
    let recorder = Recorder::start(&["--off-cpu", "-p", &target.pid()]);
    recorder.signal(Signal::STOP);
    target.release();
    target.wait();
    recorder.signal(Signal::CONT);
    let recorded = recorder.wait();
    assert!(
        recorded.total("lost_records") > 1000 && recorded.warning("lost-records").is_some(),
        "{}",
        recorded.messages
    );
}
