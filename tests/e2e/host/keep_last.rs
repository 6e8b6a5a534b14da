//! The flight recorder.

use bpfprof_tests::programs::{ALPHA, BETA};
use bpfprof_tests::{Recorder, Running, assert_refused, bpfprof, record};

#[test]
fn only_the_last_seconds_before_the_targets_death_are_written() {
    let script = "$0 0.7; sleep 2.5; $1 0.5";
    let options = ["--keep-last", "2s", "--off-cpu", "-F", "499", "--", "sh", "-c", script];
    let recorded = record(&[&options[..], &[&ALPHA.path(), &BETA.path()]].concat());
    let seconds = recorded.figure("duration_seconds");
    assert!((2.0..3.0).contains(&seconds), "{}", recorded.summary);
    let [early, late] = ["alpha_work", "beta_work"].map(|name| recorded.folded.under(&[name]));
    assert!(early == 0 && (210..290).contains(&late), "{}", recorded.folded);
    // The shell has waited all along, and only the window's part of that counts.
    let waited = recorded.view(&["--value", "off-cpu"]).under(&["sh"]) as f64 / 1e6;
    assert!((waited / seconds - 1.0).abs() < 0.05, "{waited} of {seconds} s");
}

#[test]
fn a_signal_or_a_command_beside_the_target_ends_it_too() {
    let target = Running::start(&ALPHA.path(), &["600"]);
    let options = ["--keep-last", "500ms", "-p", &target.pid()];
    let by_signal = Recorder::start(&options);
    let by_command = record(&[&options[..], &["--", "sleep", "2"]].concat());
    for recorded in [by_command, by_signal.stop()] {
        assert!((0.5..1.5).contains(&recorded.figure("duration_seconds")), "{}", recorded.summary);
        recorded.folded.assert_mostly(0.8, &["main", "alpha_work"]);
    }
    let refusal = bpfprof(&options).arg("--alloc").output().unwrap();
    assert_refused(&refusal, 2, &["--keep-last", "--alloc"]);
}
