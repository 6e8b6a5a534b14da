//! Seeded simulations, in which the truth is known.

use super::*;
use crate::{Row, SampleType, Slice, Values, example};

const SHARES: [f64; 8] = [0.25, 0.3, 0.2, 0.1, 0.08, 0.05, 0.019, 0.001];

struct Random(u64);

impl Random {
    /// Returns a random number whose distribution is close to the standard normal one.
    fn normal(&mut self) -> f64 {
        let mut uniform = || {
            self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (self.0 >> 11) as f64 / (1u64 << 53) as f64
        };
        (0..12).map(|_| uniform()).sum::<f64>() - 6.0
    }

    /// Simulates a run of 60,000 samples, with each function's cost multiplied by `scale`. The
    /// costs vary by `wander` from slice to slice, and by `drift` from run to run.
    fn run(&mut self, scale: impl Fn(usize) -> f64, wander: f64, drift: f64) -> Profile {
        let names = Vec::from_iter((0..SHARES.len()).map(|index| format!("p;f{index}")));
        let mut profile =
            example::profile(&Vec::from_iter(names.iter().map(|name| (name.as_str(), 1))));
        for (function, row) in std::mem::take(&mut profile.rows).into_iter().enumerate() {
            let level = 1000.0 * SHARES[function] * scale(function) * (1.0 + drift * self.normal());
            for start in 0..60 {
                let mean = level * (1.0 + wander * self.normal());
                let samples = (mean + mean.max(0.0).sqrt() * self.normal()).round() as u64;
                profile.rows.push(Row {
                    slice: Slice { start, length: 1 },
                    samples,
                    values: Values::of(SampleType::Cpu, samples * 7),
                    ..row
                });
            }
        }
        profile
    }
}

fn compare(before: &[Profile], after: &[Profile], absolute: bool) -> Comparison {
    Comparison::of(
        before,
        after,
        &view::ViewOptions::default(),
        Method { absolute, inclusive: false },
    )
    .unwrap()
}

fn verdict(comparison: &Comparison, gate: Gate) -> (&'static str, Vec<&str>) {
    let (word, rises) = match gate.judge(comparison) {
        Verdict::Failed(rises) => ("failed", rises),
        Verdict::Undecided(rises) => ("undecided", rises),
        Verdict::Passed => return ("passed", Vec::new()),
        Verdict::TooFewSamples | Verdict::NoReference => return ("unjudged", Vec::new()),
    };
    let names = rises.functions.iter().map(|function| function.name.as_str());
    (word, names.chain(rises.total.then_some("the total")).collect())
}

fn above(limit: f64) -> Gate {
    Gate { function_limit: Some(limit), ..Gate::default() }
}

fn regressions(comparison: &Comparison, limit: f64) -> Vec<&str> {
    let (word, names) = verdict(comparison, above(limit));
    if word == "failed" { names } else { Vec::new() }
}

fn flagged(comparison: &Comparison) -> Vec<&str> {
    comparison
        .functions
        .iter()
        .filter(|change| change.significant)
        .map(|change| change.name.as_str())
        .collect()
}

#[test]
fn a_tenth_more_in_a_quarter_is_found_alone_on_a_slower_machine() {
    let mut random = Random(1);
    let slower = |function| 1.3 * if function == 0 { 1.1 } else { 1.0 };
    let trials = Vec::from_iter((0..100).map(|_| {
        compare(&[random.run(|_| 1.0, 0.0, 0.0)], &[random.run(slower, 0.0, 0.0)], false)
    }));
    assert!(trials.iter().filter(|trial| flagged(trial) == ["f0"]).count() >= 96);
    let holds_truth = |trial: &&Comparison| {
        trial.functions[0].low < Some(0.1) && trial.functions[0].high > Some(0.1)
    };
    assert!(trials.iter().filter(holds_truth).count() >= 98);
    assert!(
        trials.iter().all(|trial| (trial.total_change - 0.3325).abs() < 0.04
            && regressions(trial, 0.15).is_empty())
    );
}

#[test]
fn noise_between_slices_raises_few_false_alarms() {
    let mut random = Random(2);
    let mut run = || [random.run(|_| 1.0, 0.3, 0.0)];
    assert!((0..300).filter(|_| !flagged(&compare(&run(), &run(), false)).is_empty()).count() <= 7);
}

#[test]
fn noise_between_runs_is_seen_only_with_several_runs() {
    let mut random = Random(3);
    let mut alarms = |runs| {
        let mut side = || Vec::from_iter((0..runs).map(|_| random.run(|_| 1.0, 0.0, 0.05)));
        (0..100).filter(|_| !flagged(&compare(&side(), &side(), false)).is_empty()).count()
    };
    let (with_one, with_five) = (alarms(1), alarms(5));
    assert!(with_one > 50 && with_five <= 4, "{with_one} {with_five}");
}

#[test]
fn absolute_sees_what_all_functions_share() {
    let mut random = Random(4);
    let (before, after) = ([random.run(|_| 1.0, 0.0, 0.0)], [random.run(|_| 1.2, 0.0, 0.0)]);
    assert!(flagged(&compare(&before, &after, false)).is_empty());
    let absolute = compare(&before, &after, true);
    assert!(
        ["f0", "f1", "the total"].iter().all(|name| regressions(&absolute, 0.1).contains(name))
    );
}

