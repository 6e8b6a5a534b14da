//! What Perl's walk must get right in each version.

use bpfprof_tests::scripts::{
    Interpreter, PERL, PERL_CHAIN, assert_chain, assert_deep, assert_lines, assert_reuse,
};
use bpfprof_tests::test_with_each;

const SPIN: &str = "main::spin_[j]";

test_with_each!(PERL, a_chain_has_its_qualified_names_and_lines);
fn a_chain_has_its_qualified_names_and_lines(perl: Interpreter) {
    assert_chain(&perl, PERL_CHAIN);
}

test_with_each!(PERL, each_loop_is_charged_to_its_own_line);
fn each_loop_is_charged_to_its_own_line(perl: Interpreter) {
    assert_lines(&perl, "main::lines");
}

test_with_each!(PERL, a_callback_stands_on_the_xs_that_calls_it);
fn a_callback_stands_on_the_xs_that_calls_it(perl: Interpreter) {
    let folded = perl.record("callback").folded.only(&[SPIN]);
    let is_right = |frames: &[&str]| {
        let from_caller = frames.iter().copied().skip_while(|frame| *frame != "main::callback_[j]");
        matches!(
            Vec::from_iter(from_caller)[..],
            [_, "[Util.so]" | "XS_List__Util_first", "main::__ANON___[j]", SPIN, ..]
        )
    };
    assert_eq!(folded.share(folded.weight_where(is_right)), 1.0, "{folded}");
}

test_with_each!(PERL, evals_and_sort_blocks_keep_their_callers);
fn evals_and_sort_blocks_keep_their_callers(perl: Interpreter) {
    let at = |function, mark| PERL.frame_at(function, mark);
    for (mode, caller, callee) in [
        ("blocks", at("main::blocks", "sort"), at("sort block", "sort")),
        ("catching", at("main::catching", "catching"), at("Tied::FETCH", "fetch")),
        ("strings", at("main::strings", "strings"), "(eval) ((eval):1)_[j]".into()),
    ] {
        let calls = [&at("calls.pl", "top"), &caller, &callee, &at("main::spin", "spin")];
        perl.record(mode).view(&["-U", "--lines"]).assert_mostly(0.98, &calls.map(String::as_str));
    }
}

test_with_each!(PERL, five_hundred_frames_are_all_there);
fn five_hundred_frames_are_all_there(perl: Interpreter) {
    assert_deep(perl, ["main::deep_[j]", "main::descend_[j]", SPIN]);
}

test_with_each!(PERL, code_at_a_reused_address_keeps_its_own_name);
fn code_at_a_reused_address_keeps_its_own_name(perl: Interpreter) {
    assert_reuse(&perl, SPIN, |caller| {
        [format!("main::{caller}_[j]"), format!("main::of_{caller}_[j]")]
    });
}

#[test]
fn a_name_may_have_any_characters() {
    PERL.debian()
        .record("names")
        .folded
        .assert_mostly(0.98, &["main::価格_[j]", "main::größe_[j]"]);
}
