//! Picks the warning that matters most.

use bpfprof_profile::Warning;

/// These say that much of what was asked for is missing. The gravest is first.
const GRAVE: [&str; 8] = [
    "internal-error",
    Warning::CHILDREN_LEFT_OUT,
    "no-samples",
    "no-allocator",
    "lost-mappings",
    "lost-samples",
    "throttled",
    "alloc-limit",
];
/// These come with every recording on such a machine, or of such a runtime.
const ROUTINE: [&str; 5] =
    ["no-pmu", "other-events", "hardirq-not-visible", "guest-not-visible", "runtime-heap"];

/// Returns the warning to read first, unless all are routine, and the others in their order.
pub fn most_important(warnings: &[Warning]) -> (Option<&Warning>, Vec<&Warning>) {
    let rank = |warning: &&Warning| {
        let gravity = GRAVE.iter().position(|code| *code == warning.code).unwrap_or(GRAVE.len());
        (gravity, std::cmp::Reverse(warning.permille))
    };
    let first =
        warnings.iter().filter(|warning| !ROUTINE.contains(&&*warning.code)).min_by_key(rank);
    (first, warnings.iter().filter(|warning| Some(*warning) != first).collect())
}

#[test]
fn a_loss_comes_before_the_largest_share_and_a_routine_note_never_comes_first() {
    let warnings =
        [("no-pmu", 0.0), ("broken-stacks", 0.02), ("no-symbols", 0.415), ("throttled", 0.0)]
            .map(|(code, share)| Warning::about_share(code, share, String::new()));
    let first = |count| most_important(&warnings[..count]).0.map(|warning| warning.code.as_str());
    assert_eq!([1, 3, 4].map(first), [None, Some("no-symbols"), Some("throttled")]);
    assert_eq!(most_important(&warnings).1.len(), 3);
}
