use bpfprof_tests::programs::BPF_CHURN;
use bpfprof_tests::{bpfprof, record, succeed};

#[test]
fn bpf_programs_have_the_names_of_their_time() {
    let folded = record(&["-e", "cpu-clock", "--", &BPF_CHURN.path(), "0.5"]).folded;
    for (caller, own, other) in
        [("with_first", "_first_[k]", "_second_[k]"), ("with_second", "_second_[k]", "_first_[k]")]
    {
        let under = folded.only(&[caller]);
        let weight = |name| {
            under.weight_where(|frames| {
                frames.iter().any(|it| it.starts_with("bpf_prog_") && it.ends_with(name))
            })
        };
        assert!(under.share(weight(own)) > 0.3 && weight(other) == 0, "{under}");
    }
}

#[test]
fn the_doctor_finds_that_recording_works() {
    let report: serde_json::Value =
        serde_json::from_str(&succeed(&mut bpfprof(&["doctor", "--json"]))).unwrap();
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
