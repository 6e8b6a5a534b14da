//! Every failed walk is counted under its reason, and `-v` explains it from the kernel's side.

use bpfprof_tests::programs::{DEEP, FRAMES};
use bpfprof_tests::record;

#[test]
fn a_walk_that_lacks_a_table_is_counted_and_explained() {
    let recorded = record(&[
        "-v",
        "-e",
        "cpu-clock",
        "-F",
        "199",
        "--interrupts",
        "inline",
        "--",
        &FRAMES.path(),
        "misled",
        "2",
    ]);
    let in_code_without_table =
        recorded.folded.weight_where(|frames| frames == ["frames", "[broken stack]", "[unknown]"]);
    assert!(recorded.folded.share(in_code_without_table) > 0.6, "{}", recorded.folded);
    let counted = recorded.figure("unwind_errors/no_unwind_table") as u64;
    // The first samples in the new code may fail for another reason: the kernel lacks its mapping.
    assert!(counted > in_code_without_table * 9 / 10, "{}", recorded.summary);
    let reasons = recorded.summary["unwind_errors"].as_object().unwrap().iter();
    let walk_errors = reasons.filter(|(reason, _)| !reason.starts_with("unsymbolized_"));
    let all_counted: u64 = walk_errors.map(|(_, samples)| samples.as_u64().unwrap()).sum();
    assert_eq!(all_counted, recorded.folded.under(&["[broken stack]"]), "{}", recorded.summary);
    // A sample in an interrupt counts only for its handler's frames, so those are left out here.
    let unknown = recorded.view(&["--interrupts", "hide"]).under(&["[unknown]"]);
    let unsymbolized = recorded.figure("unwind_errors/unsymbolized_outside_any_file") as u64;
    assert!(unknown > 100 && unsymbolized >= unknown, "{unknown}\n{}", recorded.summary);

    let explanations = recorded
        .messages
        .lines()
        .filter(|line| line.starts_with("bpf: ") && line.contains("the walk stopped at 0x"));
    let (deferred, failed): (Vec<&str>, Vec<&str>) =
        explanations.partition(|line| line.ends_with("deferred to userspace"));
    assert!(!deferred.is_empty() && !failed.is_empty(), "{}", recorded.messages);
    assert!(
        (failed.len() as u64) < counted / 4,
        "a repeated failure is explained once\n{}",
        recorded.messages
    );
}

#[test]
fn a_stack_that_is_too_deep_is_counted_and_explained() {
    let recorded = record(&[
        "-v",
        "-e",
        "cpu-clock",
        "-F",
        "99",
        "--unwind",
        "fp",
        "--interrupts",
        "inline",
        "--",
        &DEEP.path(),
        "1",
        "5000",
    ]);
    assert!(recorded.folded.share_under(&["[truncated]"]) > 0.5, "{}", recorded.folded);
    assert_eq!(
        recorded.figure("unwind_errors/too_deep") as u64,
        recorded.folded.under(&["[truncated]"])
    );
    let explanation = "at depth 1024, because the stack has more frames than a sample can hold\n";
    assert!(recorded.messages.contains(explanation), "{}", recorded.messages);
}
