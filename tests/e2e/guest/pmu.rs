use bpfprof_tests::folded::assert_share;
use bpfprof_tests::programs::{ALPHA, COUNTER_HOG, KVM, NAPS, SYSCALLS};
use bpfprof_tests::{Running, record};

use super::Setting;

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
fn cycles_tell_how_many_cpus_were_used() {
    // An emulated CPU counts cycles even while it is idle, so only a busy one is sampled.
    let busy = [(); 2].map(|()| {
        Running::start("taskset", &["1", "sh", "-c", "echo; exec $0 600", &ALPHA.path()])
    });
    let used =
        record(&["-e", "cycles", "-d", "4", "-C", "0", "-p", &busy[0].pid()]).figure("cpus_used");
    assert!((0.3..0.65).contains(&used), "{used}");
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

#[test]
#[ignore = "needs a PMU: runs in the arm64 guest"]
fn an_event_that_takes_turns_on_the_counters_reports_what_it_missed() {
    let alone = record(&["-e", "cycles", "-F", "199", "--", &ALPHA.path(), "1"]);
    assert!(alone.warning("multiplexed").is_none() && alone.total("multiplexed") == 0);
    let _hog = Running::start(&COUNTER_HOG.path(), &[]);
    let shared = record(&["-e", "cycles", "-F", "199", "--", &ALPHA.path(), "2"]);
    // The CPU has 7 counters for 21 events.
    let missed = shared.total("multiplexed");
    assert_share("missed", missed as f64 / (missed + shared.total("runs")) as f64, 2.0 / 3.0, 100);
    assert!(
        shared.figure("lost_samples") >= missed as f64 && shared.warning("multiplexed").is_some()
    );
}

#[test]
#[ignore = "needs a PMU, and changes sysctls: runs in the arm64 guest"]
fn a_throttled_event_reports_what_it_missed() {
    // The kernel refuses a new limit while its throttle is off.
    let _throttle = Setting::sysctl("perf_cpu_time_max_percent", "99");
    let _limit = Setting::sysctl("perf_event_max_sample_rate", "250");
    // Either event is due 2,000 times a second on the emulated CPU, which runs at 1 GHz.
    for event in ["cycles", "cpu-clock"] {
        let recorded = record(&["-e", event, "-c", "500000", "--", &ALPHA.path(), "2"]);
        assert!(
            recorded.samples() < 2000 && recorded.total("throttled") > 1000,
            "{}",
            recorded.messages
        );
        assert!(recorded.figure("lost_samples") >= recorded.total("throttled") as f64);
        assert!(recorded.warning("skipped-samples").is_some());
    }
}

#[test]
#[ignore = "needs a PMU, and changes sysctls: runs in the arm64 guest"]
fn a_sample_rate_that_the_kernel_lowers_is_noticed() {
    // A sample may now take 100 ns, and an emulated one takes far longer.
    let _throttle = Setting::sysctl("perf_cpu_time_max_percent", "1");
    let _limit = Setting::sysctl("perf_event_max_sample_rate", "100000");
    let recorded = record(&["-e", "cycles", "--", &ALPHA.path(), "1"]);
    let warning =
        recorded.warning("sample-rate-lowered").unwrap_or_else(|| panic!("{}", recorded.messages));
    assert!(warning.contains("sudo sysctl kernel.perf_event_max_sample_rate=100000"), "{warning}");
}

#[test]
#[ignore = "needs a PMU: runs in the arm64 guest"]
fn arm64_says_that_it_has_no_precise_events() {
    let recorded = record(&["-e", "cycles:p", "--", &ALPHA.path(), "0.2"]);
    assert!(recorded.warning("not-precise").is_some() && recorded.summary["event"] == "cycles");
}

#[test]
#[ignore = "needs a PMU and KVM: runs in the arm64 guest"]
fn the_time_of_a_kvm_guest_is_shown_as_such() {
    for event in ["cycles", "cpu-clock"] {
        let recorded = record(&["-e", event, "-F", "199", "--", &KVM.path(), "1.5"]);
        let folded = &recorded.folded;
        folded.only(&["run_guest"]).assert_mostly(0.8, &["main", "run_guest", "ioctl", "[guest]"]);
        assert_eq!(folded.only(&["host_work"]).under(&["[guest]"]), 0);
        assert!(
            (recorded.figure("guest_share") - folded.share(folded.under(&["[guest]"]))).abs()
                < 1e-9
        );
    }
}
