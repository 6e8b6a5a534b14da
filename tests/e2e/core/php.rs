//! PHP's frames, which the BPF program of that runtime walks.

use bpfprof_tests::scripts::PHP;

#[test]
fn each_script_frame_has_its_line_and_stands_on_the_call_that_runs_it() {
    let recorded = PHP.debian().record("callback");
    let folded = recorded.view(&["-U", "--lines", "--frames", "all"]).only(&["array_map_[j]"]);
    let (top, callback) = (PHP.frame_at("calls.php", "top"), PHP.frame_at("callback", "map"));
    folded.assert_mostly(1.0, &["zend_execute", "execute_ex", &top, &callback, "array_map_[j]"]);
    folded.assert_mostly(
        0.95,
        &["zend_call_function", "execute_ex", &PHP.frame_at("{closure}", "map")],
    );
    recorded.assert_complete(0.98);
    let runtime = &recorded.summary["runtimes"][0];
    assert!(runtime["name"] == "PHP" && runtime["version"].as_str().unwrap().starts_with("8.2."));
    assert_eq!(runtime["samples"], recorded.samples());
    assert!(recorded.figure("runtimes/0/script_frames") > 0.5, "{runtime}");
}

#[test]
fn a_fiber_stands_on_the_code_that_resumed_it() {
    let spinning = PHP.debian().record("fibers").folded.only(&["spin_[j]"]);
    let resume = "Fiber::resume_[j]";
    let calls =
        ["_start", "fibers_[j]", resume, "outer_fiber_[j]", resume, "inner_fiber_[j]", "spin_[j]"];
    assert!(spinning.share_under(&calls) > 0.9, "{spinning}");
}

#[test]
fn a_deep_script_keeps_all_its_frames() {
    let calls = [
        vec!["execute_ex", "calls.php_[j]", "deep_[j]"],
        vec!["descend_[j]"; 301],
        vec!["spin_[j]"],
    ];
    PHP.debian().record("deep").folded.only(&["spin_[j]"]).assert_mostly(1.0, &calls.concat());
}

#[test]
fn time_off_the_cpu_has_script_frames() {
    let asleep = PHP.debian().record_with("nap", &["--off-cpu"]).view(&["--value", "off-cpu"]);
    assert!(
        asleep.share_under(&["calls.php_[j]", "nap_[j]", "usleep_[j]", "[sleeping]"]) > 0.3,
        "{asleep}"
    );
}
