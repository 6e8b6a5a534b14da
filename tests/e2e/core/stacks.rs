use bpfprof_tests::folded::assert_share;
use bpfprof_tests::programs::{ALPHA, DEEP, SHARES, SYSCALLS};
use bpfprof_tests::{record, workload};

#[test]
fn each_function_gets_its_share_under_its_caller() {
    let recorded = record(&["--", &SHARES.path(), "3"]);
    let own = recorded.folded.only(&["main"]);
    for (caller, function, share) in [
        ("request", "parse", 0.45),
        ("request", "query", 0.25),
        ("respond", "render", 0.20),
        ("respond", "flush", 0.10),
    ] {
        assert_share(
            function,
            own.share(own.along(&["main", caller, function])),
            share,
            recorded.samples(),
        );
    }
    recorded.assert_complete(0.95);
}

#[test]
fn the_sample_count_is_the_rate_times_the_cpu_time() {
    let recorded = record(&["-e", "cpu-clock", "-F", "499", "--", &ALPHA.path(), "3"]);
    let (kept, lost) = (recorded.samples() as f64, recorded.figure("lost_samples"));
    let expected = 499.0 * 3.0;
    assert!(kept < expected * 1.12 && kept + lost > expected * 0.9, "{kept} and {lost} lost");
    assert_eq!(recorded.folded.total(), recorded.samples());
    assert_eq!(recorded.figure("event_count"), kept * f64::from(1_000_000_000 / 499));
}

#[test]
fn system_calls_stand_in_the_kernel_tower_under_their_callers() {
    // An emulated PMU's late interrupts land where a system call starts or ends, and skew the split.
    let recorded = record(&["-e", "cpu-clock", "--", &SYSCALLS.path(), "2"]);
    let split = recorded.view(&["--split", "--interrupts", "hide"]).only(&["main"]);
    let samples = recorded.samples();
    assert_share(
        "kernel",
        split.share_under(&["[kernel]", "syscalls", "main", "ask_kernel"]),
        0.5,
        samples,
    );
    assert_share("compute", split.share_under(&["syscalls", "main", "compute"]), 0.5, samples);
    // The program reads its clock by a system call, which is slow in an emulator.
    assert!(split.only(&["compute"]).share_under(&["[user]"]) > 0.7, "{split}");
    assert_eq!(split.only(&["[user]"]).text.matches("_[k]").count(), 0);
    assert!(split.only(&["[kernel]"]).share_under(&["get_random_bytes_user_[k]"]) > 0.7, "{split}");

    assert!(!recorded.view(&["-U"]).text.contains("_[k]"));
    assert_eq!(recorded.view(&["-K"]).under(&["main"]), 0);
}

#[test]
fn a_deep_stack_comes_out_complete() {
    for (depth, unwind, at_least) in [(300, "auto", 0.98), (1000, "fp", 1.0)] {
        let recorded =
            record(&["-F", "99", "--unwind", unwind, "--", &DEEP.path(), "1", &depth.to_string()]);
        let calls = [vec!["main"], vec!["descend"; depth], vec!["bottom"]].concat();
        let own = recorded.folded.only(&["bottom"]);
        own.assert_mostly(at_least, &calls);
        assert!(
            own.under(&["[truncated]"]) == 0
                && own.share_under(&["[broken stack]"]) <= 1.0 - at_least
        );
    }
}

#[test]
fn a_stack_past_the_limit_keeps_its_inner_frames_and_says_so() {
    // The first snapshots of so large a stack may find no room in the ring.
    for (unwind, at_least, seconds) in [("auto", 0.9, workload(1.0, 6.0)), ("fp", 1.0, "1".into())]
    {
        let recorded =
            record(&["-F", "99", "--unwind", unwind, "--", &DEEP.path(), &seconds, "5000"]);
        let calls = [vec!["deep", "[truncated]"], vec!["descend"; 1023], vec!["bottom"]].concat();
        recorded.folded.only(&["bottom"]).assert_mostly(at_least, &calls);
        assert!(
            recorded.warning("truncated-stacks").is_some()
                && recorded.figure("complete_stacks") < 0.4
        );
    }
}

#[test]
fn the_kernels_walker_serves_where_ours_must_not_run() {
    let shallow = record(&["--kernel-walker", "--", &DEEP.path(), "0.5", "2"]);
    // The kernel's walker skips the caller of a function that is in its prologue.
    shallow.folded.only(&["bottom"]).assert_mostly(0.98, &["main", "descend", "descend", "bottom"]);
    assert_eq!(shallow.folded.under(&["[broken stack]", "bottom"]), 0, "{}", shallow.folded);
    let deep = record(&["--kernel-walker", "--", &DEEP.path(), "0.5", "300"]);
    deep.folded.only(&["bottom"]).assert_mostly(1.0, &["deep", "[truncated]", "descend"]);
}
