//! The frames of Debian's Python, Ruby and Perl, which the BPF program of each runtime walks.

use bpfprof_tests::scripts::{
    PERL, PERL_CHAIN, PYTHON, PYTHON_CHAIN, RUBY, RUBY_CHAIN, assert_chain,
};

#[test]
fn python_has_its_functions_and_lines() {
    assert_chain(&PYTHON.debian(), PYTHON_CHAIN);
}

#[test]
fn ruby_has_its_methods_and_lines() {
    assert_chain(&RUBY.debian(), RUBY_CHAIN);
}

#[test]
fn ruby_has_its_c_methods_and_garbage_collection() {
    let folded = RUBY.debian().record("garbage").folded.only(&["Object#garbage_[j]"]);
    assert!(folded.share_under(&["GC.start_[j]", "[garbage collection]_[j]"]) > 0.5, "{folded}");
    let folded = RUBY.debian().record("callback").folded;
    folded.assert_mostly(0.9, &["Enumerable#sort_by_[j]", "Array#each_[j]"]);
}

#[test]
fn perl_has_its_subs_and_lines() {
    assert_chain(&PERL.debian(), PERL_CHAIN);
}
