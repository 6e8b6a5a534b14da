use std::time::Duration;

use bpfprof_tests::programs::{BLOCKS, NAPS, WAITS};
use bpfprof_tests::{Recorder, Running, bpfprof, record, succeed, workload};

#[test]
fn a_thread_counts_from_before_it_first_runs_until_the_end() {
    let mut running = Running::start(&BLOCKS.path(), &["stuck", "0"]);
    std::thread::sleep(Duration::from_millis(200));
    let recorder = Recorder::start(&["--off-cpu", "-p", &running.pid()]);
    running.release();
    std::thread::sleep(Duration::from_secs(1));
    let recorded = recorder.stop();
    let folded = recorded.view(&["--value", "off-cpu"]);
    let [reading, dozing, idle] = [&["main", "read"][..], &["main", "doze"], &["hold"]]
        .map(|calls| folded.under(calls) as f64 / 1e6);
    let duration = recorded.figure("duration_seconds");
    assert!(
        reading > 0.0
            && dozing > 0.7
            && reading + dozing <= duration
            && (idle - duration).abs() < 0.001,
        "{folded}"
    );
    assert!((recorded.figure("off_cpu/sleeping_seconds") - reading - dozing - idle).abs() < 0.1);
    assert!(!folded.text.contains("bpf_"), "{folded}");
}

#[test]
fn a_deadlock_is_two_threads_in_their_lock_calls() {
    let running = Running::start(&WAITS.path(), &["deadlock", "0"]);
    for unwind in ["auto", "fp"] {
        let recorded =
            record(&["--off-cpu", "--unwind", unwind, "-d", "0.3", "-p", &running.pid()]);
        let table = succeed(&mut bpfprof(&["report", &recorded.profile(), "--view", "waits"]));
        for thread in ["forwards", "backwards"] {
            let is_its_row = |line: &str| {
                line.starts_with(thread) && line.contains(&format!("pthread_mutex_lock < {thread}"))
            };
            assert!(table.lines().any(is_its_row), "{table}");
        }
        assert!(
            recorded.figure("off_cpu/complete_stacks") == 1.0
                && recorded.warning("no-samples").is_none()
        );
    }
}

#[test]
fn each_threads_time_adds_up_to_the_recording_and_a_lock_is_charged_to_its_holder() {
    let running = Running::start(&WAITS.path(), &["lock", "600"]);
    let recorded = record(&["--wakers", "-d", &workload(1.5, 4.0), "-p", &running.pid()]);
    let wall =
        recorded.view(&["--value", "wall", "--interrupts", "inline", "--group-by", "thread"]);
    let threads = std::collections::BTreeSet::from_iter(wall.stacks().map(|(frames, _)| frames[0]));
    assert_eq!(threads.len(), 3);
    for thread in threads {
        let share = wall.under(&[thread]) as f64 / 1e6 / recorded.figure("duration_seconds");
        assert!((share - 1.0).abs() < 0.02, "{share} for {thread}\n{wall}{}", recorded.messages);
    }
    let in_lock = recorded
        .view(&["--state", "sleeping", "--to", &workload(1.3, 3.5)])
        .only(&["take_briefly"]);
    assert!(in_lock.share_under(&["[woken by waits]", "main", "hold_for_long"]) > 0.9, "{in_lock}");
}

#[test]
fn an_uninterruptible_wait_stands_apart_from_a_sleep() {
    let running = Running::start(&WAITS.path(), &["states", "600"]);
    let recorded = record(&["--off-cpu", "-d", &workload(0.5, 2.0), "-t", &running.pid()]);
    let [apart, asleep] =
        ["uninterruptible", "sleeping"].map(|state| recorded.view(&["--state", state]));
    assert!(
        apart.share_under(&["main", "[uninterruptible]", "[sleeping]"]) == 1.0
            && apart.under(&["doze"]) == 0,
        "{apart}"
    );
    assert!(apart.total() > 100_000 && asleep.share_under(&["doze"]) > 0.5, "{apart}{asleep}");
    assert!(
        (recorded.figure("off_cpu/uninterruptible_seconds") - apart.total() as f64 / 1e6).abs()
            < 0.001
    );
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