#[test]
fn new_and_vanished_functions_leave_the_others_alone() {
    let before =
        [example::profile(&[("p;same", 5000), ("p;other", 3000), ("p;old", 2000), ("p;rare", 2)])];
    let after = [example::profile(&[("p;same", 5000), ("p;other", 3000), ("p;new", 8000)])];
    let comparison = compare(&before, &after, false);
    assert_eq!(flagged(&comparison), ["new", "old"]);
    assert_eq!(
        (comparison.functions[0].change, comparison.functions[1].change),
        (None, Some(-1.0))
    );
    assert_eq!(
        (regressions(&comparison, 0.4), regressions(&comparison, 0.5)),
        (vec!["new"], vec![])
    );
    assert!(comparison.assumes_independence);
}

#[test]
fn with_few_samples_it_says_how_many_it_would_take() {
    let few = [example::profile(&[("p;a", 100), ("p;b", 100)])];
    let needed = compare(&few, &few, false).samples_needed(0.05).unwrap();
    let enough = [example::profile(&[("p;a", needed / 2 + 1), ("p;b", needed / 2 + 1)])];
    assert!(
        needed > 10_000 && compare(&enough, &enough, false).smallest_visible_change < Some(0.051)
    );
}

#[test]
fn a_sliver_that_drifts_is_noise_and_one_that_explodes_is_not() {
    let with = |sliver| [example::profile(&[("p;a", 30_000), ("p;b", 30_000), ("p;c", sliver)])];
    assert!(flagged(&compare(&with(20), &with(110), false)).is_empty());
    assert!(flagged(&compare(&with(0), &with(40), false)).is_empty());
    assert_eq!(flagged(&compare(&with(5), &with(600), false)), ["c"]);
}

#[test]
fn a_program_that_is_slower_everywhere_fails_only_the_gate_of_the_total() {
    let mut random = Random(5);
    let slower =
        compare(&[random.run(|_| 1.0, 0.0, 0.0)], &[random.run(|_| 1.31, 0.0, 0.0)], false);
    let total = |limit| verdict(&slower, Gate { total_limit: Some(limit), ..above(0.3) });
    assert_eq!(verdict(&slower, above(0.3)).0, "passed");
    assert_eq!(total(0.1), ("failed", vec!["the total"]));
    assert_eq!((total(slower.total_change).0, total(0.4).0), ("undecided", "passed"));
}

#[test]
fn a_small_function_is_ignored_on_request_and_few_samples_decide_nothing() {
    let with = |large, small| [example::profile(&[("p;a", large), ("p;b", large), ("p;c", small)])];
    let wobbled = compare(&with(100_000, 200), &with(100_000, 1200), false);
    assert_eq!(verdict(&wobbled, above(0.1)), ("failed", vec!["c"]));
    assert_eq!(verdict(&wobbled, Gate { min_share: Some(0.01), ..above(0.1) }).0, "passed");
    let short = compare(&with(600, 0), &with(600, 0), false);
    assert_eq!(verdict(&short, above(0.05)), ("undecided", vec!["a", "b"]));
}

#[test]
fn a_function_that_starts_to_call_something_dear_shows_in_its_inclusive_cost() {
    let with = |more| {
        let stacks = [("p;main;f", 5000), ("p;main;f;copy", more), ("p;main;g;copy", 50_000)];
        [example::profile(&[&stacks[..], &[("p;main;h", 25_000), ("p;main;i", 20_000)]].concat())]
    };
    let by = |inclusive| {
        let method = Method { absolute: false, inclusive };
        Comparison::of(&with(0), &with(5000), &view::ViewOptions::default(), method).unwrap()
    };
    let (own, inclusive) = (by(false), by(true));
    assert_eq!((regressions(&own, 0.2), regressions(&inclusive, 0.2)), (vec![], vec!["f"]));
    assert!((inclusive.functions[0].change.unwrap() - 1.0).abs() < 0.01);
}

#[test]
fn unchanged_runs_that_drift_fail_the_gate_at_most_once_in_a_hundred() {
    let mut random = Random(6);
    let gate = Gate { total_limit: Some(0.05), min_share: Some(0.02), ..above(0.05) };
    let mut side = || Vec::from_iter((0..5).map(|_| random.run(|_| 1.0, 0.1, 0.05)));
    let fails = |_: &u32| verdict(&compare(&side(), &side(), false), gate).0 == "failed";
    assert!((0..100).filter(fails).count() <= 1);
}

#[test]
fn of_two_functions_that_have_nearly_all_the_time_the_one_that_changed_is_named() {
    let mut random = Random(11);
    // The first two functions take half of the time each, and the third a sliver.
    let mut run = |first: f64, speed: f64| {
        let shares = [0.5 * first, 0.5, 0.0005];
        [random.run(
            |function| speed * shares.get(function).unwrap_or(&0.0) / SHARES[function],
            0.0,
            0.0,
        )]
    };
    for _ in 0..30 {
        let before = run(1.0, 1.0);
        // The work is fixed; the time is fixed; the machine is faster. One that is faster by about
        // the rise gives the very samples that a fall of the other function gives.
        for speed in [1.0, 1.0 / 1.15, 0.6] {
            let comparison = compare(&before, &run(1.3, speed), false);
            assert_eq!(regressions(&comparison, 0.1), ["f0"], "{speed}");
            assert_eq!(comparison.sole_reference.as_deref(), Some("f1"));
        }
        let comparison = compare(&before, &run(0.7, 1.0), false);
        assert_eq!((flagged(&comparison), regressions(&comparison, 0.1)), (vec!["f0"], vec![]));
    }
}
