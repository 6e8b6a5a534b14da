//! Stacks through code that has no frame pointers.

use bpfprof_tests::programs::FRAMES;
use bpfprof_tests::{Folded, record};

/// The user halves of one of the program's modes, nearly all of which must be whole.
fn stacks(name: &str) -> Folded {
    let recorded = record(&[
        "-e",
        "cpu-clock",
        "-F",
        "299",
        "-U",
        "--no-inline",
        "--",
        &FRAMES.path(),
        name,
        "1",
    ]);
    assert!(
        recorded.figure("complete_stacks") >= 0.98,
        "{name}\n{}",
        recorded.folded.only(&["[broken stack]"])
    );
    recorded.folded
}

/// Asserts that every sample in `function` is under exactly these callers, from the root.
#[track_caller]
fn assert_always(folded: &Folded, calls: &[&str]) {
    let own = folded.only(&calls[calls.len() - 1..]);
    own.assert_mostly(1.0, calls);
    assert_eq!(own.under(&["[broken stack]"]), 0, "{own}");
}

#[test]
fn a_stack_through_libc_is_whole_from_the_first_sample() {
    let recorded = record(&["-e", "cpu-clock", "--no-inline", "--", &FRAMES.path(), "sort", "2"]);
    let sorting = recorded.folded.only(&["compare"]);
    assert_eq!(
        sorting.share_under(&["_start", "main", "outer", "inner", "qsort_r", "compare"]),
        1.0,
        "{sorting}"
    );
    assert!(
        recorded.figure("complete_stacks") >= 0.995,
        "{}",
        recorded.folded.only(&["[broken stack]"])
    );
    assert!(recorded.total("deferred") < recorded.samples() / 2, "the kernel does the walking");

    let by_frame_pointers = record(&["--unwind", "fp", "--", &FRAMES.path(), "sort", "0.3"]).folded;
    assert_eq!(by_frame_pointers.under(&["main", "outer", "inner", "compare"]), 0);
}

#[test]
fn a_prologue_an_epilogue_and_a_bare_leaf_keep_their_caller() {
    let folded = stacks("edges");
    assert_always(&folded, &["main", "edges", "brief"]);
    assert_always(&folded, &["main", "edges", "brief", "leaf"]);
}

#[test]
fn wrappers_stubs_and_the_vdso_keep_their_caller() {
    let folded = stacks("library");
    assert_always(&folded, &["main", "library_calls", "getppid"]);
    assert!(folded.share_under(&["_start", "main", "library_calls"]) > 0.9, "{folded}");
    assert_eq!(
        folded.weight_where(
            |frames| frames.last().unwrap().ends_with("@plt") && !frames.contains(&"_start")
        ),
        0
    );
}

#[test]
fn a_signal_handler_stands_on_what_it_interrupted() {
    let calls = ["_start", "main", "with_signal", "interrupted", "raise", "handler", "work"];
    assert_eq!(stacks("signal").only(&["work"]).share_under(&calls), 1.0);
    // Until the kernel has the tables, it sends only the stack that the handler is on.
    let alternate = record(&["-F", "199", "--no-inline", "--", &FRAMES.path(), "alternate", "2"])
        .folded
        .only(&["work"]);
    assert!(alternate.share_under(&calls) > 0.6, "{alternate}");
}

#[test]
fn realigned_and_large_frames_are_crossed() {
    assert_always(&stacks("realigned"), &["main", "realigning", "realigned"]);
    assert_always(&stacks("large"), &["main", "large", "work"]);
}

#[test]
fn a_thread_reaches_its_own_root() {
    assert_always(&stacks("thread"), &["thread", "work"]);
}

#[test]
fn a_garbage_frame_pointer_invents_no_caller() {
    let recorded = record(&["--", &FRAMES.path(), "misled", "0.5"]);
    assert_eq!(recorded.folded.under(&["decoy"]), 0, "{}", recorded.folded);
    recorded.folded.assert_mostly(0.6, &["frames", "[broken stack]", "[unknown]"]);
}
