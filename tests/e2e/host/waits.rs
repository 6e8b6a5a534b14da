//! Single waits, their wakers, and threads that never run.

use std::process::Command;

use bpfprof_tests::browser::evaluate;
use bpfprof_tests::container::{Bundle, Runtime};
use bpfprof_tests::java::{self, Jdk};
use bpfprof_tests::programs::{WAITS, source};
use bpfprof_tests::scripts::{PERL, PHP, PYTHON, RUBY};
use bpfprof_tests::terminal::Terminal;
use bpfprof_tests::{
    Folded, Recorded, Recorder, Running, assert_refused, bpfprof, record, succeed, wait_until,
    within,
};
use rustix::process::Signal;

fn table(recorded: &Recorded, options: &[&str]) -> String {
    let text = succeed(bpfprof(&["report", &recorded.profile()]).args(options));
    println!("{text}");
    text
}

/// Asserts that `holder` is the cause of nine tenths of the time for which the workers slept in `lock`, and that
/// those waits are listed.
#[track_caller]
fn assert_holder_is_named(
    running: &Running,
    lock: impl Fn(&str) -> bool,
    holder: &str,
) -> Recorded {
    let recorded = record(&["--wakers", "-d", "2", "-p", &running.pid()]);
    // A wait that has not ended has no waker, so the end is left out.
    let asleep = recorded.view(&["--state", "sleeping", "--to", "1.8"]);
    let parts = |frames: &[&str]| {
        let (own, waker) =
            frames.split_at(frames.iter().position(|frame| *frame == "[sleeping]").unwrap());
        (own.iter().any(|frame| lock(frame)), waker.iter().any(|frame| frame.contains(holder)))
    };
    let [all, caused] = [false, true].map(|only_caused| {
        asleep.weight_where(|frames| parts(frames).0 && (parts(frames).1 || !only_caused))
    });
    assert!(all > 400_000 && caused * 10 >= all * 9, "{caused} of {all}\n{asleep}");
    assert_whole_waits_are_listed(&recorded, holder);
    recorded
}

#[track_caller]
fn assert_whole_waits_are_listed(recorded: &Recorded, holder: &str) {
    let listed = table(
        recorded,
        &["--view", "waits", "--min-wait", "30ms", "--max-wait", "100ms", "-n", "100"],
    );
    let wakers = listed
        .lines()
        .filter(|line| line.trim_start().starts_with("woken by") && line.contains(holder));
    assert!(wakers.count() >= 12, "{listed}");
}

#[test]
fn the_holder_of_a_mutex_is_named() {
    let running = Running::start(&WAITS.path(), &["lock", "600"]);
    let recorded =
        assert_holder_is_named(&running, |frame| frame == "pthread_mutex_lock", "hold_for_long");
    assert!(
        recorded.folded.under(&[
            "doze",
            "[sleeping]",
            "[woken by interrupt]",
            "hrtimer_wakeup_[k]"
        ]) > 1_500_000
    );
    let functions = table(&recorded, &["--value", "off-cpu", "--state", "sleeping", "-n", "2"]);
    let names =
        Vec::from_iter(functions.lines().skip(3).map(|line| line.rsplit(' ').next().unwrap()));
    assert_eq!(names, ["clock_nanosleep", "pthread_mutex_lock"]);
    assert!(!functions.contains("microseconds"));
}

#[test]
fn the_holder_of_a_java_monitor_is_named_and_idle_and_deadlocked_threads_have_their_methods() {
    let java = Jdk::DEBIAN.home() + "/bin/java";
    let running = Running::start(&java, &["-XX:-UsePerfData", "-cp", java::built(), "Locks"]);
    let recorded = assert_holder_is_named(
        &running,
        |frame| frame.starts_with("Locks.takeBriefly"),
        "Locks.holdForLong",
    );
    assert!(
        java::plain(&recorded.folded).under(&[
            "JavaCalls::call_helper",
            "Locks.stayIdle",
            "Locks.pause"
        ]) >= 2_000_000,
        "{}",
        recorded.folded
    );
    let listed = table(&recorded, &["--view", "waits"]);
    let throughout = listed.split("Blocked throughout").nth(1).unwrap();
    // The deadlocked threads come before the JVM's idle ones.
    assert!(
        ["forwards", "backwards"].iter().all(|thread| {
            let mut first_rows = throughout.lines().skip(3).take(2);
            first_rows.any(|row| row.starts_with(thread) && row.contains("Locks.takeBoth"))
        }),
        "{listed}"
    );
    assert!(recorded.warning("idle-threads").unwrap().contains("--max-wait 1s"));
    let without = recorded.view(&["--max-wait", "1s"]);
    assert_eq!(java::plain(&without).under(&["Locks.stayIdle"]), 0);
}

