use bpfprof_tests::programs::BPF_CHURN;
use bpfprof_tests::{bpfprof, record, scratch, succeed};

#[test]
fn bpf_programs_have_the_names_of_their_time() {
    let folded = record(&["-e", "cpu-clock", "--", &BPF_CHURN.path(), "0.5"]).folded;
    for (caller, own, other) in
        [("with_first", "_first_[k]", "_second_[k]"), ("with_second", "_second_[k]", "_first_[k]")]
    {
        let under = folded.only(&[caller]);
        let weight = |name| {
            under.weight_where(|frames| {
                frames.iter().any(|frame| frame.starts_with("bpf_prog_") && frame.ends_with(name))
            })
        };
        assert!(under.share(weight(own)) > 0.3 && weight(other) == 0, "{under}");
    }
}

fn doctor_report() -> serde_json::Value {
    serde_json::from_str(&succeed(&mut bpfprof(&["doctor", "--json"]))).unwrap()
}

#[test]
fn the_doctor_finds_that_recording_works() {
    let report = doctor_report();
    let checks = report["checks"].as_array().unwrap();
    for name in
        ["kernel", "btf", "lockdown", "privileges", "perf-events", "bpf", "kernel-names", "cgroups"]
    {
        assert!(
            checks.iter().any(|check| check["name"] == name && check["status"] == "ok"),
            "{name}: {report}"
        );
    }
    assert!(
        report["ok"] == true
            && checks.iter().all(|check| (check["status"] == "ok") == check["fix"].is_null())
    );
}

#[test]
fn the_harness_loads_the_bpf_programs_that_a_user_gets() {
    // A program's tag is a hash of its instructions, and type 7 is `BPF_PROG_TYPE_PERF_EVENT`.
    let script =
        "grep -h prog_tag $(grep -ls 'prog_type:.7$' /proc/$PPID/fdinfo/*) | sort -u > tags";
    let list_tags = ["--", "sh", "-c", script];
    let tags_in =
        |folder: &tempfile::TempDir| std::fs::read_to_string(folder.path().join("tags")).unwrap();
    let tags_with = |options: &[&str]| {
        let folder = scratch();
        succeed(bpfprof(options).args(list_tags).current_dir(&folder));
        tags_in(&folder)
    };
    let default_tags = tags_with(&[]);
    assert_eq!(tags_in(&record(&list_tags).folder), default_tags);
    // This also makes each guest's verifier accept the program that `-v` loads. A kernel without
    // tail calls gets one program for both, whose log is switched on by a variable.
    let report = doctor_report();
    let checks = report["checks"].as_array().unwrap();
    let lacks_tail_calls =
        checks.iter().any(|check| check["name"] == "tail-calls" && check["status"] != "ok");
    assert_eq!(tags_with(&["-v"]) == default_tags, lacks_tail_calls);
}
