use std::os::unix::process::CommandExt;

use bpfprof_tests::recording::{binary, plain};
use bpfprof_tests::{assert_refused, bpfprof, scratch};

#[test]
fn bad_input_fails_before_sampling_with_its_cause_and_its_fix() {
    let folder = scratch();
    let cases: &[(&[&str], i32, &[&str])] = &[
        (&["--pid", "4194303"], 1, &["no process has pid 4194303", "ps -e"]),
        (&["--tid", "4194303"], 1, &["no thread has id 4194303", "ps -eL"]),
        (
            &["--container", "no-such-box"],
            1,
            &["no running container matches \"no-such-box\"", "running:"],
        ),
        (&["--cgroup", "/no/such"], 1, &["no cgroup is at /no/such", "/proc/PID/cgroup"]),
        (&["--cgroup", "/etc"], 1, &["no cgroup is at /etc"]),
        (&["--cpu", "0-4000000000"], 1, &["there is no CPU", "online CPUs: 0"]),
        (&["-o", "/no/such/folder.svg"], 1, &["/no/such/folder.svg", "No such file", "folder"]),
        (&["-o", "/proc/x.svg"], 1, &["cannot write /proc/x.svg"]),
        (&["--summary", "/tmp"], 1, &["it is a folder"]),
        (
            &["-F", "999999999"],
            1,
            &["above this kernel's limit of", "kernel.perf_event_max_sample_rate"],
        ),
        (&["-o", "x.png"], 2, &["x.png", ".svg", "--format"]),
        (&["-o", "x.svg", "-o", "./x.svg"], 2, &["two outputs"]),
        (&["-d", "soon"], 2, &["soon", "30s"]),
        (&["-d", "-5"], 2, &["30s"]),
        (&["-d", "0"], 2, &["more than zero"]),
        (&["--cpu", "3-1"], 2, &["0,2-3"]),
        (&["--pid", "0"], 2, &["--pid"]),
        (&["-e", "cycle"], 2, &["the nearest events are cycles,"]),
        (&["-U", "-K"], 2, &["--kernel-only"]),
    ];
    for (arguments, status, words) in cases {
        assert_refused(&bpfprof(arguments).current_dir(&folder).output().unwrap(), *status, words);
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn without_privilege_the_error_gives_both_ways_to_get_it() {
    let folder = scratch();
    let copy = folder.path().join("bpfprof");
    bpfprof_tests::succeed(plain("cp").arg(binary()).arg(&copy));
    // The user may not write to this folder either, but sudo would fix that too.
    let output =
        plain(&copy).uid(65534).gid(65534).current_dir(&folder).args(["-d", "1"]).output().unwrap();
    assert_refused(&output, 1, &["sudo bpfprof", "sudo setcap cap_bpf,cap_perfmon+ep"]);
}

#[test]
fn a_kernel_that_cannot_work_is_told_in_one_line() {
    let hide_btf = r#"mount -t tmpfs none /sys/kernel/btf && exec "$0" "$@""#;
    let cause = "CONFIG_DEBUG_INFO_BTF=y";
    let run = |arguments: &[&str]| {
        let wrapper = ["--mount", "sh", "-c", hide_btf];
        plain("unshare").args(wrapper).arg(binary()).args(arguments).output().unwrap()
    };
    let output = run(&["-d", "1", "-o", "-"]);
    assert_refused(&output, 1, &[cause]);
    assert_eq!(bpfprof_tests::text(&output.stderr).lines().count(), 1);
    let doctor = run(&["doctor"]);
    let lines = bpfprof_tests::text(&doctor.stdout);
    assert!(
        doctor.status.code() == Some(1)
            && lines.lines().any(|line| line.starts_with("FAIL") && line.contains(cause)),
        "{lines}"
    );
}

#[test]
fn a_kernel_is_not_refused_for_its_version_number() {
    let mut command = plain("setarch");
    command.arg("--uname-2.6").arg(binary());
    let program = bpfprof_tests::programs::ALPHA.path();
    let recorded = bpfprof_tests::Recorder::start_with(command, &["--", &program, "0.5"]).wait();
    recorded.folded.assert_mostly(0.8, &["main", "alpha_work"]);
}
