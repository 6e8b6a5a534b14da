use bpfprof_tests::browser::evaluate;
use bpfprof_tests::programs::MIX;
use bpfprof_tests::{assert_refused, bpfprof, record, scratch, succeed, text};

#[track_caller]
fn closing_line(output: &std::process::Output, status: i32) -> String {
    let messages = text(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{messages}");
    messages.lines().last().unwrap_or_default().to_owned()
}

#[test]
fn every_gated_run_ends_with_its_verdict() {
    let folder = scratch();
    for (name, [each, small, copied]) in [
        ("base", [50_000, 200, 0]),
        ("slower", [65_500, 262, 0]),
        ("wobbled", [50_000, 1200, 0]),
        ("copying", [50_000, 200, 9000]),
        ("short", [500, 2, 0]),
    ] {
        let folded = format!(
            "m;a {each}\nm;b {each}\nm;g;copy {each}\nm;small {small}\nm;f {}\nm;f;copy {copied}\n",
            each / 5
        );
        std::fs::write(folder.path().join(name), folded).unwrap();
    }
    let gate = |words: &str| {
        bpfprof(&["diff"]).args(words.split(' ')).current_dir(&folder).output().unwrap()
    };
    for (words, status, start) in [
        ("base slower --fail-above 20", 0, "passed: no function with a share of 5.0% or more"),
        ("base slower --fail-above 20 --fail-total-above 10", 3, "failed: the total (+31.0%) rose"),
        ("base base --fail-total-above 10 --strict", 0, "passed: the total did not rise"),
        ("base wobbled --fail-above 20", 3, "failed: small (+"),
        (
            "base wobbled --fail-above 20 --min-share 2 --strict",
            0,
            "passed: no function with a share of 2.0%",
        ),
        ("base copying --fail-above 30", 0, "passed"),
        ("base copying --fail-above 30 --inclusive", 3, "failed: f (+90.0%) rose"),
        ("short short --fail-above 5", 0, "inconclusive: "),
        ("short short --fail-above 5 --strict", 4, "inconclusive: "),
    ] {
        let line = closing_line(&gate(words), status);
        assert!(line.starts_with(start), "{words}: {line}");
    }
    assert!(
        text(&gate("base slower --fail-above 20").stderr)
            .starts_with("warning: The total rose by 31.0%")
    );
    let script = "$0 diff base slower --fail-above 20 --group-by label:key 2>&1 | grep -c -e 'The total rose' -e 'has the label key'";
    assert_eq!(
        bpfprof_tests::sh(&folder, script, &[bpfprof_tests::recording::binary().to_str().unwrap()]),
        "2\n"
    );
    assert_eq!(gate("base base --strict").status.code(), Some(2));
}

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
    let line = closing_line(&failed, 3);
    assert!(
        line.starts_with("failed: parse (+") && line.ends_with("%) rose by more than 30.0%"),
        "{line}"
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
    let line = closing_line(&diff(&["--fail-above", "5", "-o", "out.txt"]).output().unwrap(), 1);
    assert!(line.contains("too few; record at least"), "{line}");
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
    assert!(closing_line(&gate(&["--focus", "^f$", "-o", "out.txt"]), 1).contains("--absolute"));
}
