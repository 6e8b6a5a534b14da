//! What the tests of `--alloc` share.

use crate::{Folded, Recorded};

/// The options with which the totals are exact.
pub const EVERY_ALLOCATION: &[&str] = &["--alloc=1", "--alloc-limit", "none"];

pub fn allocated_and_retained(recorded: &Recorded) -> [Folded; 2] {
    ["allocated", "retained"].map(|value| recorded.view(&["--value", value]))
}

/// Asserts that each function allocated ten blocks of this size by itself, and that four of them were never freed.
#[track_caller]
pub fn assert_ten_and_four(recorded: &Recorded, functions: &[&str], size: u64) {
    let views = allocated_and_retained(recorded);
    for function in functions {
        let totals =
            views.each_ref().map(|view| view.weight_where(|frames| frames.ends_with(&[function])));
        assert_eq!(totals, [10 * size, 4 * size], "{function}\n{}{}", views[0], recorded.messages);
    }
}

/// Checks a recording of `heap forms`.
#[track_caller]
pub fn assert_each_form_counts_once(recorded: &Recorded) {
    let functions = "by_malloc by_calloc by_realloc_of_nothing by_realloc by_reallocarray by_memalign by_aligned_alloc by_valloc by_posix_memalign";
    assert_ten_and_four(recorded, &Vec::from_iter(functions.split(' ')), 1000);
    let in_forms = allocated_and_retained(recorded).map(|view| view.under(&["main", "forms"]));
    assert_eq!(in_forms, [9 * 10_000 + 20 * 100, 9 * 4000], "realloc frees the first blocks");
}
