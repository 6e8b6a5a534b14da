//! Allocation probes, tracepoints and uprobes, on every kernel.

use bpfprof_tests::heap::{EVERY_ALLOCATION, assert_each_form_counts_once};
use bpfprof_tests::programs::HEAP;
use bpfprof_tests::record;

#[test]
fn each_allocating_function_counts_once_and_each_free_is_seen() {
    assert_each_form_counts_once(&record(
        &[EVERY_ALLOCATION, &["--", &HEAP.path(), "forms"]].concat(),
    ));
}

#[test]
fn a_tracepoint_and_a_uprobe_count_every_call() {
    let program = HEAP.path();
    for event in ["syscalls:sys_enter_fsync", &format!("uprobe:{program}:fsync")] {
        let recorded = record(&["-e", event, "--", &program, "fsync"]);
        let counts = ["save_often", "save_seldom"]
            .map(|caller| recorded.folded.along(&["main", caller, "fsync"]));
        assert_eq!((counts, recorded.samples()), ([300, 100], 400), "{event}\n{}", recorded.folded);
    }
}
