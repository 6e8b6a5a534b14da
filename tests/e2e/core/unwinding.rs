//! Stacks through code that has no frame pointers.
//!
//! In a guest, the unwind tables can take half a second to reach the kernel. Its workloads run longer and at a
//! lower rate, so that the ring has room for the snapshots of that time.

use bpfprof_tests::programs::{FRAMES, FRAMES_WITHOUT_TABLES};
use bpfprof_tests::{Folded, record, workload};

/// Records one mode of the program and returns its user stacks, nearly all of which must be
/// complete.
fn stacks(name: &str) -> Folded {
    stacks_for(name, &workload(1.0, 3.0), &workload(299.0, 99.0))
}

fn stacks_for(name: &str, seconds: &str, hertz: &str) -> Folded {
    let recorded = record(&[
        "-e",
        "cpu-clock",
        "-F",
        hertz,
        "-U",
        "--no-inline",
        "--",
        &FRAMES.path(),
        name,
        seconds,
    ]);
    recorded.assert_complete(0.98);
    recorded.folded
}

/// Returns the stacks in `function` whose walk did not fail.
fn complete(folded: &Folded, function: &str) -> Folded {
    let lines = folded.text.lines().filter(|line| !line.contains("[broken stack]"));
    Folded { text: lines.map(|line| format!("{line}\n")).collect() }.only(&[function])
}

/// Asserts that every complete stack in the last of `calls` has exactly these callers.
#[track_caller]
fn assert_always(folded: &Folded, calls: &[&str]) {
    complete(folded, calls[calls.len() - 1]).assert_mostly(1.0, calls);
}

#[test]
fn a_stack_through_libc_is_complete_from_the_first_sample() {
    let (seconds, hertz) = (workload(2.0, 5.0), workload(999.0, 99.0));
    let options = ["-e", "cpu-clock", "-F", &hertz, "--no-inline"];
    let recorded = record(&[&options[..], &["--", &FRAMES.path(), "sort", &seconds]].concat());
    let sorting = complete(&recorded.folded, "compare");
    assert_eq!(
        sorting.share_under(&["_start", "main", "outer", "inner", "qsort_r", "compare"]),
        1.0,
        "{sorting}"
    );
    recorded.assert_complete(0.995);
    assert!(recorded.total("deferred") < recorded.samples() * 3 / 4, "the kernel does the walking");

    let by_frame_pointers = record(&["--unwind", "fp", "--", &FRAMES.path(), "sort", "0.3"]).folded;
    assert_eq!(by_frame_pointers.under(&["main", "outer", "inner", "compare"]), 0);
}

#[test]
fn a_prologue_an_epilogue_and_a_bare_leaf_keep_their_caller() {
    // Each edge is one instruction, so it takes this long to have samples at all of them.
    let folded = stacks_for("edges", &workload(2.0, 8.0), &workload(299.0, 199.0));
    assert_always(&folded, &["main", "edges", "brief"]);
    assert_always(&folded, &["main", "edges", "brief", "leaf"]);
}

#[test]
fn wrappers_stubs_and_the_vdso_keep_their_caller() {
    let folded = stacks("library");
    assert_always(&folded, &["main", "library_calls", "getppid"]);
    assert!(folded.share_under(&["_start", "main", "library_calls"]) > 0.9, "{folded}");
}

#[test]
fn a_signal_handler_stands_on_what_it_interrupted() {
    let calls = ["_start", "main", "with_signal", "interrupted", "raise", "handler", "work"];
    assert_eq!(complete(&stacks("signal"), "work").share_under(&calls), 1.0);
    // Until the BPF program has the unwind tables, it sends a snapshot of only the handler's
    // alternate stack.
    let seconds = workload(2.0, 7.0);
    let alternate =
        record(&["-F", "199", "--no-inline", "--", &FRAMES.path(), "alternate", &seconds])
            .folded
            .only(&["work"]);
    assert!(alternate.share_under(&calls) > 0.8, "{alternate}");
}

#[test]
fn realigned_and_large_frames_are_crossed() {
    assert_always(&stacks("realigned"), &["main", "realigning", "realigned"]);
    // The snapshots of the large frame fill the ring soonest.
    let large = stacks_for("large", &workload(1.0, 8.0), &workload(299.0, 49.0));
    assert_always(&large, &["main", "large", "work"]);
}

#[test]
fn a_thread_reaches_its_own_root() {
    assert_always(&stacks("thread"), &["thread", "work"]);
}

#[test]
fn code_without_tables_a_fiber_and_generated_code_keep_their_callers() {
    let (program, seconds) = (FRAMES_WITHOUT_TABLES.path(), workload(0.7, 2.0));
    let script = "for name in sort fiber generated; do $0 $name $1; done";
    let options = ["-e", "cpu-clock", "-F", &workload(299.0, 99.0), "-U", "--no-inline", "--"];
    let folded = record(&[&options[..], &["sh", "-c", script, &program, &seconds]].concat())
        .folded
        .only(&["bare-frames"]);
    assert!(folded.share_under(&["[broken stack]"]) < 0.02, "{}", folded.only(&["[broken stack]"]));
    assert_eq!(
        complete(&folded, "inner").share_under(&["_start", "main", "outer", "inner"]),
        1.0,
        "{folded}"
    );
    assert_always(&folded, &["bare-frames", "fiber_start", "work"]);
    assert_always(&folded, &["main", "generating", "[unknown]"]);
}

#[test]
fn a_garbage_frame_pointer_invents_no_caller() {
    let recorded = record(&["--", &FRAMES.path(), "misled", "0.5"]);
    assert_eq!(recorded.folded.under(&["decoy"]), 0, "{}", recorded.folded);
    recorded.folded.assert_mostly(0.6, &["frames", "[broken stack]", "[unknown]"]);
}
