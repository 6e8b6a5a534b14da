//! `top`, in a pseudo-terminal.

use std::time::Duration;

use bpfprof_tests::container::{Bundle, Runtime};
use bpfprof_tests::programs::{ALPHA, BETA};
use bpfprof_tests::terminal::Terminal;
use bpfprof_tests::{Running, bpfprof, record, running, scratch, sh, succeed, wait_until};
use rustix::process::Signal;

const HEADER: &str = "function";

#[track_caller]
fn assert_ends_cleanly(mut terminal: Terminal) {
    assert!(terminal.child.wait().unwrap().success(), "{}", terminal.text());
    wait_until("the terminal is restored", || terminal.is_restored());
}

#[test]
fn the_hot_function_comes_first_and_each_key_does_its_part() {
    let (runtime, folder) = (Runtime::default(), scratch());
    let container = runtime.run_like_docker(BETA);
    let mut top = Terminal::start(
        bpfprof(&["top", "--container", &container.id, "--runtime-root", runtime.root()])
            .current_dir(&folder),
    );
    let screen = top.expect(&["user", "kernel", "softirq", "hardirq", HEADER, "beta_work"]);
    assert!(
        screen.split_once(HEADER).unwrap().1.lines().nth(1).unwrap().contains("beta_work")
            && !top.is_restored(),
        "{screen}"
    );
    for (keys, texts) in [
        ("\r", &["around beta_work", "caller main"][..]),
        ("\r", &["around main", "callee beta_work"]),
        ("2", &["container", &container.id[..12]]),
        ("5", &["thread", ") of app ("]),
        ("3", &["process", "app (", ") in "]),
        ("\r", &[HEADER, "beta_work", "only app ("]),
        ("4", &["|all", "|app", "|main", "|beta_work"]),
        ("jj\r", &["|app", "% app"]),
        ("1/_sta\r", &[HEADER, "_start", "/_sta"]),
        ("?", &["pause", "save"]),
        ("xp", &["paused"]),
        ("s", &["saved top-"]),
    ] {
        top.press(keys);
        top.expect(texts);
    }
    let paused = top.text();
    std::thread::sleep(Duration::from_millis(1300));
    assert!(top.text() == paused && !paused.contains("beta_work"), "{paused}");
    let saved = sh(
        &folder,
        "$0 report top-*.pb.gz",
        &[bpfprof_tests::recording::binary().to_str().unwrap()],
    );
    assert!(saved.lines().nth(3).unwrap().contains("beta_work"), "{saved}");

    top.press("\x7f");
    top.expect(&[HEADER, "beta_work"]);
    for (rows, columns) in [(2, 2), (3, 40), (50, 200)] {
        top.resize(rows, columns);
        std::thread::sleep(Duration::from_millis(100));
        top.expect(if rows > 2 { &["beta_work"] } else { &[] });
    }
    top.press("q");
    assert_ends_cleanly(top);
}

#[test]
fn a_stored_profile_opens_and_every_ending_restores_the_terminal() {
    let recorded = record(&["--", &ALPHA.path(), "0.2"]);
    for signal in
        [None, Some(Signal::TERM), Some(Signal::HUP), Some(Signal::INT), Some(Signal::QUIT)]
    {
        let mut top = Terminal::start(&mut bpfprof(&["top", &recorded.profile()]));
        top.expect(&["command alpha", "alpha_work"]);
        match signal {
            Some(signal) => running::signal(&top.child, signal),
            None => top.press("\x03"),
        }
        assert_ends_cleanly(top);
    }
    let target = Running::start(&ALPHA.path(), &["600"]);
    let top = Terminal::start(&mut bpfprof(&["top", "-p", &target.pid()]));
    top.expect(&["alpha_work"]);
    drop(target);
    assert_ends_cleanly(top);
}

#[test]
fn it_shows_the_cpus_used_and_the_time_lost_to_their_limit() {
    let runtime = Runtime::default();
    let mut limited = Bundle::new(ALPHA, "600", &bpfprof_tests::random_id()[..12]);
    limited.config["linux"]["resources"] =
        serde_json::json!({"cpu": {"quota": 20_000, "period": 100_000}});
    let _container = runtime.run("slow", limited);
    let target = ["--runtime-root", runtime.root(), "--container", "slow"];
    let text = succeed(bpfprof(&["top", "-d", "4", "-e", "cpu-clock", "-F", "499"]).args(target));
    let heading = text.lines().rfind(|line| line.contains(" CPUs, throttled for ")).expect(&text);
    let cpus: f64 =
        heading.split(" CPUs").next().unwrap().rsplit(' ').next().unwrap().parse().unwrap();
    assert!((0.1..0.3).contains(&cpus), "{heading}");
}

#[test]
fn without_a_terminal_it_prints_a_table_each_second() {
    let target = Running::start(&ALPHA.path(), &["600"]);
    let text = succeed(&mut bpfprof(&["top", "-d", "3", "-p", &target.pid()]));
    let firsts =
        Vec::from_iter(text.split("function\n").skip(1).map(|rest| rest.lines().next().unwrap()));
    assert!(
        firsts.len() >= 2
            && firsts.iter().all(|line| line.ends_with("alpha_work"))
            && !text.contains('\x1b'),
        "{text}"
    );
}

#[test]
fn a_long_table_scrolls_with_its_selection() {
    let folder = scratch();
    let lines = (0..50_000).map(|number| format!("main;f{number:05} {}\n", 100_000 - number));
    std::fs::write(folder.path().join("wide"), String::from_iter(lines)).unwrap();
    let mut top = Terminal::start(bpfprof(&["top", "wide"]).current_dir(&folder));
    top.expect(&["f00000", "f00001"]);
    top.press(&"j".repeat(500));
    assert!(!top.expect(&["f00499", "f00500"]).contains("f00501"));
    top.press("\r");
    top.expect(&["around f00500", "caller main"]);
    top.press("q");
    assert_ends_cleanly(top);
}
