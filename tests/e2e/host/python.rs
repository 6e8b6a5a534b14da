//! What CPython's walk must get right in each version and build.

use bpfprof_tests::programs::source;
use bpfprof_tests::scripts::{
    Interpreter, PYTHON, PYTHON_CHAIN, assert_chain, assert_deep, assert_lines, assert_reuse,
};
use bpfprof_tests::{record, scratch, sh, target_dir, test_with_each, within};

const EVALUATOR: &str = "_PyEval_EvalFrameDefault";

test_with_each!(PYTHON, a_chain_has_its_qualified_names_and_lines);
fn a_chain_has_its_qualified_names_and_lines(python: Interpreter) {
    assert_chain(&python, PYTHON_CHAIN);
}

test_with_each!(PYTHON, each_loop_is_charged_to_its_own_line);
fn each_loop_is_charged_to_its_own_line(python: Interpreter) {
    assert_lines(&python, "lines");
}

/// Before 3.11, a function within another has its plain name.
fn inner(frames: &[&str], outer: &str, name: &str) -> Option<usize> {
    let names = [format!("{name}_[j]"), format!("{outer}.<locals>.{name}_[j]")];
    frames.iter().position(|frame| names.iter().any(|name| name == frame))
}

test_with_each!(PYTHON, each_thread_has_its_own_frames_with_or_without_the_gil);
fn each_thread_has_its_own_frames_with_or_without_the_gil(python: Interpreter) {
    let recorded = python.record("threads");
    for (leaf, own, other) in
        [("deflate", "unlocked", "locked"), ("spin_[j]", "locked", "unlocked")]
    {
        let thread = recorded.folded.only(&[leaf]);
        let is_right = |frames: &[&str]| {
            inner(frames, "threads", own).is_some() && inner(frames, "threads", other).is_none()
        };
        assert_eq!(thread.share(thread.weight_where(is_right)), 1.0, "{thread}");
    }
    recorded.assert_complete(0.99);
}

test_with_each!(PYTHON, a_task_stands_on_its_loop_and_a_generator_on_its_reader);
fn a_task_stands_on_its_loop_and_a_generator_on_its_reader(python: Interpreter) {
    let folded = python.record("tasks").view(&["-U", "--frames", "script"]).only(&["spin_[j]"]);
    let is_right = |frames: &[&str]| {
        let found = ["serve", "fetch", "relay", "numbers"].map(|name| inner(frames, "tasks", name));
        let task = frames.iter().position(|frame| *frame == "Handle._run_[j]");
        found == [1, 2, 3, 4].map(|depth| Some(task? + depth)) && task.is_some()
    };
    assert_eq!(folded.share(folded.weight_where(is_right)), 1.0, "{folded}");
}

test_with_each!(PYTHON, a_callback_stands_on_the_c_that_calls_it);
fn a_callback_stands_on_the_c_that_calls_it(python: Interpreter) {
    let folded = python.record_with("callback", &["--frames", "all"]).folded.only(&["spin_[j]"]);
    let is_right = |frames: &[&str]| {
        let caller = frames.iter().position(|frame| *frame == "callback_[j]");
        caller.zip(inner(frames, "callback", "key")).is_some_and(|(caller, key)| {
            key > caller + 2
                && [caller, key].iter().all(|at| frames[..*at].contains(&EVALUATOR))
                && frames[key - 1] == EVALUATOR
        })
    };
    assert_eq!(folded.share(folded.weight_where(is_right)), 1.0, "{folded}");
}

test_with_each!(PYTHON, five_hundred_frames_are_all_there);
fn five_hundred_frames_are_all_there(python: Interpreter) {
    assert_deep(python, ["deep_[j]", "descend_[j]", "spin_[j]"]);
}

test_with_each!(PYTHON, a_name_may_have_any_characters);
fn a_name_may_have_any_characters(python: Interpreter) {
    python.record("names").folded.assert_mostly(0.98, &["𠮷_[j]", "価格_[j]", "größe_[j]"]);
}

test_with_each!(PYTHON, code_at_a_reused_address_keeps_its_own_name);
fn code_at_a_reused_address_keeps_its_own_name(python: Interpreter) {
    assert_reuse(&python, "spin_[j]", |caller| {
        [format!("{caller}_[j]"), format!("of_{caller}_[j]")]
    });
}

test_with_each!(PYTHON, a_forked_worker_has_the_frames_that_it_inherited: matrix_3_8 "3.8", matrix_3_15 "3.15");
fn a_forked_worker_has_the_frames_that_it_inherited(python: Interpreter) {
    let folder = scratch();
    let words = python.words(&folder, "worker");
    let words = words.iter().map(String::as_str);
    let folded = record(&Vec::from_iter(["-U", "--"].into_iter().chain(words))).folded;
    folded.assert_mostly(0.9, &["<module>_[j]", "worker_[j]", "spin_[j]"]);
}

fn embedded(prefix: &str, version: &str) {
    let (folder, prefix) = (scratch(), within(target_dir(), prefix));
    // The library gets a name that says nothing of Python, so it is recognized by its symbols alone.
    let build = "strip -o engine.so $0/lib/libpython$1.so.1.0; ln -s engine.so libpython$1.so.1.0; ln -s $0/lib lib
        gcc -no-pie -fno-pic -I $0/include/python$1 $2 ./engine.so -Wl,-rpath,$PWD -o host";
    sh(&folder, build, &[&prefix, version, source("managed/embedded_python.c").to_str().unwrap()]);
    // That takes a first sample, and the BPF program is loaded only then.
    let python = Interpreter { seconds: 12.0, ..PYTHON.at(within(&folder, "host")) };
    assert_chain(&python, PYTHON_CHAIN);
}

#[test]
fn a_stripped_library_in_a_program_of_another_name() {
    embedded("runtimes", "3.12");
}

#[test]
#[ignore = "runs with `cargo xtask test --matrix`"]
fn matrix_other_shared_libraries() {
    for version in ["3.9", "3.14", "3.14t"] {
        embedded(&format!("python-{version}"), version);
    }
}

#[test]
fn the_trampolines_of_x_perf_double_no_frame() {
    let python = PYTHON.at(within(target_dir(), "runtimes/bin/python3")).with_options(&["-Xperf"]);
    let running = python.start("chain");
    let recorded = record(&["-U", "-d", "1", "-F", "499", "-p", &running.pid()]);
    std::fs::remove_file(format!("/tmp/perf-{}.map", running.pid())).unwrap();
    let calls = ["<module>_[j]", "chain_[j]", "Shop.report_[j]", "Shop.total_[j]", "spin_[j]"];
    let folded = recorded.view(&["-U", "--frames", "script", "--group-by", "none"]);
    assert!(folded.share(folded.weight_where(|frames| frames == calls)) > 0.98, "{folded}");
    recorded.assert_complete(0.99);
}

#[test]
#[ignore = "runs with `cargo xtask test --matrix`"]
fn matrix_python_under_musl() {
    let python = PYTHON.installed("musl");
    let calls = ["chain_[j]", "Shop.report_[j]", "Shop.total_[j]", "spin_[j]"];
    python.record("chain").folded.assert_mostly(0.98, &calls);
}
