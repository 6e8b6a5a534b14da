//! A worker that a hostile file has taken over can reach nothing outside its sandbox.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use bpfprof_tests::programs::ALPHA;
use bpfprof_tests::{Recorder, Running, bpfprof, sh, wait_until};

const WORKERS: [&str; 3] = ["symbol-worker", "unwind-worker", "jit-worker"];

pub fn status(pid: &str, field: &str) -> String {
    let all = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    all.lines()
        .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))
        .unwrap()
        .trim()
        .to_owned()
}

/// Waits until a worker has both of its seccomp filters, and asserts that it has no capabilities.
#[track_caller]
pub fn assert_is_sandboxed(pid: &str) {
    let inherited: u32 = status("self", "Seccomp_filters").parse().unwrap();
    wait_until("it is in its sandbox", || {
        status(pid, "Seccomp_filters") == (inherited + 2).to_string()
    });
    for set in ["CapEff", "CapPrm", "CapInh", "CapAmb"] {
        assert_eq!(status(pid, set), "0".repeat(16), "{set}");
    }
    assert_eq!(status(pid, "NoNewPrivs"), "1");
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_worker_can_open_no_file_socket_or_process_and_its_errors_are_shown() {
    use bpfprof_tests::programs::{JIT, Program};

    let root = bpfprof_tests::scratch();
    let script = "exec 3< $0; mount -t tmpfs none /tmp; cat <&3 > /tmp/jit; chmod +x /tmp/jit; echo; read go; exec /tmp/jit dump 600";
    let mut target = Running::spawn(
        std::process::Command::new("unshare")
            .args(["--mount", "sh", "-ec", script, &JIT.path()])
            .current_dir(&root),
    );
    let recorder = Recorder::start(&["-F", "499", "-p", &target.pid()]);
    target.release();
    wait_until("every worker runs", || {
        WORKERS.iter().all(|worker| !recorder.workers(worker).is_empty())
    });
    // With the target stopped, the workers have nothing to do and wait in a system call.
    bpfprof_tests::running::signal(&target.child, rustix::process::Signal::STOP);
    std::thread::sleep(std::time::Duration::from_secs(3));
    let inject = Program::new("inject", "inject.c", "").path();
    let attempts = |pid: &str| sh("/", "$0 $1", &[&inject, pid]);
    for worker in WORKERS {
        let pid = &recorder.workers(worker)[0];
        assert_is_sandboxed(pid);
        let outcomes = attempts(pid);
        assert_eq!(
            Vec::from_iter(outcomes.lines().filter(|line| !line.ends_with(" refused"))),
            ["write made"]
        );
        assert_eq!(
            std::fs::read(format!("/proc/{pid}/environ"))
                .unwrap()
                .windows(5)
                .filter(|window| window == b"HOME=")
                .count(),
            0
        );
    }
    let free = Running::start("sh", &["-c", "exec 2> /dev/null; echo; read line"]);
    wait_until("it waits", || status(&free.pid(), "State").starts_with('S'));
    assert!(!attempts(&free.pid()).contains("refused"), "outside a sandbox, each call is made");

    let recorded = recorder.stop();
    assert!(recorded.folded.under(&["early", "first_[j]"]) > 0, "{}", recorded.folded);
    for worker in WORKERS {
        assert!(
            recorded.messages.contains(&format!("{worker}: words ?[2J of a worker")),
            "{}",
            recorded.messages
        );
    }
}

#[test]
fn a_worker_that_is_killed_is_replaced() {
    let target = Running::start(&ALPHA.path(), &["600"]);
    let recorder = Recorder::start(&["-d", "2", "-F", "499", "-p", &target.pid()]);
    sh("/", "kill -KILL $0", &[&recorder.workers("unwind-worker")[0]]);
    recorder.wait().folded.assert_mostly(0.9, &["main", "alpha_work"]);
}

/// Starts a worker mode by hand, and asserts that it has given everything up before it reads a request.
pub fn assert_worker_modes_have_nothing(bpfprof: impl Fn() -> std::process::Command) {
    for worker in WORKERS {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut command = bpfprof();
        command
            .arg(worker)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let mut child = command.spawn().unwrap();
        assert_is_sandboxed(&child.id().to_string());
        drop(ours);
        assert_eq!(child.wait().unwrap().code(), Some(1));
    }
}

#[test]
fn a_worker_mode_that_root_starts_has_no_capabilities() {
    assert_worker_modes_have_nothing(|| bpfprof(&[]));
}
