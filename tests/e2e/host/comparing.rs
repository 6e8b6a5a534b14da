use bpfprof_tests::browser::evaluate;
use bpfprof_tests::programs::MIX;
use bpfprof_tests::{assert_refused, bpfprof, record, scratch, succeed, text};

#[test]
fn the_gate_names_the_function_that_was_slowed_at_any_rate() {
    let run =
        |hertz, factor| record(&["-e", "cpu-clock", "-F", hertz, "--", &MIX.path(), "2", factor]);
    let (before, after) = (run("3001", "1"), run("4999", "2"));
    let gate = |after: &str, limit| {
        let options = ["--fail-above", limit, "--summary", "-", "-o", "table.md"];
        bpfprof(&["diff", &before.profile(), after])
            .args(options)
            .current_dir(&before.folder)
            .output()
            .unwrap()
    };
    let failed = gate(&after.profile(), "30%");
    assert_eq!(
        (failed.status.code(), text(&failed.stderr).trim()),
        (Some(3), "regression of more than 30.0%: parse")
    );
    let summary: serde_json::Value = serde_json::from_slice(&failed.stdout).unwrap();
    let parse = summary["functions"]
        .as_array()
        .unwrap()
        .iter()
        .find(|function| function["name"] == "parse")
        .unwrap();
    assert!(
        (0.6..1.5).contains(&parse["change"].as_f64().unwrap())
            && summary["total_change"].as_f64().unwrap().abs() < 0.2,
        "{summary}"
    );
    assert!(
        std::fs::read_to_string(before.folder.path().join("table.md"))
            .unwrap()
            .contains("| slower | parse |")
    );
    assert!(
        gate(&after.profile(), "200").status.success()
            && gate(&before.profile(), "0").status.success()
    );
}

#[test]
fn the_pictures_show_code_that_vanished_and_few_samples_never_pass() {
    let folder = scratch();
    for (name, folded) in [
        ("a", "m;same 400\nm;other 300\nm;old 200\n"),
        ("b", "m;same 400\nm;other 300\nm;fresh 200\n"),
    ] {
        std::fs::write(folder.path().join(name), folded).unwrap();
    }
    let diff = |options: &[&str]| {
        let mut command = bpfprof(&["diff", "a", "b"]);
        command.args(options).current_dir(&folder);
        command
    };
    let svg = succeed(&mut diff(&["--format", "svg"]));
    assert!(
        svg.contains("<title>old gone (")
            && svg.contains("<title>fresh new (")
            && svg.contains("<title>same (")
    );
    succeed(&mut diff(&["-o", "page.html"]));
    let rows = evaluate(
        &folder.path().join("page.html"),
        "tab=table",
        "return document.querySelector('tbody').textContent",
    );
    assert!(
        ["0.0%22.2%newrosefresh", "22.2%0.0%gone"]
            .iter()
            .all(|row| rows.as_str().unwrap().contains(row)),
        "{rows}"
    );
    let table = succeed(&mut diff(&[]));
    assert!(
        table.contains("assume independent samples") && table.contains("would take about"),
        "{table}"
    );
    assert_refused(
        &diff(&["--fail-above", "5", "-o", "out.txt"]).output().unwrap(),
        1,
        &["too few", "record at least"],
    );
    assert_refused(&diff(&["--format", "folded"]).output().unwrap(), 2, &["markdown"]);

    let faults = record(&["-e", "page-faults", "--", "true"]);
    assert_refused(
        &bpfprof(&["diff", "a", &faults.profile()]).current_dir(&folder).output().unwrap(),
        1,
        &["same -e"],
    );
}

#[test]
fn names_match_across_builds_and_a_gate_that_can_judge_nothing_fails() {
    let folder = scratch();
    for (name, hash, clone) in [("a", "0123456789abcdef", 1), ("b", "fedcba9876543210", 2)] {
        std::fs::write(
            folder.path().join(name),
            format!("m;f::h{hash} 5000\nm;g.llvm.{clone} 5000\n"),
        )
        .unwrap();
    }
    let gate = |options: &[&str]| {
        bpfprof(&["diff", "a", "b", "--fail-above", "5"])
            .args(options)
            .current_dir(&folder)
            .output()
            .unwrap()
    };
    let passed = gate(&["--summary", "-"]);
    assert!(passed.status.success() && text(&passed.stdout).contains(r#""name": "g""#));
    assert_refused(&gate(&["--focus", "^f$", "-o", "out.txt"]), 1, &["--absolute"]);
}
