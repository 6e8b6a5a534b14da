//! Picks the warning that matters most.

use bpfprof_profile::Warning;

/// These say that much of what was asked for is missing. The gravest is first.
const GRAVE: [&str; 8] = [
    "internal-error",
    "children-left-out",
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
        (gravity, std::cmp::Reverse(permille_affected(warning)))
    };
    let first =
        warnings.iter().filter(|warning| !ROUTINE.contains(&&*warning.code)).min_by_key(rank);
    (first, warnings.iter().filter(|warning| Some(*warning) != first).collect())
}

/// A warning about stacks or names starts with the share that it affects.
fn permille_affected(warning: &Warning) -> u32 {
    let figure = warning.message.trim_start_matches('>').split_once('%');
    figure.and_then(|(figure, _)| figure.replace('.', "").parse().ok()).unwrap_or(0)
}

#[test]
fn a_loss_comes_before_the_largest_share_and_a_routine_note_never_comes_first() {
    let warnings = [
        ("no-pmu", "no hardware counters"),
        ("broken-stacks", "2.0% of stacks"),
        ("no-symbols", "41.5% of frames"),
        ("throttled", "the target was throttled"),
    ]
    .map(|(code, message)| Warning::new(code, message));
    let first = |count| most_important(&warnings[..count]).0.map(|warning| warning.code.as_str());
    assert_eq!([1, 3, 4].map(first), [None, Some("no-symbols"), Some("throttled")]);
    assert_eq!(most_important(&warnings).1.len(), 3);
}
