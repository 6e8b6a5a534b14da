//! Stacks that are too large for a snapshot, so that only the BPF program can walk them.

use bpfprof_tests::programs::{FIRST_PLUGIN, OTHER_PLUGIN, Program};
use bpfprof_tests::{Folded, record, scratch, within};

const LARGE_STACK: Program = Program::new("large_stack", "large_stack.c", "");

fn stacks(mode: &str, libraries: &[String]) -> Folded {
    let program = LARGE_STACK.path();
    let libraries = Vec::from_iter(libraries.iter().map(String::as_str));
    record(&[&["-U", "-F", "499", "--", &program, "3", mode][..], &libraries].concat()).folded
}

#[track_caller]
fn assert_complete_in(folded: &Folded, function: &str, share: f64) {
    let calls = [vec!["main"], vec!["descend"; 60], vec!["run", function]].concat();
    folded.only(&[function]).assert_mostly(share, &calls);
}

#[test]
fn three_hundred_hot_libraries_leave_a_large_stack_complete() {
    let folder = scratch();
    let libraries = Vec::from_iter((0..300).map(|number| within(&folder, &format!("{number}.so"))));
    for library in &libraries {
        std::fs::copy(FIRST_PLUGIN.path(), library).unwrap();
    }
    assert_complete_in(&stacks("still", &libraries), "first_work", 0.9);
}

#[test]
fn changing_executable_memory_leaves_a_large_stack_complete() {
    assert_complete_in(&stacks("mmap", &[FIRST_PLUGIN.path()]), "first_work", 0.9);
}

#[test]
fn a_library_that_is_replaced_under_a_large_stack_gets_its_own_rules() {
    let folded = stacks("reload", &[FIRST_PLUGIN.path(), OTHER_PLUGIN.path()]);
    for function in ["first_work", "other_work"] {
        assert_complete_in(&folded, function, 0.7);
        let is_broken_or_right =
            |frames: &[&str]| frames[1] == "[broken stack]" || frames.contains(&"main");
        let own = folded.only(&[function]);
        assert_eq!(own.weight_where(is_broken_or_right), own.total(), "{own}");
    }
}
