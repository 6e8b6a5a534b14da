//! bpfprof itself in a privileged container.

use bpfprof_tests::container::{Bundle, Runtime};
use bpfprof_tests::programs::{ALPHA, BETA};
use bpfprof_tests::recording::binary;
use bpfprof_tests::{Folded, random_id, succeed};
use serde_json::{Value, json};

/// Runs bpfprof in new namespaces of these kinds, and returns its folded output and its summary.
fn record_inside(namespaces: &[&str], arguments: &[&str]) -> (Folded, Value) {
    let mut bundle = Bundle::new(BETA, "0", &random_id()[..12]);
    let (root, config) = (bundle.root(), &mut bundle.config);
    let capabilities = ["SYS_ADMIN", "SYS_PTRACE", "SYSLOG", "DAC_OVERRIDE", "IPC_LOCK"]
        .map(|name| format!("CAP_{name}"));
    config["process"]["capabilities"] =
        json!({"bounding": capabilities, "effective": capabilities, "permitted": capabilities});
    config["process"]["args"] =
        json!([&["/bpfprof", "-o", "-", "--summary", "/summary.json"], arguments].concat());
    config["linux"]["namespaces"] = namespaces.iter().map(|kind| json!({"type": kind})).collect();
    let bind = |from: &str, to: &str| json!({"source": from, "destination": to, "options": ["bind", "ro"]});
    let mounts = config["mounts"].as_array_mut().unwrap();
    mounts.push(json!({"destination": "/sys", "type": "sysfs", "source": "sysfs"}));
    mounts.extend([bind(binary().to_str().unwrap(), "/bpfprof"), bind("/lib/", "/lib")]);
    mounts.extend(std::path::Path::new("/lib64").exists().then(|| bind("/lib64/", "/lib64")));
    let text = succeed(&mut Runtime::default().run_command("profiler", &bundle));
    let summary =
        serde_json::from_slice(&std::fs::read(root.join("summary.json")).unwrap()).unwrap();
    (Folded { text }, summary)
}

#[test]
fn with_the_hosts_pids_it_profiles_other_containers() {
    let runtime = Runtime::default();
    let other = runtime.run_like_docker(ALPHA);
    let (folded, _) =
        record_inside(&["mount", "cgroup"], &["-d", "1", "--container", &other.id[..12]]);
    let container = format!("[container {}]", &other.id[..12]);
    assert!(folded.share_under(&[&container, "app", "main", "alpha_work"]) > 0.9, "{folded}");
}

#[test]
fn with_its_own_pids_it_profiles_its_own_and_says_what_it_cannot_see() {
    let (folded, _) = record_inside(&["mount", "pid"], &["--", "/app", "0.5"]);
    folded.assert_mostly(0.9, &["main", "beta_work"]);

    let runtime = Runtime::default();
    let outsider = runtime.run_like_docker(ALPHA);
    let (folded, summary) = record_inside(&["mount", "pid"], &["-a", "--", "/app", "0.5"]);
    assert!(folded.along(&["main", "beta_work"]) > 0, "{folded}");
    let theirs = folded.only(&[&format!("[container {}]", &outsider.id[..12])]);
    theirs.assert_mostly(0.9, &["app", "[broken stack]", "[unknown]"]);
    assert!(summary["warnings"].to_string().contains("--pid=host"), "{summary}");
}
