//! The rows of each tab.

use std::cmp::Reverse;

use bpfprof_profile::text::{percent, percent_of};
use bpfprof_profile::{Id, Profile, Value};

use super::Tab;
use super::model::{Name, ProfileIndex};

const PLAIN_FUNCTIONS: usize = 20;
const PLAIN_OWNERS: usize = 5;

#[derive(Clone, Copy)]
pub struct ListItem {
    /// In the list for a function that was drilled into, this is `caller` or `callee`.
    pub role: &'static str,
    pub name: Id<Name>,
    /// A function's self and total weight. For a container or a process, its weight in the kernel
    /// or on the run queue, and its total weight.
    pub weights: [u64; 2],
}

/// The two weights of [`ListItem::weights`] for each of the model's names.
struct NameWeights(Vec<[u64; 2]>);

impl NameWeights {
    fn new(model: &ProfileIndex) -> Self {
        Self(vec![[0; 2]; model.names.len()])
    }

    /// Adds `weight` to a name's total, and with `counts_first`, to its first weight too.
    fn add(&mut self, name: Id<Name>, weight: u64, counts_first: bool) {
        let [first, total] = &mut self.0[name.index()];
        (*first, *total) = (*first + weight * u64::from(counts_first), *total + weight);
    }

    /// Returns the items by falling `order`, and then by name.
    fn sorted(
        self,
        model: &ProfileIndex,
        role: &'static str,
        order: impl Fn([u64; 2]) -> [u64; 2],
    ) -> Vec<ListItem> {
        let used = model.names.with_ids().zip(&self.0).filter(|(_, weights)| weights[1] > 0);
        let mut keys = Vec::from_iter(
            used.map(|((id, name), weights)| (Reverse(order(*weights)), name.rank, id)),
        );
        keys.sort_unstable_by_key(|(weights, rank, _)| (*weights, *rank));
        keys.into_iter()
            .map(|(.., name)| ListItem { role, name, weights: self.0[name.index()] })
            .collect()
    }
}

fn by_total([_, total]: [u64; 2]) -> [u64; 2] {
    [total, 0]
}

/// Returns each stack that is shown, as its functions, innermost first, and its weight.
fn stacks(
    model: &ProfileIndex,
) -> impl Iterator<Item = (impl DoubleEndedIterator<Item = Id<Name>> + Clone, u64)> {
    let shown = model.view.stacks.iter().filter(|(_, weight)| *weight > 0);
    shown.map(|(frames, weight)| {
        (frames.iter().rev().filter_map(|id| model.functions[id.index()]), *weight)
    })
}

pub fn functions(model: &ProfileIndex, is_by_total: bool) -> Vec<ListItem> {
    let (mut tally, mut last_seen_in) =
        (NameWeights::new(model), vec![u32::MAX; model.names.len()]);
    for ((functions, weight), number) in stacks(model).zip(0..) {
        for (depth, function) in functions.enumerate() {
            // A recursive function counts once in each stack.
            if std::mem::replace(&mut last_seen_in[function.index()], number) != number {
                tally.add(function, weight, depth == 0);
            }
        }
    }
    tally.sorted(
        model,
        "",
        |[self_weight, total]| {
            if is_by_total { [total, self_weight] } else { [self_weight, total] }
        },
    )
}

/// Returns a function's callers and callees, each with the weight of the stacks that have that very
/// call.
pub fn neighbours(model: &ProfileIndex, function: &str) -> Vec<ListItem> {
    let Some(function) = model.find(function) else { return Vec::new() };
    let (mut callers, mut callees) = (NameWeights::new(model), NameWeights::new(model));
    for (stack, weight) in stacks(model) {
        // For a recursive function, the callee is taken from its innermost frame and the caller
        // from its outermost.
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

pub(super) fn owners(model: &ProfileIndex, tab: Tab) -> Vec<ListItem> {
    let mut tally = NameWeights::new(model);
    for row in model.rows.iter().filter(|row| row.is_shown) {
        tally.add(row.owner(tab), row.weight, row.is_in_first_column);
    }
    tally.sorted(model, "", by_total)
}

/// Returns the tables that `top` prints when its output is not a terminal.
pub fn plain_tables(profile: Profile, value: Value) -> String {
    let model = ProfileIndex::new(profile, value);
    let modes = model
        .shares
        .map(|(mode, share)| format!("{mode} {}", share.map_or("unseen".into(), percent)));
    let mut text = format!("{}\n{}\n", model.heading, modes.join(", "));
    for ([first, name], items, rows) in [
        (["self", "function"], functions(&model, false), PLAIN_FUNCTIONS),
        ([model.owners_column(), "container"], owners(&model, Tab::Containers), PLAIN_OWNERS),
        ([model.owners_column(), "process"], owners(&model, Tab::Processes), PLAIN_OWNERS),
        ([model.owners_column(), "thread"], owners(&model, Tab::Threads), PLAIN_OWNERS),
    ] {
        text += &format!("\n{first:>7} {:>7}  {name}\n", "total");
        for item in items.iter().take(rows) {
            let [first, total] = item.weights.map(|weight| percent_of(weight, model.total));
            text += &format!("{first:>7} {total:>7}  {}\n", model.names[item.name].text);
        }
    }
    text + "\n"
}

#[cfg(test)]
mod tests {
    use bpfprof_profile::example;
    use bpfprof_profile::view::{FoldedStacks, costs};

    use super::*;

    fn said(model: &ProfileIndex, items: Vec<ListItem>) -> Vec<(String, [u64; 2])> {
        let label =
            |item: &ListItem| [item.role, &model.names[item.name].text].join(" ").trim().to_owned();
        items.iter().map(|item| (label(item), item.weights)).collect()
    }

    #[test]
    fn the_functions_of_what_is_shown_are_those_of_the_report() {
        let mut model = ProfileIndex::new(example::mixed(), Value::CPU);
        for owner in
            [None, Some((Tab::Containers, "shop".into())), Some((Tab::Containers, "[host]".into()))]
        {
            model.show_only(owner.as_ref());
            let report = costs(&FoldedStacks::of(&model.shown(), &Default::default()));
            assert!(!report.is_empty());
            let report = Vec::from_iter(
                report.into_iter().map(|cost| (cost.name, [cost.self_weight, cost.total])),
            );
            assert_eq!(said(&model, functions(&model, false)), report);
        }
    }

    #[test]
    fn a_recursion_has_its_outermost_caller_and_its_innermost_callee() {
        let model = ProfileIndex::new(
            example::profile(&[("p;main;walk;walk", 3), ("p;main;walk;walk;visit", 4)]),
            Value::CPU,
        );
        let expected = [("caller main".into(), [3, 7]), ("callee visit".into(), [4, 4])];
        assert_eq!(said(&model, neighbours(&model, "walk")), expected);
    }
}
