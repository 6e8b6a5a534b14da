//! Capabilities that a user is given for bpfprof serve only for sampling, and never for a path that
//! the user names.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use bpfprof_tests::agent::Agent;
use bpfprof_tests::programs::{ALPHA, INLINED};
use bpfprof_tests::pyroscope::Server;
use bpfprof_tests::recording::{binary, plain};
use bpfprof_tests::{
    Recorder, Running, assert_refused, bpfprof, scratch, sh, succeed, text, wait_until, within,
};
use tempfile::TempDir;

use super::debug_files::SPLIT;
use super::sandbox::{assert_worker_modes_have_nothing, status};

const NOBODY: u32 = 65534;
/// These are all the capabilities that docs/hosts.md advises.
const CAPABILITIES: &str = "bpf,perfmon,syslog,sys_ptrace,dac_read_search,checkpoint_restore";
const SECRET: &str = "MARKER-of-a-secret";

/// A folder with three things: a copy of bpfprof that has the capabilities, a folder `own` that
/// belongs to `nobody`, and `closed/secret`, which anyone could read if they could enter `closed`.
struct LendingHost(TempDir);

impl LendingHost {
    fn new() -> Self {
        let folder = scratch();
        let script = "cp $0 plain; cp $0 capable; chgrp 65534 capable; chmod 750 capable; setcap $1+ep capable
            mkdir -m 700 closed own; chown 65534 own; echo $2 > closed/secret; echo $2 >> closed/secret; echo $2 > closed/token; cp $3 closed/app";
        let capabilities = format!("cap_{}", CAPABILITIES.replace(',', ",cap_"));
        sh(&folder, script, &[binary().to_str().unwrap(), &capabilities, SECRET, &ALPHA.path()]);
        Self(folder)
    }

    fn path(&self, name: &str) -> String {
        within(&self.0, name)
    }

    fn by_file(&self) -> Command {
        let mut command = plain(self.path("capable"));
        command.uid(NOBODY).gid(NOBODY).current_dir(self.path("own"));
        command
    }

    /// Returns a command that gets the capabilities through the ambient set, as from a service
    /// manager.
    fn by_ambient_set(&self) -> Command {
        let (mut command, set) =
            (plain("setpriv"), format!("+{}", CAPABILITIES.replace(',', ",+")));
        command.args([
            "--reuid=65534",
            "--regid=65534",
            "--clear-groups",
            "--inh-caps",
            &set,
            "--ambient-caps",
            &set,
        ]);
        command.arg(self.path("plain")).current_dir(self.path("own"));
        command
    }
}

#[test]
fn no_option_opens_what_the_user_could_not() {
    let host = LendingHost::new();
    let (secret, closed) = (host.path("closed/secret"), host.path("closed"));
    sh(&closed, "mkdir inner", &[]);
    let (inner, agent) = (
        host.path("closed/inner"),
        ["agent", "-d", "1", "--push", "http://127.0.0.1:1", "--spool-dir", "."],
    );
    for (words, cause) in [
        (&["report", &secret][..], "Permission denied"),
        (&["diff", &secret, &secret], "Permission denied"),
        (&["annotate", &secret, "f"], "Permission denied"),
        (&["top", &secret], "Permission denied"),
        (&["report", &closed], "Permission denied"),
        (&[&agent[..], &["--token-file", &secret]].concat(), "Permission denied"),
        (
            &[&agent[..], &["--user", "me", "--password-file", &secret]].concat(),
            "Permission denied",
        ),
        (&[&agent[..], &["--ca-file", &secret]].concat(), "Permission denied"),
        (&[&agent[..], &["--cert-file", &secret]].concat(), "Permission denied"),
        (&["agent", "-d", "1", "--output-dir", &inner], "Permission denied"),
        (&["-d", "1", "-o", &format!("{inner}/x.svg")], "Permission denied"),
        (&["-d", "1", "--debug-dir", &inner], "is not a folder"),
        (&["-d", "1", "--runtime-root", &inner], "is not a folder"),
    ] {
        for mut command in [host.by_file(), host.by_ambient_set()] {
            let output = command.args(words).output().unwrap();
            assert_refused(&output, 1, &[cause]);
            assert!(!text(&output.stderr).contains(SECRET));
        }
    }
}

