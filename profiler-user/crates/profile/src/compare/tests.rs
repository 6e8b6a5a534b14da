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
    Comparison::of(before, after, &view::ViewOptions::default(), absolute).unwrap()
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
    assert!(trials.iter().all(|trial| (trial.total_change - 0.3325).abs() < 0.04
        && trial.regressions(0.15, false).is_empty()));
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
        ["f0", "f1", "the total"].iter().all(|name| absolute.regressions(0.1, true).contains(name))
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
        (comparison.regressions(0.4, false), comparison.regressions(0.5, false)),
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
