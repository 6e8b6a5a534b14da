use bpfprof_tests::programs::CHURN;
use bpfprof_tests::{record, workload};

#[test]
fn a_sample_in_the_call_that_starts_a_thread_is_complete_in_both_threads() {
    let count = workload(20_000.0, 1500.0);
    let folded = record(&["-e", "cpu-clock", "--", &CHURN.path(), "threads", &count]).folded;
    let parent = folded.only(&["kernel_clone_[k]"]);
    assert!(parent.total() > 20, "{folded}");
    assert_eq!(parent.share_under(&["_start", "main"]), 1.0, "{parent}");
    // A new thread has not left the kernel yet, so its only user frame is the `clone` call.
    let is_new = |frames: &[&str]| frames.iter().any(|frame| frame.starts_with("ret_from_fork"));
    let user_frames =
        |frames: &[&str]| frames[1..].iter().filter(|frame| !frame.ends_with("_[k]")).count();
    assert_eq!(
        folded.weight_where(|frames| frames[0] == "churn"
            && is_new(frames)
            && user_frames(frames) > 1),
        0,
        "{folded}"
    );
    assert!(
        folded.share_under(&["[broken stack]"]) < 0.005,
        "{}",
        folded.only(&["[broken stack]"])
    );
}
