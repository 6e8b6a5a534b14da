use std::time::Duration;

use bpfprof_tests::programs::{BLOCKS, NAPS};
use bpfprof_tests::{Recorder, Running, record};

#[test]
fn a_thread_that_is_blocked_at_the_end_counts_and_one_that_always_was_does_not() {
    let mut running = Running::start(&BLOCKS.path(), &["stuck", "0"]);
    std::thread::sleep(Duration::from_millis(200));
    let recorder = Recorder::start(&["--off-cpu", "-p", &running.pid()]);
    running.release();
    std::thread::sleep(Duration::from_secs(1));
    let recorded = recorder.stop();
    let folded = recorded.view(&["--value", "off-cpu"]);
    let asleep = folded.under(&["main", "doze", "__schedule_[k]", "[sleeping]"]) as f64 / 1e6;
    assert!((0.7..=recorded.figure("duration_seconds")).contains(&asleep), "{folded}");
    assert!((recorded.figure("off_cpu/sleeping_seconds") - asleep).abs() < 0.1);
    assert!(folded.under(&["hold"]) == 0 && !folded.text.contains("bpf_"), "{folded}");
    assert!(recorded.messages.contains("slept throughout"));
}

#[test]
fn a_system_call_is_charged_to_the_code_that_made_it_and_not_to_what_follows() {
    for unwind in ["auto", "fp"] {
        let recorded = record(&["--off-cpu", "--unwind", unwind, "--", &NAPS.path(), "0.3"]);
        let folded = recorded.view(&["--value", "off-cpu"]);
        let asleep = folded.only(&["bursts", "[sleeping]"]);
        assert!(asleep.total() > 0, "{folded}{}", recorded.messages);
        assert_eq!(asleep.under(&["bursts", "call_kernel_[i]"]), asleep.total(), "{asleep}");
    }
}
