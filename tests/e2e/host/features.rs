//! Recording without each optional feature of the kernel.

use bpfprof_tests::programs::{DEEP, SYSCALLS};
use bpfprof_tests::recording::FEATURES_VARIABLE;
use bpfprof_tests::scripts::PHP;
use bpfprof_tests::{Recorder, assert_refused, bpfprof, scratch, succeed, within};

#[test]
fn each_missing_feature_leaves_the_stacks_as_they_are() {
    let folder = scratch();
    std::fs::write(folder.path().join("calls.php"), PHP.source).unwrap();
    let script = "$0 0.4 300; $1 0.4; timeout 0.6 /usr/bin/php8.2 -n $2 callback || timeout 0.4 /usr/bin/php8.2 -n $2 nap; true";
    let words = [
        "--off-cpu",
        "--",
        "sh",
        "-c",
        script,
        &DEEP.path(),
        &SYSCALLS.path(),
        &within(&folder, "calls.php"),
    ];
    for feature in ["typed-task", "task-registers", "symbol-lookup", "growing-maps", "tail-calls"] {
        let without = |arguments| {
            let mut command = bpfprof(arguments);
            command.env(FEATURES_VARIABLE, feature);
            command
        };
        let recorded = Recorder::start_with(without(&[]), &words).wait();
        let folded = &recorded.folded;
        folded.only(&["bottom"]).assert_mostly(0.9, &[vec!["main"], vec!["descend"; 300]].concat());
        let in_kernel = ["main", "ask_kernel", "do_syscall_64_[k]", "get_random_bytes_user_[k]"];
        assert!(folded.only(&["syscalls"]).share_under(&in_kernel) > 0.25, "{feature}\n{folded}");
        assert!(
            folded.under(&["_start", "callback_[j]", "array_map_[j]", "spin_[j]"]) > 100,
            "{feature}"
        );
        assert!(
            recorded.view(&["--value", "off-cpu"]).under(&["nap_[j]", "usleep_[j]"]) > 0,
            "{feature}"
        );

        let report = succeed(&mut without(&["doctor"]));
        let line =
            report.lines().find(|line| line.split_whitespace().nth(1) == Some(feature)).unwrap();
        assert!(line.starts_with("warn") && line.contains(", so "), "{report}");
    }
}

#[test]
fn a_misspelled_feature_is_refused() {
    let output =
        bpfprof(&["-d", "1", "-o", "-"]).env(FEATURES_VARIABLE, "tail-call").output().unwrap();
    assert_refused(&output, 1, &["unknown feature", "tail-calls"]);
}
