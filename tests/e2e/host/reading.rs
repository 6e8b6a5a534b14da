//! Reading a profile in a terminal.

use std::path::Path;

use bpfprof_tests::programs::{ALPHA, BETA};
use bpfprof_tests::recording::{binary, plain};
use bpfprof_tests::{Running, assert_refused, bpfprof, record, scratch, succeed, text};

/// Returns the standard output and the standard error of a command that must succeed.
fn run(folder: impl AsRef<Path>, words: &str) -> [String; 2] {
    let output = bpfprof(&Vec::from_iter(words.split(' '))).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{words}: {}", text(&output.stderr));
    [&output.stdout, &output.stderr].map(|bytes| text(bytes))
}

#[test]
fn bare_report_finds_a_spike_and_its_range_can_be_pasted() {
    let recorded =
        record(&["-e", "cpu-clock", "--", "sh", "-c", "sleep 1; $0 0.6; sleep 3", &ALPHA.path()]);
    let folder = &recorded.folder;
    let cpu_seconds = recorded.figure("cpus_used") * recorded.figure("duration_seconds");
    assert!((0.5..0.8).contains(&cpu_seconds), "{}", recorded.summary);
    std::fs::copy(recorded.profile(), folder.path().join("profile.pb.gz")).unwrap();
    let [table, messages] = run(folder, "report");
    assert!(table.lines().nth(3).unwrap().ends_with("alpha_work"), "{table}");
    assert!(messages.contains("CPUs used on average") && messages.contains("note: hardirq time"));
    let range = messages.split_once("busiest: ").expect(&messages).1.lines().next().unwrap();
    let work = |options: &[&str]| recorded.view(options).under(&["alpha_work"]);
    let from: f64 = range.split([' ', 's']).nth(1).unwrap().parse().unwrap();
    assert!(from >= 0.9 && work(&Vec::from_iter(range.split(' '))) > 50, "{messages}");
    assert_eq!(work(&["--to", "-2.5s"]), work(&[]));
    assert!(!recorded.view(&["--from", "-2.5s"]).text.contains("alpha_work"));
    let empty = scratch();
    assert_refused(&bpfprof(&["report"]).current_dir(&empty).output().unwrap(), 1, &["record one"]);
}

#[test]
fn each_table_fits_a_terminal_and_is_whole_in_a_pipe() {
    let (folder, long) = (scratch(), "long".repeat(50));
    let lines = String::from_iter((1..=60).map(|index| format!("main;{long};f{index} {index}\n")));
    std::fs::write(folder.path().join("in"), lines).unwrap();
    for view in ["functions --sort total", "tree", "tree --reverse", "stacks"] {
        let line = format!("stty cols 70; {} report in --view {view}", binary().display());
        let shown =
            succeed(plain("script").args(["-qec", &line, "/dev/null"]).current_dir(&folder));
        let rows = Vec::from_iter(shown.split_once("\r\n\r\n").unwrap().1.lines());
        assert!(rows.iter().all(|row| row.chars().count() <= 70) && shown.contains("…"), "{shown}");
        assert!(run(&folder, &format!("report in --view {view}"))[0].contains(&long));
    }
    let first = |words: &str| run(&folder, words)[0].lines().last().unwrap().to_owned();
    assert!(
        first("report in -n 1").ends_with(" f60")
            && first("report in -n 1 --sort total").ends_with("long")
    );
}

#[test]
fn an_option_that_changes_no_output_says_so() {
    let folder = scratch();
    std::fs::write(folder.path().join("in"), "main;a 2000\nmain;b 1000\n").unwrap();
    for (words, option) in [
        ("report in --reverse", "--reverse"),
        ("report in --group-by thread", "--group-by"),
        ("report in --lines", "--lines"),
        ("report in --view stacks --sort total", "--sort"),
        ("report in --reverse -o out.firefox.json.gz", "--reverse"),
        ("report in --split -o out.pb.gz", "--split"),
        ("diff in in --reverse", "--reverse"),
    ] {
        assert!(
            run(&folder, words)[1].contains(&format!("note: {option} does nothing")),
            "{words}"
        );
    }
    for words in ["report in --reverse --view tree", "report in --reverse -o out.txt -o out.svg"] {
        assert_eq!(run(&folder, words)[1], "");
    }
    let help = &run(&folder, "diff --help")[0];
    assert!(help.contains("markdown") && !help.contains("speedscope"), "{help}");
}

#[test]
fn a_master_s_busy_children_are_named_last_and_that_advice_works() {
    // The child ends with its parent's standard input.
    let script = "$0 600 > /dev/null & echo; read end; kill $!";
    let mut master = Running::start("sh", &["-c", script, &BETA.path()]);
    let options = ["-d", "1.5", "-e", "cpu-clock", "-p", &master.pid()];
    let [without, with] = [&[][..], &["--children"]].map(|more| record(&[&options, more].concat()));
    let top = bpfprof(&["top", "-d", "1.2", "-p", &master.pid()]).output().unwrap().stdout;
    master.release();
    master.wait();
    assert!(String::from_utf8_lossy(&top).contains("add --children"));
    let last = without.messages.lines().last().unwrap();
    assert!(
        last.starts_with("warning: children")
            && last.contains("(beta)")
            && last.ends_with("--children"),
        "{last}"
    );
    with.folded.assert_mostly(0.9, &["beta_work"]);
    let answer = with.messages.rsplit_once("  used  ").unwrap().1;
    assert!(
        answer.contains("CPUs\n  hottest") && with.warning("children-left-out").is_none(),
        "{answer}"
    );
    assert_refused(&bpfprof(&["--children", "-o", "-"]).output().unwrap(), 2, &["--pid"]);
}
