use bpfprof_tests::programs::{ALPHA, Go, Program, SYSCALLS};
use bpfprof_tests::{assert_refused, bpfprof, record};

const EVENTS: Program = Program::new("events", "events.c", "");

#[test]
fn page_faults_are_counted_where_they_happen() {
    let recorded = record(&["-e", "page-faults", "-c", "100", "--", &EVENTS.path()]);
    // Other processes' faults on the same CPU move the counter too.
    let samples = recorded.folded.along(&["main", "touch"]);
    assert!((190..=210).contains(&samples), "{}", recorded.folded);
    assert_eq!(recorded.figure("event_count"), recorded.samples() as f64 * 100.0);
}

#[test]
fn context_switches_are_counted_where_they_happen() {
    let recorded = record(&["-e", "context-switches", "-c", "1", "--", &EVENTS.path()]);
    let samples = recorded.folded.under(&["main", "nap", "do_nanosleep_[k]"]);
    assert!((950..=1050).contains(&samples), "{}", recorded.folded);
}

#[test]
fn an_event_sampled_by_frequency_is_weighted_by_its_periods() {
    let recorded = record(&["-e", "page-faults", "-F", "2000", "--", &EVENTS.path()]);
    assert_eq!(recorded.folded.total() as f64, recorded.figure("event_count"));
    assert!(recorded.folded.total() > recorded.samples(), "{}", recorded.summary);
}

#[test]
fn a_modifier_keeps_one_mode() {
    for (event, kept) in [("cpu-clock:u", "shares/user"), ("cpu-clock:k", "shares/kernel")] {
        let recorded = record(&["-e", event, "--", &SYSCALLS.path(), "0.5"]);
        assert!(
            recorded.summary["event"] == event && recorded.figure(kept) > 0.95,
            "{}",
            recorded.summary
        );
    }
}

#[test]
fn a_precise_event_stores_its_instruction_beside_the_stack() {
    let recorded = record(&["-e", "cpu-clock:p", "--", &SYSCALLS.path(), "0.5"]);
    assert!(
        recorded.folded.share_under(&["main", "ask_kernel", "do_syscall_64_[k]"]) > 0.3,
        "{}",
        recorded.folded
    );
    assert_eq!(recorded.folded.along(&["compute", "compute"]), 0);
    // The context markers of the event's callchain are not frames.
    for walker in ["-g", "--kernel-walker"] {
        let folded = record(&[walker, "-e", "cpu-clock:p", "--", &ALPHA.path(), "0.3"]).folded;
        let leaves = folded.weight_where(|frames| frames.ends_with(&["main", "alpha_work"]));
        assert!(folded.share(leaves) > 0.7 && folded.under(&["[unknown]_[k]"]) == 0, "{folded}");
    }
    let tags = bpfprof_tests::succeed(Go::Old.command().args([
        "tool",
        "pprof",
        "-tags",
        &recorded.profile(),
    ]));
    assert!(tags.contains("exact_address"), "{tags}");
}

#[test]
fn missing_counters_are_a_notice_by_default_and_an_error_when_asked_for() {
    let recorded = record(&["--", &ALPHA.path(), "0.1"]);
    let asked = bpfprof(&["-e", "cycles", "-d", "100ms", "-o", "/dev/null", "--format", "folded"])
        .output()
        .unwrap();
    if recorded.summary["event"] == "cycles" {
        assert!(asked.status.success() && recorded.warning("no-pmu").is_none());
    } else {
        assert!(
            recorded.warning("no-pmu").is_some()
                && recorded.messages.contains("note: no hardware counters")
        );
        assert_refused(&asked, 1, &["cannot sample cycles", "-e cpu-clock"]);
    }
}
