//! Real Java programs, with async-profiler as the oracle.

use std::process::Command;

use bpfprof_tests::java::{Javac, Jdk, TOMCAT, plain};
use bpfprof_tests::programs::source;
use bpfprof_tests::shares::assert_hottest_agree;
use bpfprof_tests::{Folded, Recorded, Running, record, scratch, sh, target_dir, within};

/// Returns the option with which a JVM profiles itself from its start, into the file `theirs`.
fn agent() -> String {
    let library = within(target_dir(), "async-profiler/linux-x64/libasyncProfiler.so");
    format!("-agentpath:{library}=start,event=cpu,interval=3ms,collapsed,dot,file=theirs")
}

fn assert_complete_and_symbolized(recorded: &Recorded) {
    let folded = recorded.view(&["-U"]);
    let is_symbolized = |frames: &[&str]| {
        frames.last().is_some_and(|leaf| !leaf.starts_with('[') || !leaf.ends_with(']'))
    };
    let symbolized = folded.share(folded.weight_where(is_symbolized));
    let complete = recorded.figure("complete_stacks");
    println!("{complete:.4} complete and {symbolized:.4} symbolized, of {}", folded.total());
    recorded.assert_complete(0.99);
    assert!(symbolized >= 0.99, "{}\n{}", recorded.messages, folded.only(&["[unknown]"]));
}

/// A method has a package, and no native function has a dot after one of these.
fn method_of(frame: &str) -> Option<String> {
    let is_method =
        ["java.", "jdk.", "sun.", "com.", "org."].iter().any(|start| frame.starts_with(start));
    (is_method && !frame.contains("Lambda")).then(|| frame.into())
}

fn assert_agrees(recorded: &Recorded, folder: &tempfile::TempDir) {
    let theirs = Folded { text: std::fs::read_to_string(folder.path().join("theirs")).unwrap() };
    let ours = plain(&recorded.view(&["--interrupts", "inline"]));
    assert_hottest_agree((&ours, &method_of), (&theirs, &method_of));
}

#[test]
#[ignore = "runs with `cargo xtask test --matrix`"]
fn matrix_javac_agrees_with_async_profiler() {
    let javac = Javac::unpack();
    let compile = |options: &str| record(&["-F", "333", "--", "sh", "-c", &javac.script(options)]);
    assert_complete_and_symbolized(&compile(""));
    assert_agrees(&compile(&format!("-J{}", agent())), &javac.0);
}

#[test]
#[ignore = "runs with `cargo xtask test --matrix`"]
fn matrix_tomcat_has_complete_stacks_under_load() {
    let (folder, home) = (scratch(), Jdk::DEBIAN.home());
    sh(
        &folder,
        "$0/bin/javac -cp $1 -d . $2",
        &[&home, TOMCAT, source("java/Server.java").to_str().unwrap()],
    );
    let mut java = Command::new(home + "/bin/java");
    java.args(["-XX:-UsePerfData", "-cp", &format!("{TOMCAT}:."), "Server"]);
    let server = Running::spawn(java.current_dir(&folder).stderr(std::process::Stdio::null()));
    let url = format!("http://127.0.0.1:{}/", server.first_line);
    assert!(sh(&folder, "curl --noproxy '*' -sf $0", &[&url]).contains("<li>item 299: 93"));
    let _load = Running::start("sh", &["-c", "echo; exec wrk -t 1 -c 4 -d 600 $0", &url]);
    let recorded = record(&["-F", "499", "-d", "6", "-p", &server.pid()]);
    assert_complete_and_symbolized(&recorded);
    let served = [
        "java.lang.Thread.run",
        "org.apache.catalina.connector.CoyoteAdapter.service",
        "Server.doGet",
    ];
    assert!(plain(&recorded.folded).share_under(&served) > 0.2, "{}", recorded.folded);
}