/// A release is not seen while the waiter is queued for a CPU after a timeout, so other tests must not keep it from one.
fn contend_for_gil(arguments: &[&str]) -> Running {
    let mut python = Command::new("chrt");
    python.args(["--fifo", "1", "/usr/bin/python3.11"]).arg(source("managed/locks.py"));
    Running::spawn(python.args(arguments))
}

#[test]
fn the_ten_timeouts_of_a_wait_for_pythons_gil_count_as_one_wait() {
    let running = contend_for_gil(&[]);
    assert_whole_waits_are_listed(
        &record(&["--wakers", "-d", "2", "-p", &running.pid()]),
        "hold_for_long",
    );
}

#[test]
fn the_holder_of_pythons_gil_is_named_and_an_idle_thread_has_its_functions() {
    // On a virtual CPU that is paused, a timeout and a release that are close come together. This timeout is long before the release.
    let running = contend_for_gil(&["0.033"]);
    let recorded = assert_holder_is_named(
        &running,
        |frame| frame == "pthread_cond_timedwait",
        "hold_for_long",
    );
    assert!(
        recorded.folded.under(&[
            "start_thread",
            "stay_idle_[j]",
            "Event.wait_[j]",
            "Condition.wait_[j]"
        ]) >= 2_000_000,
        "{}",
        recorded.folded
    );
}

#[test]
fn a_script_that_never_runs_has_its_frames() {
    for (language, function) in [
        (&PYTHON, "nap_[j]"),
        (&RUBY, "Object#nap_[j]"),
        (&PERL, "main::nap_[j]"),
        (&PHP, "nap_[j]"),
    ] {
        let running = language.debian().start("nap");
        std::thread::sleep(std::time::Duration::from_millis(200));
        bpfprof_tests::running::signal(&running.child, Signal::STOP);
        let state = || std::fs::read_to_string(format!("/proc/{}/status", running.pid())).unwrap();
        wait_until("the script has stopped", || state().contains("(stopped)"));
        let recorded =
            record(&["--off-cpu", "--value", "off-cpu", "-d", "0.3", "-p", &running.pid()]);
        assert!(
            recorded.folded.under(&["__libc_start_main", function, "[sleeping]"]) >= 300_000,
            "{}",
            recorded.folded
        );
    }
}

#[test]
fn a_rare_long_wait_is_not_charged_to_a_caller_that_waits_often() {
    for interrupts_itself in [false, true] {
        let folder = bpfprof_tests::scratch();
        let mut command = bpfprof(&[]);
        command.envs(interrupts_itself.then_some(("BPFPROF_TEST_SELF_INTERRUPT", "1")));
        let script =
            format!("exec taskset -c 0 {} callers 1 > {}", WAITS.path(), within(&folder, "truth"));
        let recorded = Recorder::start_with(
            command,
            &["--off-cpu", "--value", "off-cpu", "--", "sh", "-c", &script],
        )
        .wait();
        let truth: f64 =
            std::fs::read_to_string(within(&folder, "truth")).unwrap().trim().parse().unwrap();
        let slow = recorded.folded.under(&["slow_caller"]) as f64 / 1e6;
        assert!(
            (slow / truth - 1.0).abs() < 0.02 && recorded.folded.under(&["fast_caller"]) > 0,
            "{slow} against {truth}\n{}",
            recorded.folded
        );
    }
}

#[test]
fn the_writer_to_a_socket_is_its_readers_waker_even_from_outside_the_target() {
    let reader = Running::start(&WAITS.path(), &["listen", "0"]);
    let _writer = Running::start(&WAITS.path(), &["write", &reader.first_line]);
    let recorded = record(&["--wakers", "--state", "sleeping", "-d", "1", "-p", &reader.pid()]);
    let share = recorded.folded.share_under(&[
        "main",
        "receive",
        "[sleeping]",
        "[woken by waits]",
        "main",
        "send_now_and_then",
    ]);
    assert!(share > 0.9 && recorded.folded.under(&["doze"]) == 0, "{}", recorded.folded);
}

