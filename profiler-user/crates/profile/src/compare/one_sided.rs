//! Finds the processes that only one side of a comparison has.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::text::{frame, ratio};
use crate::{Profile, view};

/// A process with less of its side than this is not worth naming.
const MIN_SHARE: f64 = 0.01;

#[derive(Debug, PartialEq, Serialize)]
pub struct ProcessShare {
    pub name: String,
    pub share: f64,
}

/// Returns the cost of each process. Another tool's profile names none, but folded stacks often have one as their root.
fn costs(runs: &[Profile]) -> BTreeMap<String, u64> {
    let mut costs = BTreeMap::<_, u64>::new();
    for run in runs {
        for row in run
            .rows
            .iter()
            .filter(|row| row.events() > 0 && run.stacks[row.stack].interrupt.is_none())
        {
            let root = || {
                run.stacks[row.stack]
                    .frames
                    .last()
                    .map(|root| view::function_name(run, &run.locations[*root]))
            };
            let name = if run.recording.foreign {
                root()
            } else {
                Some(run.tasks[row.task].process.as_str().into())
            };
            let sum = costs.entry(name.unwrap_or_default()).or_default();
            *sum = sum.saturating_add(row.events());
        }
    }
    costs.into_iter().map(|(name, cost)| (frame(&name), cost)).collect()
}

/// Returns the processes that only `before` has and those that only `after` has, the busiest first.
pub fn processes(before: &[Profile], after: &[Profile]) -> [Vec<ProcessShare>; 2] {
    let sides = [before, after].map(costs);
    [0, 1].map(|index| {
        let total = sides[index].values().fold(0u64, |sum, cost| sum.saturating_add(*cost));
        let own = sides[index].iter().filter(|(name, _)| !sides[1 - index].contains_key(*name));
        let shares = own.map(|(name, cost)| ProcessShare {
            name: name.clone(),
            share: ratio(*cost, total).unwrap_or(0.0),
        });
        let mut shares = Vec::from_iter(shares.filter(|process| process.share >= MIN_SHARE));
        shares.sort_by(|a, b| b.share.total_cmp(&a.share));
        shares
    })
}

#[test]
fn a_busy_process_that_the_other_side_lacks_is_named() {
    let before = crate::example::profile(&[("web;f", 600), ("backup;f", 395), ("cron;f", 5)]);
    let after = crate::example::profile(&[("web;g", 1000)]);
    assert_eq!(
        processes(&[before], &[after]),
        [vec![ProcessShare { name: "backup".into(), share: 0.395 }], vec![]]
    );
}
