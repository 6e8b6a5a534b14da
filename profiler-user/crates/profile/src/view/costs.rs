//! Turns folded stacks into a table of functions.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use super::{FoldedStacks, ViewOptions, WaitFrames};
use crate::{Interner, Profile};

/// One function's self weight, and its total weight with all that it calls.
#[derive(Debug, PartialEq)]
pub struct FunctionCost {
    /// The name as a folded stack spells it.
    pub name: String,
    pub self_weight: u64,
    pub total: u64,
}

/// Returns every function in the stacks, by falling self weight.
pub fn costs(view: &FoldedStacks) -> Vec<FunctionCost> {
    // A function is one row of the table whether it ran in a task or in an interrupt.
    let mut names = Interner::default();
    let rows: Vec<_> = (view.frames.iter())
        .map(|frame| frame.is_code().then(|| names.intern(frame.folded())))
        .collect();
    let mut costs: Vec<FunctionCost> = names
        .into_list()
        .iter()
        .map(|name| FunctionCost { name: name.clone(), self_weight: 0, total: 0 })
        .collect();
    let mut last_seen_in = vec![usize::MAX; costs.len()];
    for (index, (frames, weight)) in view.stacks.iter().enumerate() {
        let functions = frames.iter().rev().filter_map(|frame| rows[frame.index()]);
        for (depth, function) in functions.enumerate() {
            let cost = &mut costs[function.index()];
            cost.self_weight += if depth == 0 { *weight } else { 0 };
            // A recursive function counts once in each stack.
            if std::mem::replace(&mut last_seen_in[function.index()], index) != index {
                cost.total += weight;
            }
        }
    }
    sorted(costs)
}

fn sorted(mut costs: Vec<FunctionCost>) -> Vec<FunctionCost> {
    costs.sort_by(|a, b| (b.self_weight, b.total, &a.name).cmp(&(a.self_weight, a.total, &b.name)));
    costs
}

/// Like [`costs`], where a wait is the self time of the call that blocked, and counts for none of its waker's functions.
pub fn costs_with_waits(profile: &Profile, options: &ViewOptions) -> Vec<FunctionCost> {
    let [calls, all] = [WaitFrames::UpToCall, WaitFrames::WithoutWaker]
        .map(|waits| costs(&FoldedStacks::of(profile, &ViewOptions { waits, ..options.clone() })));
    let calls = FxHashMap::from_iter(calls.into_iter().map(|cost| (cost.name, cost.self_weight)));
    let with_self = |cost: FunctionCost| FunctionCost {
        self_weight: calls.get(&cost.name).copied().unwrap_or(0),
        ..cost
    };
    sorted(all.into_iter().map(with_self).collect())
}

/// Returns the functions with the most self weight. This takes much less work than [`costs`].
pub fn hottest(view: &FoldedStacks, at_most: usize) -> Vec<(String, u64)> {
    let mut self_weight = FxHashMap::<_, u64>::default();
    for (frames, weight) in &view.stacks {
        let mut inward = frames.iter().rev().map(|id| &view.frames[*id]);
        if let Some(frame) = inward.find(|frame| frame.is_code()) {
            *self_weight.entry([frame.name.as_str(), frame.suffix()]).or_default() += weight;
        }
    }
    let mut self_weight =
        Vec::from_iter(self_weight.into_iter().map(|(name, weight)| (Reverse(weight), name)));
    if at_most < self_weight.len() {
        self_weight.select_nth_unstable(at_most);
        self_weight.truncate(at_most);
    }
    self_weight.sort_unstable();
    self_weight.into_iter().map(|(Reverse(weight), name)| (name.concat(), weight)).collect()
}

#[test]
fn the_hottest_are_those_that_head_the_table() {
    let view = FoldedStacks::of(&crate::example::mixed(), &Default::default());
    let table = Vec::from_iter(costs(&view).into_iter().map(|cost| (cost.name, cost.self_weight)));
    assert_eq!(hottest(&view, 3), table[..3]);
    assert_eq!(hottest(&view, 99), table[..6]);
}

#[test]
fn a_wait_is_the_self_time_of_the_call_that_blocked() {
    let wait =
        ("p;main;read@libc;__schedule_[k]", crate::Blocked::Sleeping, 0..5, Some("q;writer"));
    let options = ViewOptions { value: crate::Value::OFF_CPU, ..Default::default() };
    let costs = costs_with_waits(&crate::example::waits(&[wait]), &options);
    let rows =
        Vec::from_iter(costs.iter().map(|cost| (cost.name.as_str(), cost.self_weight, cost.total)));
    assert_eq!(rows, [("read", 5000, 5000), ("__schedule_[k]", 0, 5000), ("main", 0, 5000)]);
}

#[test]
fn recursion_counts_once_in_a_total() {
    let profile = crate::example::profile(&[("p;main;walk;walk", 3), ("p;main;walk;visit", 4)]);
    let costs = costs(&FoldedStacks::of(&profile, &Default::default()));
    let rows: Vec<_> =
        costs.iter().map(|cost| (cost.name.as_str(), cost.self_weight, cost.total)).collect();
    assert_eq!(rows, [("visit", 4, 4), ("walk", 3, 7), ("main", 0, 7)]);
}