#[test]
fn a_deadlock_in_a_container_that_has_never_been_sampled_is_found_by_its_name() {
    let runtime = Runtime::default();
    let mut bundle = Bundle::new(WAITS, "deadlock", &bpfprof_tests::random_id()[..12]);
    bundle.config["process"]["args"].as_array_mut().unwrap().push("0".into());
    let _container = runtime.run("stuck", bundle);
    let recorded = record(&[
        "--off-cpu",
        "--value",
        "off-cpu",
        "-d",
        "0.5",
        "--runtime-root",
        runtime.root(),
        "--container",
        "stuck",
    ]);
    assert_eq!(recorded.folded.under(&["[container stuck]"]), recorded.folded.total());
    assert!(
        recorded.folded.under(&["forwards", "pthread_mutex_lock"]) >= 500_000,
        "{}",
        recorded.folded
    );
}

#[test]
fn a_range_of_time_has_its_part_of_a_wait_and_the_page_agrees() {
    let running = Running::start(&WAITS.path(), &["lock", "600"]);
    let recorded = record(&["--wakers", "-d", "1", "-p", &running.pid()]);
    let main = |folded: Folded| folded.weight_where(|frames| frames[1] == "_start");
    let part = main(recorded.view(&["--value", "off-cpu", "--from", "0.31", "--to", "0.33"]));
    assert!((19_000..=20_010).contains(&part), "{part}");

    let (page, picture) =
        (within(&recorded.folder, "page.html"), within(&recorded.folder, "graph.svg"));
    succeed(&mut bpfprof(&[
        "report",
        &recorded.profile(),
        "--value",
        "off-cpu",
        "-o",
        &page,
        "-o",
        &picture,
    ]));
    let script = "const lines = {};
        for (const { frames, weight } of view.root.stacks) {
            const line = frames.map(foldedOf).join(';');
            lines[line] = (lines[line] ?? 0) + weight;
        }
        const costs = costsOf(view.root.stacks).sort((a, b) => b.self - a.self).slice(0, 2);
        return [lines, costs.map((cost) => nameOf(cost.key)),
            currentLanes().find((lane) => lane.name === 'waiting').all.filter(Boolean).length, describeNode(view.root)[1]];";
    let shown = evaluate(page.as_ref(), "", script);
    let folded = recorded.view(&["--value", "off-cpu"]);
    assert_eq!(
        shown[0],
        serde_json::Value::from_iter(
            folded.stacks().map(|(frames, weight)| (frames.join(";"), weight))
        )
    );
    let functions = table(&recorded, &["--value", "off-cpu", "-n", "2"]);
    assert_eq!(
        shown[1],
        serde_json::Value::from_iter(
            functions.lines().skip(3).map(|line| line.rsplit(' ').next().unwrap())
        )
    );
    assert!(
        shown[2].as_u64() >= Some(10) && shown[3].as_str().unwrap().contains(" s, "),
        "{shown}"
    );
    let picture = std::fs::read_to_string(picture).unwrap();
    assert!(picture.contains("ms, ") && !picture.contains("microseconds"));
}

#[test]
fn top_shows_a_deadlock_in_every_interval_and_switches_to_the_cpu() {
    let running = Running::start(&WAITS.path(), &["deadlock", "0"]);
    let tables = succeed(&mut bpfprof(&[
        "top",
        "--off-cpu",
        "--window",
        "1",
        "-d",
        "2.8",
        "-p",
        &running.pid(),
    ]));
    assert_eq!(
        tables.lines().filter(|line| line.contains("66.7%   66.7%  pthread_mutex_lock")).count(),
        3,
        "{tables}"
    );
    let mut top = Terminal::start(&mut bpfprof(&["top", "--off-cpu", "-p", &running.pid()]));
    top.expect(&["off the CPU", "uninterruptible", "pthread_mutex_lock"]);
    top.press("w");
    top.expect(&["0 samples", "softirq"]);
}

#[test]
fn an_option_about_waits_that_cannot_work_is_refused() {
    let (old, plain) = (source("../format-1/off-cpu.pb.gz"), source("../format-1/plain.pb.gz"));
    for (profile, options, status, words) in [
        (&plain, "--view waits", 2, "--off-cpu"),
        (&plain, "--state runnable", 2, "--off-cpu"),
        (&old, "--min-wait 1ms", 1, "record it again"),
        (&old, "--min-wait 1ms --value cpu", 2, "leave out --value"),
        (&old, "--min-wait 2s --max-wait 1s", 2, "swap"),
        (&old, "--view waits --format svg", 2, "text or Markdown"),
    ] {
        assert_refused(
            &bpfprof(&["report"]).arg(profile).args(options.split(' ')).output().unwrap(),
            status,
            &[words],
        );
    }
}
