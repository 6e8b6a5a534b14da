//! Low resource limits, time namespaces, and panics in bpfprof's own threads.

use bpfprof_tests::agent::{Agent, kept};
use bpfprof_tests::programs::ALPHA;
use bpfprof_tests::recording::{binary, plain};
use bpfprof_tests::{Recorder, Running, bpfprof, scratch, sh, text, within};

/// Asserts that at each value of a limit, a recording is either symbolized or says which limit it
/// met. Both outcomes must occur.
fn assert_limit_is_named(
    wrapper: impl Fn(u32) -> String,
    limits: impl Iterator<Item = u32>,
    name: &str,
) {
    let (target, folder) = (Running::start(&ALPHA.path(), &["600"]), scratch());
    sh(&folder, "cp $0 bpfprof", &[binary().to_str().unwrap()]);
    let has_names = |limit| {
        let line = format!("{} ./bpfprof -d 200ms -F 499 -p {} -o -", wrapper(limit), target.pid());
        let output = plain("sh").args(["-c", &line]).current_dir(&folder).output().unwrap();
        let (messages, has_names) =
            (text(&output.stderr), text(&output.stdout).contains("main;alpha_work"));
        assert!(
            [Some(0), Some(1)].contains(&output.status.code()) && !messages.contains("panicked"),
            "{limit}: {messages}"
        );
        assert!(has_names || messages.contains(name), "{limit}: {messages}");
        assert!(
            !messages.contains("damaged") && !messages.contains("could not be found"),
            "{limit}: {messages}"
        );
        has_names
    };
    let outcomes = Vec::from_iter(limits.map(has_names));
    assert_eq!((outcomes.first(), outcomes.last()), (Some(&false), Some(&true)));
}

#[test]
fn a_low_limit_on_open_files_is_named() {
    let cpus = std::thread::available_parallelism().unwrap().get() as u32;
    let wrapper = |limit| format!("prlimit --nofile={limit} setpriv --bounding-set=-sys_resource");
    assert_limit_is_named(
        wrapper,
        [6, 20].into_iter().chain((74..110).step_by(2)).chain([100 + 8 * cpus]),
        "ulimit -n",
    );
}

#[test]
fn a_low_limit_on_processes_is_named() {
    // The limit does not apply to root, so the test uses a user id that nothing else runs as.
    let (user, set) =
        (3_000_000 + std::process::id(), "+bpf,+perfmon,+sys_ptrace,+dac_read_search");
    let wrapper = |limit| {
        format!(
            "setpriv --reuid={user} --regid={user} --clear-groups --inh-caps={set} --ambient-caps={set} prlimit --nproc={limit}"
        )
    };
    assert_limit_is_named(wrapper, (1..10).chain([200]), "ulimit -u");
}

#[test]
fn in_a_time_namespace_each_sample_is_in_its_own_slice() {
    let target = Running::start(&ALPHA.path(), &["600"]);
    for offset in ["100000", "-20"] {
        let mut command = plain("unshare");
        command.args(["--time", "--fork", &format!("--monotonic={offset}")]).arg(binary());
        let recorded =
            Recorder::start_with(command, &["-d", "2", "-F", "499", "-p", &target.pid()]).wait();
        let [first, second] =
            ["--to", "--from"].map(|option| recorded.view(&[option, "1s"]).total());
        assert!(
            first.min(second) > recorded.samples() / 5
                && recorded.view(&["--from", "2.5s"]).total() == 0,
            "{first} {second}"
        );
    }
}

#[test]
fn a_panic_on_any_thread_ends_a_recording_which_is_stored() {
    let target = Running::start(&ALPHA.path(), &["600"]);
    for thread in ["symbols", "unwind"] {
        let mut command = bpfprof(&[]);
        command.env("BPFPROF_TEST_PANIC", thread);
        let recorded =
            Recorder::start_with(command, &["-F", "499", "-p", &target.pid()]).wait_for_status(1);
        assert!(
            recorded.messages.contains(&format!("error: the {thread} thread failed")),
            "{}",
            recorded.messages
        );
        assert!(recorded.warning("internal-error").is_some() && recorded.samples() > 0);
        assert_eq!(recorded.samples(), recorded.total("sent"));
    }
}

#[test]
fn a_panic_on_any_thread_ends_the_agent_which_stores_its_last_interval() {
    let target = Running::start(&ALPHA.path(), &["600"]);
    for thread in ["symbols", "store", "push"] {
        let (folder, mut command) = (scratch(), bpfprof(&[]));
        command.env("BPFPROF_TEST_PANIC", thread);
        let options = [
            "--interval",
            "1s",
            "-p",
            &target.pid(),
            "--push",
            "http://127.0.0.1:1",
            "--output-dir",
            &within(&folder, ""),
        ];
        assert_eq!(Agent::start(command, &options).child.wait().unwrap().code(), Some(1));
        assert!(!kept(folder.path()).is_empty(), "{thread}");
    }
}

#[test]
fn a_low_limit_on_memory_is_named() {
    for option in ["as", "data"] {
        assert_limit_is_named(
            |limit| format!("prlimit --{option}={}", limit << 20),
            [20, 40, 64, 1024].into_iter(),
            "ulimit -v",
        );
    }
}

#[test]
fn a_low_limit_on_the_size_of_files_is_named() {
    let (folder, mut command) = (scratch(), plain("prlimit"));
    command.arg("--fsize=1000").arg(binary()).args([
        "-q",
        "-o",
        "out.svg",
        "--",
        &ALPHA.path(),
        "0.1",
    ]);
    let messages = text(&command.current_dir(&folder).output().unwrap().stderr);
    assert!(
        messages.contains("cannot write out.svg") && messages.contains("ulimit -f"),
        "{messages}"
    );
}
