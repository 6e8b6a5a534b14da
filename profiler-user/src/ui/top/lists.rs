//! The rows of each tab.

use std::cmp::Reverse;

use bpfprof_profile::text::percent;
use bpfprof_profile::text::ratio;
use bpfprof_profile::view::Mode;
use bpfprof_profile::{Id, Profile};

use super::Tab;
use super::model::{Model, Name};

const PLAIN_FUNCTIONS: usize = 20;
const PLAIN_OWNERS: usize = 5;

#[derive(Clone, Copy)]
pub struct Item {
    /// `caller` or `callee`, beside a function that was drilled into.
    pub role: &'static str,
    pub name: Id<Name>,
    /// Own and total time; for a container or a process, time in the kernel and total time.
    pub weights: [u64; 2],
}

/// Two weights for each of the model's names.
struct Tally(Vec<[u64; 2]>);

impl Tally {
    fn new(model: &Model) -> Self {
        Self(vec![[0; 2]; model.names.len()])
    }

    /// To the total, and if `counts_first`, to the first weight too.
    fn add(&mut self, name: Id<Name>, weight: u64, counts_first: bool) {
        let [first, total] = &mut self.0[name.index()];
        (*first, *total) = (*first + weight * u64::from(counts_first), *total + weight);
    }

    /// The largest `order` first, and then by name.
    fn sorted(
        self,
        model: &Model,
        role: &'static str,
        order: impl Fn([u64; 2]) -> [u64; 2],
    ) -> Vec<Item> {
        let used = model.names.with_ids().zip(&self.0).filter(|(_, weights)| weights[1] > 0);
        let mut keys = Vec::from_iter(
            used.map(|((id, name), weights)| (Reverse(order(*weights)), name.rank, id)),
        );
        keys.sort_unstable_by_key(|(weights, rank, _)| (*weights, *rank));
        keys.into_iter()
            .map(|(.., name)| Item { role, name, weights: self.0[name.index()] })
            .collect()
    }
}

fn by_total([_, total]: [u64; 2]) -> [u64; 2] {
    [total, 0]
}

/// Each stack that is shown: its functions, innermost first, and its weight.
fn stacks(
    model: &Model,
) -> impl Iterator<Item = (impl DoubleEndedIterator<Item = Id<Name>> + Clone, u64)> {
    let shown = model.view.stacks.iter().filter(|(_, weight)| *weight > 0);
    shown.map(|(frames, weight)| {
        (frames.iter().rev().filter_map(|id| model.functions[id.index()]), *weight)
    })
}

pub fn functions(model: &Model, is_by_total: bool) -> Vec<Item> {
    let (mut tally, mut last_seen_in) = (Tally::new(model), vec![u32::MAX; model.names.len()]);
    for ((functions, weight), number) in stacks(model).zip(0..) {
        for (depth, function) in functions.enumerate() {
            // Recursion counts once.
            if std::mem::replace(&mut last_seen_in[function.index()], number) != number {
                tally.add(function, weight, depth == 0);
            }
        }
    }
    tally.sorted(model, "", |[own, total]| if is_by_total { [total, own] } else { [own, total] })
}

/// Who calls a function, and whom it calls, with the time spent through that very call.
pub fn neighbours(model: &Model, function: &str) -> Vec<Item> {
    let Some(function) = model.find(function) else { return Vec::new() };
    let (mut callers, mut callees) = (Tally::new(model), Tally::new(model));
    for (stack, weight) in stacks(model) {
        // In a recursion, the innermost call has the callee and the outermost the caller.
        let Some(depth) = stack.clone().position(|name| name == function) else { continue };
        if let Some(callee) = stack.clone().take(depth).last() {
            callees.add(callee, weight, depth == 1);
        }
        if let Some(caller) = stack.rev().take_while(|name| *name != function).last() {
            callers.add(caller, weight, depth == 0);
        }
    }
    [callers.sorted(model, "caller", by_total), callees.sorted(model, "callee", by_total)].concat()
}

pub(super) fn owners(model: &Model, tab: Tab) -> Vec<Item> {
    let mut tally = Tally::new(model);
    for row in model.rows.iter().filter(|row| row.is_shown) {
        tally.add(row.owner(tab), row.weight, row.mode != Mode::User);
    }
    tally.sorted(model, "", by_total)
}

/// What is printed where there is no terminal.
pub fn plain_tables(profile: Profile) -> String {
    let model = Model::new(profile);
    let modes = (model.shares.named())
        .map(|(mode, share)| format!("{mode} {}", share.map_or("unseen".into(), percent)));
    let mut text = format!("{}\n{}\n", model.heading, modes.join(", "));
    for ([first, name], items, rows) in [
        (["own", "function"], functions(&model, false), PLAIN_FUNCTIONS),
        (["kernel", "container"], owners(&model, Tab::Containers), PLAIN_OWNERS),
        (["kernel", "process"], owners(&model, Tab::Processes), PLAIN_OWNERS),
    ] {
        text += &format!("\n{first:>7} {:>7}  {name}\n", "total");
        for item in items.iter().take(rows) {
            let [first, total] =
                item.weights.map(|it| percent(ratio(it, model.total).unwrap_or(0.0)));
            text += &format!("{first:>7} {total:>7}  {}\n", model.names[item.name].text);
        }
    }
    text + "\n"
}

#[cfg(test)]
mod tests {
    use bpfprof_profile::example;
    use bpfprof_profile::view::{View, costs};

    use super::*;

    fn said(model: &Model, items: Vec<Item>) -> Vec<(String, [u64; 2])> {
        let label =
            |item: &Item| [item.role, &model.names[item.name].text].join(" ").trim().to_owned();
        items.iter().map(|item| (label(item), item.weights)).collect()
    }

    #[test]
    fn the_functions_of_what_is_shown_are_those_of_the_report() {
        let mut model = Model::new(example::mixed());
        for owner in
            [None, Some((Tab::Containers, "shop".into())), Some((Tab::Containers, "[host]".into()))]
        {
            model.show_only(owner.as_ref());
            let report = costs(&View::of(&model.shown(), &Default::default()));
            assert!(!report.is_empty());
            let report = Vec::from_iter(report.into_iter().map(|it| (it.name, [it.own, it.total])));
            assert_eq!(said(&model, functions(&model, false)), report);
        }
    }

    #[test]
    fn a_recursion_has_its_outermost_caller_and_its_innermost_callee() {
        let model =
            Model::new(example::profile(&[("p;main;walk;walk", 3), ("p;main;walk;walk;visit", 4)]));
        let expected = [("caller main".into(), [3, 7]), ("callee visit".into(), [4, 4])];
        assert_eq!(said(&model, neighbours(&model, "walk")), expected);
    }
}
