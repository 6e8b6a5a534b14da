use bpfprof_tests::programs::{ALPHA, Go, Program, SYSCALLS};
use bpfprof_tests::{Recorder, Running, assert_refused, bpfprof, record};
use rustix::process::Signal;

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
        let folded =
            record(&[walker, "-e", "cpu-clock:p", "--", &ALPHA.path(), "0.3"]).folded.of_tasks();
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

#[test]
fn perfs_other_spellings_are_sampled() {
    let recorded = record(&["-e", "task-clock", "--", &ALPHA.path(), "0.2"]);
    recorded.folded.assert_mostly(0.9, &["alpha_work"]);
    // The second is page-faults, by its number.
    for event in ["minor-faults", "software/config=2/"] {
        let recorded = record(&["-e", event, "-c", "100", "--", &EVENTS.path()]);
        assert!(
            (180..=220).contains(&recorded.folded.along(&["main", "touch"])),
            "{}",
            recorded.folded
        );
    }
}

#[test]
fn pythons_calls_of_fsync_are_counted_exactly_and_no_mount_is_left() {
    // A process has only native frames in its first moments, so this one waits.
    let script = "import os, time\ntime.sleep(1)\ndef save(times):\n  for _ in range(times): os.fsync(file)\ndef often(): save(300)\ndef seldom(): save(100)\nfile = os.memfd_create('file')\noften(); seldom()";
    for event in ["syscalls:sys_enter_fsync", "uprobe:libc:fsync"] {
        let mounts =
            || std::fs::read_to_string("/proc/self/mountinfo").unwrap().matches("tracefs").count();
        let (before, recorder) =
            (mounts(), Recorder::start(&["-e", event, "--", "/usr/bin/python3", "-c", script]));
        assert_eq!(mounts(), before);
        let folded = recorder.wait().folded;
        let counts =
            ["often_[j]", "seldom_[j]"].map(|caller| folded.under(&[caller, "save_[j]", "fsync"]));
        assert_eq!(counts, [300, 100], "{event}\n{folded}");
    }
}

#[test]
fn a_tracepoint_in_the_kernel_has_both_stacks_and_a_period_thins_it() {
    let recorded = record(&["-e", "timer:hrtimer_start", "-c", "10", "--", &EVENTS.path()]);
    let samples = recorded.folded.under(&["main", "nap", "do_nanosleep_[k]"]);
    assert!((80..=120).contains(&samples), "{}", recorded.folded);
    assert_eq!(recorded.figure("event_count"), recorded.samples() as f64 * 10.0);
}

#[test]
fn a_function_is_found_by_its_demangled_name_and_may_throw() {
    let program = Program::new("objects", "objects.cpp", "-std=c++17").path();
    for (name, calls) in
        [("shop::Cart::add", 10), ("shop::Cart::add(int)", 7), ("_ZN4shop4Cart3addEPKc", 3)]
    {
        let folded = record(&["-e", &format!("uprobe:objects:{name}"), "--", &program]).folded;
        assert_eq!(folded.along(&["main", "shop::Cart::add"]), calls, "{name}");
    }
}

#[test]
fn a_misspelt_event_lists_the_nearest() {
    for (options, status, words) in [
        ("-e major-fault", 2, "major-faults"),
        ("-e syscalls:sys_enter_fsnc", 1, "nearest are syscalls:sys_enter_fsync"),
        ("-e shed:sched_switch", 1, "nearest are sched:sched_switch"),
        ("-e uprobe:libc:fsnc", 1, "nearest are fsync"),
        ("-e uprobe:libc:memset", 1, "IFUNC"),
        ("-e sofware/config=2/", 2, "nearest are software"),
        ("-e sched:sched_switch -F 99", 2, "-c N"),
    ] {
        let output = bpfprof(&["-d", "1", "-o", "-"]).args(options.split(' ')).output().unwrap();
        assert_refused(&output, status, &[words]);
    }
}

#[test]
fn an_event_that_outruns_us_is_counted_as_lost() {
    let copy = "echo; read line; exec dd if=/dev/zero of=/dev/null bs=1 count=200000 status=none";
    let mut running = Running::start("sh", &["-c", copy]);
    let recorder = Recorder::start(&["-e", "syscalls:sys_enter_write", "-p", &running.pid()]);
    recorder.signal(Signal::STOP);
    running.release();
    running.wait();
    recorder.signal(Signal::CONT);
    let recorded = recorder.wait();
    assert_eq!(recorded.figure("samples") + recorded.figure("lost_samples"), 200_000.0);
    assert!(
        recorded.warning("lost-samples").is_some_and(|message| message.contains("with -c ")),
        "{}",
        recorded.messages
    );
}
