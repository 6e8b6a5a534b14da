use std::os::unix::fs::MetadataExt;

use bpfprof_tests::programs::{ALPHA, BETA};
use bpfprof_tests::{
    Recorder, Running, assert_refused, bpfprof, record, scratch, succeed, text, within,
};
use rustix::process::Signal;

#[test]
fn a_commands_status_is_passed_on_after_the_profile_is_written() {
    let script = |ending: &str| format!("{} 0.2; {ending}", ALPHA.path());
    for (ending, status) in [("exit 7", 7), ("kill -KILL $$", 137)] {
        let recorded =
            Recorder::start(&["--", "sh", "-c", &script(ending)]).wait_for_status(status);
        recorded.folded.assert_mostly(0.8, &["main", "alpha_work"]);
    }
}

#[test]
fn a_command_is_scheduled_as_it_would_be_without_us() {
    let own = ["grep", "-E", "^(se.slice|prio|policy) ", "/proc/self/sched"];
    let folder = scratch();
    let profiled = succeed(bpfprof(&["--"]).args(own).current_dir(&folder));
    assert_eq!(profiled, succeed(std::process::Command::new(own[0]).args(&own[1..])));
}

#[test]
fn a_command_that_cannot_start_exits_as_a_shell_would() {
    let folder = scratch();
    let run = |arguments: &[&str]| {
        bpfprof(arguments).current_dir(&folder).env("SUDO_UID", "0").output().unwrap()
    };
    assert_refused(
        &run(&["--", "no-such-program"]),
        127,
        &["no-such-program", r#"sudo env "PATH=$PATH" bpfprof"#],
    );
    assert_refused(&run(&["--", "/etc/passwd"]), 126, &["/etc/passwd", "Permission denied"]);
    assert_refused(&run(&["-o", "/no/such.svg", "--", "true"]), 125, &["/no/such.svg"]);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn under_sudo_the_command_and_the_files_are_the_users() {
    let folder = scratch();
    let run = |options: &[&str]| {
        let mut command = bpfprof(options);
        command.args(["--", "sh", "-c", "echo $(id -u) $(id -G) $USER $HOME"]).current_dir(&folder);
        succeed(command.envs([
            ("SUDO_UID", "65534"),
            ("SUDO_GID", "65534"),
            ("SUDO_USER", "nobody"),
        ]))
    };
    assert_eq!(run(&[]), "65534 65534 nobody /nonexistent\n");
    assert!(run(&["--as-root"]).starts_with("0 "));
    let profile = folder.path().join("profile.pb.gz").metadata().unwrap();
    assert_eq!((profile.uid(), profile.mode() & 0o777), (65534, 0o600));
    assert_eq!(folder.path().join("flamegraph.svg").metadata().unwrap().uid(), 65534);
}

#[test]
fn with_data_on_standard_output_the_commands_output_moves_aside() {
    let output = bpfprof(&["--format", "folded", "--", &ALPHA.path(), "0.2"]).output().unwrap();
    assert!(text(&output.stderr).contains("ready\n") && !text(&output.stdout).contains("ready\n"));
    assert!(text(&output.stdout).contains(";main;alpha_work "));
}

#[test]
fn beside_another_target_a_command_only_sets_how_long() {
    let target = Running::start(&BETA.path(), &["600"]);
    let recorded = record(&["-p", &target.pid(), "--", &ALPHA.path(), "0.5"]);
    assert!(recorded.folded.under(&["beta_work"]) > 0 && recorded.folded.under(&["alpha"]) == 0);
}

#[test]
fn a_command_is_waited_for_after_the_duration() {
    let folder = scratch();
    let (script, go) = ("until [ -e $0 ]; do sleep 0.1; done; exit 3", within(&folder, "go"));
    let mut recorder = Recorder::start(&["-d", "200ms", "--", "sh", "-c", script, &go]);
    recorder.wait_for_message("Waiting for the command");
    assert_eq!(recorder.workers("").len(), 1, "only the command is left as a child");
    std::fs::write(go, "").unwrap();
    assert!(recorder.wait_for_status(3).figure("duration_seconds") < 1.5);
}

#[test]
fn sigterm_and_sighup_are_passed_on() {
    for (signal, status) in [(Signal::TERM, 143), (Signal::HUP, 129)] {
        let recorder = Recorder::start(&["--", "sleep", "600"]);
        recorder.signal(signal);
        recorder.wait_for_status(status);
    }
}
