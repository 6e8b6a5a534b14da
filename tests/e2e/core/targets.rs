use std::process::Command;

use bpfprof_tests::cgroup::Cgroup;
use bpfprof_tests::programs::{ALPHA, BETA, FAMILY, GAMMA};
use bpfprof_tests::{Folded, Recorder, Running, random_id, record, scratch, succeed};

/// Returns, for each function, whether it has samples.
fn seen<const N: usize>(folded: &Folded, functions: [&str; N]) -> [bool; N] {
    functions.map(|function| folded.under(&[function]) > 0)
}

const FAMILY_WORK: [&str; 4] = ["in_main", "in_thread", "in_child", "beta_work"];
const HOT_WORK: [&str; 3] = ["alpha_work", "beta_work", "gamma_work"];

#[test]
fn the_whole_machine_has_every_process_and_no_idle_loop() {
    let old = Running::start(&ALPHA.path(), &["600"]);
    let recorder = Recorder::start(&["-F", "499"]);
    let mut new = Running::start(&BETA.path(), &["0.5"]);
    new.wait();
    let recorded = recorder.stop();
    let by_pid = recorded.view(&["--group-by", "pid,process"]);
    for (process, calls) in [(&old, ["alpha", "alpha_work"]), (&new, ["beta", "beta_work"])] {
        assert!(
            by_pid.only(&[&format!("[pid {}]", process.pid())]).share_under(&calls) > 0.8,
            "{by_pid}"
        );
    }
    assert_eq!(recorded.folded.under(&["swapper"]), 0);
}

#[test]
fn a_pid_comes_with_its_threads_and_later_children() {
    let _bystander = Running::start(&BETA.path(), &["600"]);
    let mut family = Running::start(&FAMILY.path(), &["0.3"]);
    let recorder = Recorder::start(&["-F", "499", "--pid", &family.pid()]);
    family.release();
    let recorded = recorder.wait();
    assert_eq!(
        seen(&recorded.folded, FAMILY_WORK),
        [true, true, true, false],
        "{}",
        recorded.folded
    );
    assert_eq!(recorded.total("sent"), recorded.samples(), "the kernel does the filtering");
    recorded.assert_complete(0.9);
    let thread = format!("[thread helper {}]", family.first_line);
    assert!(recorded.view(&["--group-by", "process,thread"]).along(&["family", &thread]) > 0);
}

#[test]
fn a_tid_is_that_thread_alone() {
    let mut family = Running::start(&FAMILY.path(), &["0.3"]);
    let recorder = Recorder::start(&["-F", "499", "--tid", &family.first_line]);
    family.release();
    assert_eq!(seen(&recorder.wait().folded, FAMILY_WORK), [false, true, false, false]);
}

#[test]
fn a_name_is_whole_and_matches_later_processes() {
    let folder = scratch();
    let copy = |program: String, name: &str| {
        let path = folder.path().join(name).to_str().unwrap().to_owned();
        succeed(Command::new("cp").args([&program, &path]));
        path
    };
    // The second name is longer than a process name can be, so it can match only the executable.
    let (short, long) = (&random_id()[..8], &random_id()[..30]);
    let _old = Running::start(&copy(ALPHA.path(), short), &["600"]);
    let _near_miss = Running::start(&copy(GAMMA.path(), &format!("{short}x")), &["600"]);
    let recorder = Recorder::start(&["-F", "499", "--name", short, "--name", long]);
    Running::start(&copy(BETA.path(), long), &["0.3"]).wait();
    assert_eq!(seen(&recorder.stop().folded, HOT_WORK), [true, true, false]);
}

#[test]
fn different_options_must_all_match() {
    let (alpha, beta) =
        (Running::start(&ALPHA.path(), &["600"]), Running::start(&BETA.path(), &["600"]));
    let recorded =
        record(&["-d", "1", "-p", &format!("{},{}", alpha.pid(), beta.pid()), "--name", "beta"]);
    assert_eq!(seen(&recorded.folded, HOT_WORK), [false, true, false]);
}

#[test]
fn a_cpu_list_samples_only_those_cpus() {
    let pinned = |cpu, program: String| Running::start("taskset", &["-c", cpu, &program, "600"]);
    let (alpha, beta) = (pinned("0", ALPHA.path()), pinned("1", BETA.path()));
    let recorded = record(&["-d", "1", "--cpu", "1", "-p", &alpha.pid(), "-p", &beta.pid()]);
    assert_eq!(seen(&recorded.folded, HOT_WORK), [false, true, false]);
    let by_cpu = recorded.view(&["--group-by", "cpu"]);
    assert_eq!(by_cpu.share(by_cpu.under(&["[cpu 1]"])), 1.0);
}

#[test]
fn a_cgroup_comes_with_those_beneath_it_even_new_ones() {
    for parent in Cgroup::in_each_version(&random_id()[..12]) {
        let (wanted, sibling) = (parent.child("web"), parent.child("web2"));
        let _inside = Running::spawn(&mut wanted.command(&ALPHA.path(), &["600"]));
        let _outside = Running::spawn(&mut sibling.command(&GAMMA.path(), &["600"]));
        let recorder = Recorder::start(&["-F", "499", "--cgroup", wanted.path()]);
        let nested = wanted.child("later");
        Running::spawn(&mut nested.command(&BETA.path(), &["0.3"])).wait();
        assert_eq!(
            seen(&recorder.stop().folded, HOT_WORK),
            [true, true, false],
            "{}",
            wanted.path()
        );
    }
}
