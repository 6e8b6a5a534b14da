//! bpfprof reads what other tools write, and other tools read what it writes.

use std::path::Path;

use bpfprof_tests::programs::{ALPHA, BETA, Go, Program, UDP};
use bpfprof_tests::recording::{binary, plain};
use bpfprof_tests::{
    Folded, assert_refused, bpfprof, pprof, record, scratch, sh, succeed, wait_until, within,
};
use serde_json::Value;

bpfprof_tests::test_with_each_go!(gos_own_profile_is_read_packed_or_not_from_a_file_or_a_pipe);
fn gos_own_profile_is_read_packed_or_not_from_a_file_or_a_pipe(go: Go) {
    let (folder, program) =
        (scratch(), Program::new("own-profile", "own_profile.go", "").built_by(go));
    let words = [binary().to_str().unwrap(), &program.path()];
    let text = sh(&folder, "$1 cpu; $0 report cpu -o -", &words);
    assert_eq!(sh(&folder, "zcat < cpu | $0 report - -o -", &words), text);
    assert_eq!(sh(&folder, "$0 report cpu -o - | gzip | $0 report - -o -", &words), text);
    let folded = Folded { text };
    folded.assert_mostly(0.8, &["runtime.main", "main.main", "main.busy"]);
    assert!(
        succeed(
            go.command()
                .args(["tool", "pprof", "-top", "-sample_index=samples", "cpu"])
                .current_dir(&folder)
        )
        .contains(&format!("of {} total", folded.total()))
    );
}

#[test]
fn input_past_the_limits_is_refused() {
    let folder = scratch();
    sh(
        &folder,
        "truncate -s 2G huge; head -c 20000000 /dev/zero | gzip > part; for n in $(seq 60); do cat part; done > bomb",
        &["sh"],
    );
    for name in ["huge", "bomb"] {
        assert_refused(
            &bpfprof(&["report", name]).current_dir(&folder).output().unwrap(),
            1,
            &["limit of 1 GiB"],
        );
    }
}

#[test]
fn speedscope_and_firefox_files_hold_the_whole_profile() {
    let recorded = record(&["-e", "cpu-clock", "--", &UDP.path(), "0.3"]);
    let folder = &recorded.folder;
    succeed(
        bpfprof(&["report", "out.pb.gz", "-o", "a.speedscope.json", "-o", "a.firefox.json.gz"])
            .current_dir(folder),
    );
    let modules = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../profiler-user/crates/formats/src/write/html/viewer/node_modules");
    let check = r#"node -e 'const ajv = new (require(process.argv[1] + "/ajv"))({ strict: false }), file = require("./a.speedscope.json");
        if (!ajv.validate(require(process.argv[1] + "/speedscope/dist/release/file-format-schema.json"), file)) throw ajv.errorsText();
        console.log(file.profiles[0].weights.reduce((a, b) => a + b))' $0"#;
    assert_eq!(
        sh(folder, check, &[modules.to_str().unwrap()]).trim(),
        recorded.samples().to_string()
    );

    // `profiler-cli load` gives its daemon only half a second to start, so the test starts the daemon itself.
    let profiler_cli = |words: &[&str]| {
        let mut command = plain(modules.join(".bin/profiler-cli"));
        command.args(words).args(["--session", "test"]).env("PROFILER_CLI_NO_SYMBOLICATE", "1");
        command.env("PROFILER_CLI_SESSION_DIR", folder.path().join("state"));
        command
    };
    let file = within(folder, "a.firefox.json.gz");
    let mut daemon = profiler_cli(&["--daemon", &file]).spawn().unwrap();
    let list = || profiler_cli(&["thread", "functions", "--json", "--limit", "9999"]);
    // A client that comes sooner can take the session for a stale one, and remove it.
    wait_until("the daemon listens", || folder.path().join("state/current.txt").exists());
    wait_until("the profile is loaded", || list().output().unwrap().status.success());
    let shown: Value = serde_json::from_str(&succeed(&mut list())).unwrap();
    daemon.kill().and_then(|()| daemon.wait()).unwrap();
    let functions = shown["functions"].as_array().unwrap();
    let softirq =
        functions.iter().find(|function| function["name"] == "net_rx_action_[k]").unwrap();
    // The Firefox Profiler opens on the busiest thread.
    let by_thread = recorded.view(&["--group-by", "thread", "--interrupts", "inline"]);
    let own: u64 = functions.iter().map(|function| function["selfSamples"].as_u64().unwrap()).sum();
    let is_that_thread = |thread: &str| {
        by_thread.under(&[thread]) == own
            && softirq["totalSamples"] == by_thread.under(&[thread, "net_rx_action_[k]"])
    };
    assert!(by_thread.stacks().any(|(frames, _)| is_that_thread(frames[0])), "{shown}");
}

