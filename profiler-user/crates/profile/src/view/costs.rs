//! A view as a table of functions.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use super::View;
use crate::Interner;

/// One function's weight: in its own code, and with all that it calls.
#[derive(Debug, PartialEq)]
pub struct Cost {
    /// As in a folded stack.
    pub name: String,
    pub own: u64,
    pub total: u64,
}

/// Every function in the view, the hottest first.
pub fn costs(view: &View) -> Vec<Cost> {
    // A function is one row of the table whether it ran in a task or in an interrupt.
    let mut names = Interner::default();
    let rows: Vec<_> = (view.frames.iter())
        .map(|frame| frame.is_code().then(|| names.intern(frame.folded())))
        .collect();
    let mut costs: Vec<Cost> = names
        .into_list()
        .iter()
        .map(|name| Cost { name: name.clone(), own: 0, total: 0 })
        .collect();
    let mut last_seen_in = vec![usize::MAX; costs.len()];
    for (index, (frames, weight)) in view.stacks.iter().enumerate() {
        let functions = frames.iter().rev().filter_map(|frame| rows[frame.index()]);
        for (depth, function) in functions.enumerate() {
            let cost = &mut costs[function.index()];
            cost.own += if depth == 0 { *weight } else { 0 };
            // Recursion counts once.
            if std::mem::replace(&mut last_seen_in[function.index()], index) != index {
                cost.total += weight;
            }
        }
    }
    costs.sort_by(|a, b| (b.own, b.total, &a.name).cmp(&(a.own, a.total, &b.name)));
    costs
}

/// The functions with the most weight in their own code, for much less work than [`costs`].
pub fn hottest(view: &View, at_most: usize) -> Vec<(String, u64)> {
    let mut own = FxHashMap::<_, u64>::default();
    for (frames, weight) in &view.stacks {
        let mut inward = frames.iter().rev().map(|id| &view.frames[*id]);
        if let Some(frame) = inward.find(|frame| frame.is_code()) {
            *own.entry([frame.name.as_str(), frame.suffix()]).or_default() += weight;
        }
    }
    let mut own = Vec::from_iter(own.into_iter().map(|(name, weight)| (Reverse(weight), name)));
    if at_most < own.len() {
        own.select_nth_unstable(at_most);
        own.truncate(at_most);
    }
    own.sort_unstable();
    own.into_iter().map(|(Reverse(weight), name)| (name.concat(), weight)).collect()
}

#[test]
fn the_hottest_are_those_that_head_the_table() {
    let view = View::of(&crate::example::mixed(), &Default::default());
    let table = Vec::from_iter(costs(&view).into_iter().map(|it| (it.name, it.own)));
    assert_eq!(hottest(&view, 3), table[..3]);
    assert_eq!(hottest(&view, 99), table[..6]);
}

#[test]
fn recursion_counts_once_in_a_total() {
    let profile = crate::example::profile(&[("p;main;walk;walk", 3), ("p;main;walk;visit", 4)]);
    let costs = costs(&View::of(&profile, &Default::default()));
    let rows: Vec<_> = costs.iter().map(|it| (it.name.as_str(), it.own, it.total)).collect();
    assert_eq!(rows, [("visit", 4, 4), ("walk", 3, 7), ("main", 0, 7)]);
}
