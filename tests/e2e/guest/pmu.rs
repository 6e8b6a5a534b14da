use bpfprof_tests::folded::assert_share;
use bpfprof_tests::programs::{ALPHA, NAPS, SYSCALLS};
use bpfprof_tests::record;

#[test]
#[ignore = "needs a PMU: runs in the arm64 guest"]
fn cycles_are_the_default_and_the_weights() {
    let recorded = record(&["--", &ALPHA.path(), "1"]);
    assert_eq!(recorded.summary["event"], "cycles");
    assert!(recorded.warning("no-pmu").is_none());
    assert_eq!(recorded.folded.total() as f64, recorded.figure("event_count"));
    assert!(recorded.folded.total() > recorded.samples() * 1000);
    recorded.folded.assert_mostly(0.7, &["main", "alpha_work"]);
}

#[test]
#[ignore = "needs a PMU: runs in the arm64 guest"]
fn cycles_in_a_system_call_stand_under_its_caller() {
    let recorded = record(&["-e", "cycles", "--", &SYSCALLS.path(), "1"]);
    let split = recorded.view(&["--split", "--interrupts", "hide"]).only(&["main"]);
    let calls = ["[kernel]", "syscalls", "main", "ask_kernel", "get_random_bytes_user_[k]"];
    assert!(split.share_under(&calls) > 0.2, "{split}");
    assert_eq!(split.under(&calls), split.under(&["get_random_bytes_user_[k]"]), "{split}");
    assert_eq!(split.only(&["[user]"]).text.matches("_[k]").count(), 0);
}

#[test]
#[ignore = "needs a PMU: runs in the arm64 guest"]
fn widths_follow_cycles_for_a_task_that_sleeps_and_wakes() {
    let recorded = record(&["-e", "cycles:u", "--", &NAPS.path(), "3"]);
    let own = recorded.folded.only(&["main"]);
    assert_share("bursts", own.share_under(&["bursts"]), 0.5, recorded.samples().min(1000));
}