#[test]
fn the_text_of_perf_script_has_the_weights_of_perf_report() {
    let (folder, program) = (scratch(), bpfprof_tests::programs::MIX.path());
    for walk in ["-g", "--call-graph=dwarf", "--no-inherit"] {
        sh(&folder, "perf record -q -N -e cpu-clock -F 499 $1 -o FILE $0 0.4 1", &[&program, walk]);
        let convert = "perf script --no-inline -i FILE | $0 report - -o -";
        let folded = Folded { text: sh(&folder, convert, &[binary().to_str().unwrap()]) };
        let report =
            "perf report -i FILE --stdio --no-inline --no-children -g none -q -F period,sym";
        let theirs = sh(&folder, report, &[]);
        let period = |line: &str| line.split_whitespace().next()?.parse::<u64>().ok();
        assert_eq!(folded.total(), theirs.lines().filter_map(period).sum::<u64>(), "{walk}");
        let query =
            theirs.lines().find(|line| line.trim_end().ends_with("] query")).and_then(period);
        assert_eq!(Some(folded.weight_where(|frames| frames.last() == Some(&"query"))), query);
    }
}

#[test]
fn open_hands_the_page_to_the_browser() {
    let folder = scratch();
    sh(
        &folder,
        r#"echo 'main 1' > in; printf '#!/bin/sh\ncp "$1" opened\n' > browser; chmod +x browser"#,
        &[],
    );
    succeed(
        bpfprof(&["report", "in", "-o", "a.txt", "-o", "a.html", "--open"])
            .env("BROWSER", "./browser")
            .current_dir(&folder),
    );
    wait_until("the page is opened", || {
        std::fs::read_to_string(folder.path().join("opened"))
            .is_ok_and(|page| page.contains("<canvas"))
    });
    assert_refused(
        &bpfprof(&["report", "in", "--open"]).current_dir(&folder).output().unwrap(),
        2,
        &["nothing to open"],
    );
}

#[test]
fn a_small_file_that_stands_for_gigabytes_is_refused() {
    let folder = scratch();
    for name in pprof::write_bombs(folder.path()) {
        for limit in ["--as=1073741824", "--as=unlimited"] {
            let mut report = plain("prlimit");
            report.arg(limit).arg(binary()).args(["report", name, "-o", "out.firefox.json.gz"]);
            assert_refused(&report.current_dir(&folder).output().unwrap(), 1, &["the limit of"]);
        }
    }
}

#[test]
fn merged_profiles_are_weighted_as_go_tool_pprof_weights_them() {
    let folder = scratch();
    pprof::write(folder.path().join("slow"), &pprof::of_cpu("big", 90, 10_000_000));
    pprof::write(folder.path().join("fast"), &pprof::of_cpu("small", 300, 1_000_000));
    let [ours_slow, ours_fast] = [(ALPHA, "100"), (BETA, "1000")].map(|(program, hertz)| {
        record(&["-e", "cpu-clock", "-F", hertz, "--", &program.path(), "0.5"])
    });
    let pprof = |words: &[&str]| {
        succeed(Go::New.command().args(["tool", "pprof"]).args(words).current_dir(&folder))
    };
    for (parts, function) in [
        (["slow", "fast"], "big"),
        ([&ours_slow.profile(), &ours_fast.profile()], "alpha_work"),
        ([&ours_fast.profile(), "slow"], "big"),
    ] {
        pprof(&["-proto", "-output", "merged", parts[0], parts[1]]);
        let top = pprof(&["-top", "-unit=ns", "merged"]);
        let theirs = top
            .lines()
            .find(|line| line.ends_with(&format!(" {function}")))
            .unwrap()
            .split_whitespace()
            .nth(3);
        let text = succeed(
            bpfprof(&["report", "merged", "--interrupts", "inline", "-o", "-"])
                .current_dir(&folder),
        );
        assert_eq!(Some(&*format!("{}ns", Folded { text }.under(&[function]))), theirs, "{top}");
    }
    pprof(&["-proto", "-output", "difference", "-diff_base", "slow", "fast"]);
    let output = bpfprof(&["report", "difference"]).current_dir(&folder).output().unwrap();
    assert_refused(&output, 1, &["negative values", "bpfprof diff"]);
    assert!(!bpfprof_tests::text(&output.stderr).contains("damaged"));
}

#[test]
fn a_function_with_only_a_system_name_has_that_name() {
    let (folder, mut profile) = (scratch(), pprof::of_cpu("_Z3foov", 5, 1));
    (profile.functions[0].name, profile.functions[0].system_name) = (0, 5);
    pprof::write(folder.path().join("profile"), &profile);
    assert_eq!(succeed(bpfprof(&["report", "profile", "-o", "-"]).current_dir(&folder)), "foo 5\n");
}

#[test]
fn an_empty_file_is_an_empty_profile_and_goes_with_any_other() {
    let recorded = record(&["--", &ALPHA.path(), "0.1"]);
    sh(&recorded.folder, ": > empty", &[]);
    for (others, expected) in [(&[][..], ""), (&["out.pb.gz"], &recorded.folded.text)] {
        let output = bpfprof(&["report", "empty", "-o", "-"])
            .args(others)
            .current_dir(&recorded.folder)
            .output()
            .unwrap();
        assert!(
            output.status.success()
                && bpfprof_tests::text(&output.stderr).contains("empty is empty")
        );
        assert_eq!(bpfprof_tests::text(&output.stdout), expected);
    }
}
