//! The frames of Node, with no flag. The flags here only keep V8 in one of its tiers.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use bpfprof_tests::builds::{
    Build, assert_annotated, assert_generations_stay_apart, assert_true_callers, busy_stacks,
    checked_generation, start_line,
};
use bpfprof_tests::java::busy_thread;
use bpfprof_tests::{Recorder, test_with_each_build};
use rustix::process::Signal;

const CHAIN: [&str; 4] = ["chain", "report", "total", "spin"];
const INTERPRETED: &str = "--no-opt --no-maglev --no-sparkplug";
/// Maglev's code in Node 24 does not say what it has inlined, and how long it runs depends on the machine.
const WITHOUT_MAGLEV: &str = "--no-maglev";
const CHURN: &str = "--expose-gc --single-threaded --no-maglev";
const CHURN_SAMPLING: &[&str] = &["-e", "cpu-clock", "-F", "999", "--attach", "none"];
const BASELINE: &str = "--no-opt --no-maglev --sparkplug";

fn usual_flags(node: Build) -> &'static str {
    if matches!(node, Build::Node(24)) { WITHOUT_MAGLEV } else { "" }
}

test_with_each_build!(Node, a_chain_has_every_function_and_line_in_each_tier);
fn a_chain_has_every_function_and_line_in_each_tier(node: Build) {
    let optimized = node.record("chain", usual_flags(node));
    node.assert_chain(&optimized, CHAIN);
    assert!(
        busy_thread(&optimized, &["-U"]).share_under(&["main_[j]", "total_[i]"]) > 0.9,
        "{}",
        optimized.folded
    );
    for flags in [INTERPRETED, BASELINE] {
        let recorded = node.record("chain", flags);
        node.assert_chain(&recorded, CHAIN);
        let handlers =
            recorded.folded.weight_where(|frames| frames.last().unwrap().ends_with("Handler"));
        assert_eq!(
            recorded.folded.share(handlers) > 0.3,
            flags == INTERPRETED,
            "{}",
            recorded.folded
        );
    }
}

test_with_each_build!(Node, a_prologue_an_epilogue_and_a_builtin_keep_their_caller);
fn a_prologue_an_epilogue_and_a_builtin_keep_their_caller(node: Build) {
    let callers = [
        ("edges", "main"),
        ("lefts", "edges"),
        ("left", "lefts"),
        ("rights", "edges"),
        ("right", "rights"),
    ];
    for flags in ["--no-turbo-inlining --no-maglev", BASELINE] {
        assert_true_callers(&busy_stacks(&node.record("edges", flags)), &callers);
    }
}

test_with_each_build!(Node, a_regular_expression_has_its_pattern);
fn a_regular_expression_has_its_pattern(node: Build) {
    let busy = busy_stacks(&node.record("match", WITHOUT_MAGLEV));
    assert!(busy.share_under(&["main", "match", r"RegExp: (\w+)\s\1\s+x\d"]) > 0.95, "{busy}");
}

test_with_each_build!(Node, an_addon_and_webassembly_call_back);
fn an_addon_and_webassembly_call_back(node: Build) {
    for (mode, middle, own) in [("native", "visit", "burn"), ("assembly", "[wasm]", "[wasm]")] {
        let busy = busy_stacks(&node.record(mode, WITHOUT_MAGLEV));
        let back = busy.share_under(&["node::Start", "main", mode, middle, "callback"]);
        let inside =
            busy.share(busy.only(&["main", mode]).weight_where(|frames| frames.ends_with(&[own])));
        assert_eq!(busy.under(&["0"]), 0, "{busy}");
        assert!(back > 0.1 && inside > 0.1 && back + inside > 0.9, "{back} and {inside}\n{busy}");
    }
}

test_with_each_build!(Node, a_worker_has_its_frames);
fn a_worker_has_its_frames(node: Build) {
    node.assert_chain(&node.record("worker", usual_flags(node)), CHAIN);
}

test_with_each_build!(Node, names_stay_right_while_the_collector_moves_and_frees_functions);
fn names_stay_right_while_the_collector_moves_and_frees_functions(node: Build) {
    // A function has a name only if it is read soon, so no other Node may take the CPUs, and this one gives way.
    static ALONE: Mutex<()> = Mutex::new(());
    let _turn = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
    let record = |flags: &str| {
        let running = start_line(&format!("nice {}", node.line("churn", flags)));
        bpfprof_tests::record(&[CHURN_SAMPLING, &["-d", "4", "-p", &running.pid()]].concat())
    };
    let recorded = record(CHURN);
    for (frames, _) in busy_stacks(&recorded).stacks() {
        checked_generation(&frames, ["even", "odd"]);
    }
    // Until the unwind tables have arrived, walks are deferred, and evaluated code has no names in those.
    let settled = busy_thread(&recorded, &["-U", "--frames", "all", "--from", "2"]);
    assert_generations_stay_apart(&bpfprof_tests::java::plain(&settled), ["even", "odd"]);

    // Now the collector runs nearly all the time, and moves everything.
    let busy = busy_stacks(&record(&format!("{CHURN} --stress-compaction")));
    let named = busy.weight_where(|frames| checked_generation(frames, ["even", "odd"]).is_some());
    assert!(named >= 20, "{busy}");
    assert!(busy.under(&["main", "churn", "v8::internal::Heap::CollectGarbage"]) >= 20, "{busy}");
}

#[test]
#[ignore = "runs with `cargo xtask test --matrix`"]
fn matrix_a_function_that_is_read_after_it_was_freed_has_no_name_of_a_later_one() {
    let running = Build::Node(24).start("churn", CHURN);
    let recorder = Recorder::start(&[CHURN_SAMPLING, &["-p", &running.pid()]].concat());
    std::thread::sleep(Duration::from_secs(1));
    // While bpfprof is stopped, the collector runs several times.
    for (signal, milliseconds) in [(Signal::STOP, 200), (Signal::CONT, 30)].repeat(16) {
        recorder.signal(signal);
        std::thread::sleep(Duration::from_millis(milliseconds));
    }
    let stacks = bpfprof_tests::java::plain(&recorder.stop().folded);
    assert!(
        stacks.weight_where(|frames| checked_generation(frames, ["even", "odd"]).is_some()) >= 20,
        "{stacks}"
    );
}

#[test]
fn a_builtin_has_its_name_and_its_callback() {
    let busy = busy_stacks(&Build::Node(0).record("sort", ""));
    assert!(busy.share_under(&["sort", "Builtins_ArrayPrototypeSort"]) > 0.9, "{busy}");
    assert!(busy.share_under(&["Builtins_ArrayPrototypeSort", "compare"]) > 0.05, "{busy}");
}

#[test]
fn a_collection_stands_on_the_function_that_allocated() {
    let busy = busy_stacks(&Build::Node(0).record("allocate", "--single-threaded-gc"));
    let collecting = busy.only(&["v8::internal::Heap::CollectGarbage"]);
    assert!(collecting.share_under(&["main", "allocate"]) > 0.9, "{collecting}");
}

#[test]
fn annotate_shows_the_line_of_each_instruction() {
    assert_annotated(Build::Node(0), "--no-turbo-inlining", "spin", "spin");
}
