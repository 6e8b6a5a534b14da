//! The frames of Node, with no flag. The flags here only keep V8 in one of its tiers.

use bpfprof_tests::builds::{
    Build, assert_annotated, assert_generations_stay_apart, assert_true_callers, busy_stacks,
};
use bpfprof_tests::java::busy_thread;
use bpfprof_tests::test_with_each_build;

const CHAIN: [&str; 4] = ["chain", "report", "total", "spin"];
const INTERPRETED: &str = "--no-opt --no-maglev --no-sparkplug";
/// Maglev's code in Node 24 does not say what it has inlined, and how long it runs depends on the machine.
const WITHOUT_MAGLEV: &str = "--no-maglev";
const BASELINE: &str = "--no-opt --no-maglev --sparkplug";

test_with_each_build!(Node, a_chain_has_every_function_and_line_in_each_tier);
fn a_chain_has_every_function_and_line_in_each_tier(node: Build) {
    let optimized = node.record("chain", "");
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
    node.assert_chain(&node.record("worker", ""), CHAIN);
}

test_with_each_build!(Node, names_stay_right_while_the_collector_moves_and_frees_functions);
fn names_stay_right_while_the_collector_moves_and_frees_functions(node: Build) {
    let flags = "--expose-gc --single-threaded --no-maglev";
    let running = node.start("churn", flags);
    let options =
        ["-e", "cpu-clock", "-d", "4", "-F", "999", "--attach", "none", "-p", &running.pid()];
    let recorded = bpfprof_tests::record(&options);
    drop(running);
    for (frames, _) in busy_stacks(&recorded).stacks() {
        bpfprof_tests::builds::checked_generation(&frames, ["even", "odd"]);
    }
    // Until the unwind tables have arrived, walks are deferred, and evaluated code has no names in those.
    let settled = busy_thread(&recorded, &["-U", "--frames", "all", "--from", "2"]);
    assert_generations_stay_apart(&bpfprof_tests::java::plain(&settled), ["even", "odd"]);

    // Now the collector runs nearly all the time, and moves everything.
    let busy = busy_stacks(&node.record("churn", &format!("{flags} --stress-compaction")));
    let named = busy.weight_where(|frames| {
        bpfprof_tests::builds::checked_generation(frames, ["even", "odd"]).is_some()
    });
    assert!(named >= 20, "{busy}");
    assert!(busy.under(&["main", "churn", "v8::internal::Heap::CollectGarbage"]) >= 20, "{busy}");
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