#[test]
fn other_users_processes_are_symbolized_and_a_command_gets_no_capability() {
    let host = LendingHost::new();
    let roots = Running::start(&host.path("closed/app"), &["600"]);
    for command in [LendingHost::by_file, LendingHost::by_ambient_set] {
        let recorded =
            Recorder::start_with(command(&host), &["-d", "1", "-F", "499", "-p", &roots.pid()])
                .wait();
        recorded.folded.assert_mostly(0.9, &["main", "alpha_work"]);
        let sets = succeed(command(&host).args([
            "-q",
            "--",
            "grep",
            "-E",
            "^Cap(Inh|Prm|Eff|Amb)",
            "/proc/self/status",
        ]));
        assert_eq!(sets.matches(&"0".repeat(16)).count(), 4, "{sets}");
    }
}

#[test]
fn the_paths_in_a_users_own_program_lead_to_nothing_of_roots() {
    let host = LendingHost::new();
    let script = format!(
        r#"cp $1 app; {SPLIT}; objcopy --add-gnu-debuglink=app.debug app; mv app.debug $0/closed; ln -s $0/closed/app.debug .
        printf '#line 1 "%s"\nvoid hot(void) {{ for (volatile long n = 0; n < 2e8; n++); }}\nint main() {{ hot(); }}' $0/closed/secret | gcc -g -x c - -o lines
        chown 65534 app lines"#
    );
    sh(host.path("own"), &script, &[&host.path(""), &INLINED.path()]);
    let app = ["--debug-dir", &host.path("own"), "--", &host.path("own/app"), "0.3"];
    assert!(Recorder::start(&app).wait().folded.under(&["digest"]) > 0, "root may follow the link");
    assert_eq!(Recorder::start_with(host.by_file(), &app).wait().folded.under(&["digest"]), 0);

    succeed(host.by_file().args(["-q", "-o", "p.pb.gz", "--", "./lines"]));
    let annotate = ["annotate", &host.path("own/p.pb.gz"), "hot"];
    assert!(succeed(&mut bpfprof(&annotate)).contains(SECRET));
    assert!(!succeed(host.by_file().args(annotate)).contains(SECRET));
}

#[test]
fn a_token_file_that_comes_to_lead_to_our_own_descriptors_is_not_read() {
    let (host, server) = (LendingHost::new(), Server::start());
    let roots = Running::start(&host.path("closed/app"), &["600"]);
    sh(host.path("own"), "echo mine > token", &[]);
    let options = [
        "--interval",
        "200ms",
        "-F",
        "99",
        "-p",
        &roots.pid(),
        "--push",
        &server.url,
        "--spool-dir",
        ".",
        "--token-file",
        "token",
    ];
    let agent = Agent::start(host.by_file(), &options);
    wait_until("an interval arrives", || agent.metric("bpfprof_pushed_intervals_total") > 0.0);
    let held = sh(
        "/",
        "basename $(find /proc/$0/fd -lname '*/closed/app' | head -1)",
        &[&agent.child.id().to_string()],
    );
    sh(host.path("own"), "ln -s /proc/self/fd/$0 link; mv link token", &[held.trim()]);
    wait_until("it fails", || agent.metric("bpfprof_push_retries_total") > 0.0);
    let messages = agent.stop();
    assert!(
        messages.contains("cannot read token")
            && messages.contains(&format!("os error {}", libc::ELOOP)),
        "{messages}"
    );
}

#[test]
fn what_does_not_sample_gives_up_its_capabilities_before_it_reads() {
    let host = LendingHost::new();
    let permitted = |mut command: Command| {
        let mut child = command
            .args(["report", "-q", "-"])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        let pid = child.id().to_string();
        wait_until("it reads", || {
            std::fs::read_to_string(format!("/proc/{pid}/wchan"))
                .is_ok_and(|wait_channel| wait_channel.contains("pipe"))
        });
        let set = u64::from_str_radix(&status(&pid, "CapPrm"), 16).unwrap();
        assert!(child.wait().unwrap().success());
        set
    };
    assert_eq!([permitted(host.by_file()), permitted(host.by_ambient_set())], [0, 0]);
    // Root keeps the capabilities for file access, which all have lower numbers than CAP_SYS_ADMIN, and
    // CAP_SYSLOG for the kernel's addresses.
    assert_eq!(permitted(bpfprof(&[])) >> 21 << 21, 1 << 34);
    assert_worker_modes_have_nothing(|| host.by_file());
}
