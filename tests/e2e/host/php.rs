//! What PHP's walk must get right in each version and build.

use bpfprof_tests::folded::assert_share;
use bpfprof_tests::programs::{ALPHA, source};
use bpfprof_tests::scripts::{Interpreter, PHP};
use bpfprof_tests::{Folded, Recorded, record, scratch, sh, target_dir, test_with_each, within};

#[track_caller]
fn assert_has_script_frames(recorded: &Recorded) {
    assert!(recorded.figure("runtimes/0/script_frames") > 0.9, "{}", recorded.messages);
}

test_with_each!(PHP, a_loop_that_calls_nothing_is_charged_to_its_own_line);
fn a_loop_that_calls_nothing_is_charged_to_its_own_line(php: Interpreter) {
    let recorded = php.record("lines");
    assert_has_script_frames(&recorded);
    let folded = recorded.view(&["-U", "--lines"]).only(&[&PHP.frame_at("calls.php", "top")]);
    for (mark, share) in [("light", 0.25), ("heavy", 0.75)] {
        assert_share(
            mark,
            folded.share_under(&[&PHP.frame_at("lines", mark)]),
            share,
            folded.total(),
        );
    }
}

test_with_each!(PHP, a_generator_stands_on_those_that_yield_from_it);
fn a_generator_stands_on_those_that_yield_from_it(php: Interpreter) {
    let folded = php.record("generators").view(&["-U", "--lines"]);
    let frames = [("source", "source"), ("relay", "relay"), ("producer", "produce")];
    let [source, relay, producer] = frames.map(|(function, mark)| PHP.frame_at(function, mark));
    folded.assert_mostly(0.9, &[&source, &relay, &producer]);
}

test_with_each!(PHP, nested_fibers_have_complete_stacks: matrix_8_1 "8.1", matrix_8_5 "8.5", matrix_thread_safe "zts");
fn nested_fibers_have_complete_stacks(php: Interpreter) {
    let recorded = php.record_with("fibers", &["--frames", "all"]);
    recorded.assert_complete(0.95);
    let folded = recorded.folded;
    let resume = "Fiber::resume_[j]";
    let calls = [
        "__libc_start_main",
        "fibers_[j]",
        resume,
        "make_fcontext",
        "outer_fiber_[j]",
        resume,
        "inner_fiber_[j]",
    ];
    assert!(folded.share_under(&calls) > 0.9, "{folded}");
}

test_with_each!(PHP, code_at_a_reused_address_keeps_its_own_name);
fn code_at_a_reused_address_keeps_its_own_name(php: Interpreter) {
    let folded = php.record("reuse").folded.only(&["spin_[j]"]);
    let code_of = |function: &str| {
        let line = PHP.line_of(function);
        folded
            .along(&[&format!("{function}_[j]"), &format!("calls.php({line}) : eval()'d code_[j]")])
    };
    assert_eq!(code_of("first") + code_of("second"), folded.total(), "{folded}");
    assert_share("first", folded.share(code_of("first")), 0.5, folded.total());
}

#[test]
fn names_have_no_limit_on_their_total_and_long_ones_are_read_from_the_process() {
    let folded = PHP.debian().record("long_names").folded.only(&["spin_[j]"]);
    let has_all = |frames: &[&str]| {
        (1..=100).all(|number| {
            frames[frames.len() - 102 + number].starts_with(&format!("f{number}_xxx"))
        })
    };
    let leaves = folded.weight_where(|frames| frames.ends_with(&["spin_[j]"]));
    assert_eq!(
        folded.weight_where(|frames| frames.ends_with(&["spin_[j]"]) && has_all(frames)),
        leaves
    );
    assert!(leaves > 200, "{folded}");
}

#[test]
fn new_executable_memory_costs_no_script_frames() {
    let recorded = PHP.debian().record("regex");
    assert_has_script_frames(&recorded);
    assert!(
        recorded.folded.share_under(&["calls.php_[j]", "regex_[j]"]) > 0.9,
        "{}",
        recorded.folded
    );
}

#[test]
fn a_script_past_the_limit_keeps_its_inner_frames_and_says_so() {
    let recorded = PHP.debian().record("too_deep");
    let calls = [vec!["[truncated]", "execute_ex"], vec!["descend_[j]"; 1023], vec!["spin_[j]"]];
    recorded.folded.only(&["spin_[j]"]).assert_mostly(1.0, &calls.concat());
    assert!(recorded.figure("unwind_errors/too_deep") > 100.0);
}

#[test]
fn short_processes_have_their_frames_and_names() {
    let script = "function work() { for ($i = 0; $i < 2000000; $i++); } work();";
    let shell = "for n in $(seq 60); do /usr/bin/php8.2 -n -r \"$0\"; done";
    let folded = record(&["-U", "--", "sh", "-ec", shell, script]).folded.only(&["execute_ex"]);
    assert!(folded.share_under(&["work_[j]"]) > 0.9, "{folded}");
}

#[test]
fn the_summary_says_when_script_frames_are_missing() {
    let recorded = PHP.debian().record_with("lines", &["--unwind", "fp"]);
    assert_eq!(recorded.figure("runtimes/0/script_frames"), 0.0);
    assert!(recorded.messages.contains("PHP: 0.0% of"), "{}", recorded.messages);
}

#[test]
fn the_program_of_a_runtime_is_loaded_only_when_that_runtime_is_seen() {
    const LOADED: &str = "loaded the BPF program of the runtime php";
    let native = record(&["--", &ALPHA.path(), "0.3"]);
    assert!(
        !native.messages.contains(LOADED)
            && native.summary["runtimes"].as_array().unwrap().is_empty()
    );
    assert_eq!(PHP.debian().record("lines").messages.matches(LOADED).count(), 1);
}

#[test]
#[ignore = "runs with `cargo xtask test --matrix`"]
fn matrix_each_thread_of_an_embedded_php_has_its_own_frames() {
    let (folder, prefix) = (scratch(), within(target_dir(), "php-zts"));
    // The library gets a name that says nothing of PHP, so it is recognized by its symbols alone.
    let build = "cp $0/lib/libphp.so engine.so; ln -s engine.so libphp.so
        gcc -D_GNU_SOURCE $($0/bin/php-config --includes) $1 ./engine.so -Wl,-rpath,$PWD -pthread -o host";
    sh(&folder, build, &[&prefix, source("managed/embedded_php.c").to_str().unwrap()]);
    let recorded = record(&["-U", "--group-by", "thread", "--", &within(&folder, "host"), "1.5"]);
    for (own, other) in [("left", "right"), ("right", "left")] {
        let is_own = |line: &&str| line.starts_with(&format!("[thread {own} "));
        let lines = recorded.folded.text.split_inclusive('\n');
        let thread = Folded { text: lines.filter(is_own).collect() };
        assert!(
            thread.share_under(&["run", "execute_ex", &format!("{own}_[j]")]) > 0.9,
            "{thread}"
        );
        assert_eq!(thread.under(&[&format!("{other}_[j]")]), 0);
    }
}
