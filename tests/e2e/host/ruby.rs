//! What Ruby's walk must get right in each version and build.

use bpfprof_tests::scripts::{
    Interpreter, RUBY, RUBY_CHAIN, assert_chain, assert_deep, assert_lines, assert_reuse,
};
use bpfprof_tests::{scratch, sh, target_dir, test_with_each, within};

const SPIN: &str = "Work.spin_[j]";

test_with_each!(RUBY, a_chain_has_its_qualified_names_and_lines);
fn a_chain_has_its_qualified_names_and_lines(ruby: Interpreter) {
    assert_chain(&ruby, RUBY_CHAIN);
}

test_with_each!(RUBY, each_loop_is_charged_to_its_own_line);
fn each_loop_is_charged_to_its_own_line(ruby: Interpreter) {
    assert_lines(&ruby, "Object#lines");
}

test_with_each!(RUBY, each_thread_has_its_own_frames_with_or_without_the_lock);
fn each_thread_has_its_own_frames_with_or_without_the_lock(ruby: Interpreter) {
    let recorded = ruby.record("threads");
    let (unlocked, locked) = (recorded.folded.only(&["deflate"]), recorded.folded.only(&[SPIN]));
    let block = "block in Object#threads_[j]";
    unlocked.assert_mostly(1.0, &[block, "Object#unlocked_[j]", "Zlib.deflate_[j]"]);
    locked.assert_mostly(1.0, &[block, "Object#locked_[j]", SPIN]);
    recorded.assert_complete(0.99);
}

test_with_each!(RUBY, a_fiber_has_its_own_frames);
fn a_fiber_has_its_own_frames(ruby: Interpreter) {
    let recorded = ruby.record("fibers");
    recorded
        .folded
        .assert_mostly(0.98, &["block in Object#fibers_[j]", "Object#in_fiber_[j]", SPIN]);
    recorded.assert_complete(0.99);
}

test_with_each!(RUBY, a_block_stands_on_the_c_methods_that_call_it);
fn a_block_stands_on_the_c_methods_that_call_it(ruby: Interpreter) {
    let c_methods = ["Enumerable#sort_by_[j]", "Array#each_[j]"];
    let calls = [&["Object#callback_[j]"], &c_methods[..], &["block in Object#callback_[j]", SPIN]];
    ruby.record("callback").folded.assert_mostly(0.98, &calls.concat());
}

test_with_each!(RUBY, a_c_method_stands_on_the_native_code_that_calls_it: matrix_2_7 "2.7", matrix_4_0 "4.0");
fn a_c_method_stands_on_the_native_code_that_calls_it(ruby: Interpreter) {
    let folded = ruby.record_with("nested", &["--frames", "all"]).folded;
    let is_right = |frames: &[&str]| {
        let position = |name: &str| frames.iter().position(|frame| frame.contains(name));
        let found = ["Array#sort", "qsort_r", "Array#<=>"].map(position);
        found.is_sorted() && found[0].is_some()
    };
    let comparing = folded.only(&["Array#<=>_[j]"]);
    assert!(comparing.share(comparing.weight_where(is_right)) > 0.98, "{comparing}");
}

test_with_each!(RUBY, garbage_collection_is_shown_as_such);
fn garbage_collection_is_shown_as_such(ruby: Interpreter) {
    let folded = ruby.record("garbage").folded;
    folded.assert_mostly(0.9, &["Object#garbage_[j]", "GC.start_[j]", "[garbage collection]_[j]"]);
}

test_with_each!(RUBY, five_hundred_frames_are_all_there);
fn five_hundred_frames_are_all_there(ruby: Interpreter) {
    assert_deep(ruby, ["Object#deep_[j]", "Object#descend_[j]", SPIN]);
}

test_with_each!(RUBY, code_at_a_reused_address_keeps_its_own_name);
fn code_at_a_reused_address_keeps_its_own_name(ruby: Interpreter) {
    assert_reuse(&ruby, SPIN, |caller| {
        [format!("Object#{caller}_[j]"), format!("of_{caller}_[j]")]
    });
}

#[test]
fn a_name_may_have_any_characters() {
    RUBY.debian().record("names").folded.assert_mostly(0.98, &["Object#価格_[j]", SPIN]);
}

test_with_each!(RUBY, the_code_of_yjit_is_the_method_that_it_compiled: matrix_3_3 "3.3", matrix_3_4 "3.4", matrix_4_0 "4.0");
fn the_code_of_yjit_is_the_method_that_it_compiled(ruby: Interpreter) {
    let recorded = ruby.with_options(&["--yjit", "--yjit-call-threshold=2"]).record("chain");
    // Only compiled code has no line, so this also shows that YJIT ran.
    let (folded, caller) =
        (recorded.view(&["-U", "--lines"]), RUBY.frame_at("Shop.total", "total"));
    let compiled = folded.weight_where(|frames| frames.ends_with(&[&caller, SPIN]));
    assert!(folded.share(compiled) > 0.98, "{folded}");
    recorded.assert_complete(0.99);
}

#[test]
#[ignore = "runs with `cargo xtask test --matrix`"]
fn matrix_a_stripped_ruby_that_exports_no_evaluator() {
    for version in ["3.3", "4.0"] {
        let (folder, prefix) = (scratch(), within(target_dir(), &format!("ruby-{version}")));
        let copy = "mkdir bin lib; cp $0/bin/ruby bin; ln -s $0/lib/* lib; rm lib/libruby.so.$1
            strip -o lib/libruby.so.$1 $0/lib/libruby.so.$1";
        sh(&folder, copy, &[&prefix, version]);
        assert_chain(&RUBY.at(within(&folder, "bin/ruby")), RUBY_CHAIN);
    }
}
