//! The rows of each tab.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Tab;
use crate::profile::summary::{Summary, ratio};
use crate::profile::text::{count, percent, printable};
use crate::profile::view::{self, Mode, View, costs};
use crate::profile::{Profile, Row};

const PLAIN_FUNCTIONS: usize = 20;
const PLAIN_OWNERS: usize = 5;

#[derive(Clone)]
pub struct Item {
    /// `caller` or `callee`, beside a function that was drilled into.
    pub role: &'static str,
    pub name: String,
    /// Own and total time; for a container or a process, time in the kernel and total time.
    pub weights: [u64; 2],
}

pub fn functions(view: &View, by_total: bool) -> Vec<Item> {
    let mut items = Vec::from_iter(costs(view).into_iter().map(|it| Item {
        role: "",
        name: it.name,
        weights: [it.own, it.total],
    }));
    items.sort_by_key(|item| Reverse(item.weights[usize::from(by_total)]));
    items
}

fn sorted(role: &'static str, weights: BTreeMap<String, [u64; 2]>) -> Vec<Item> {
    let mut items =
        Vec::from_iter(weights.into_iter().map(|(name, weights)| Item { role, name, weights }));
    items.sort_by_key(|item| Reverse(item.weights[1]));
    items
}

/// Who calls a function, and whom it calls, with the time spent through that very call.
pub fn neighbours(view: &View, function: &str) -> Vec<Item> {
    let names = Vec::from_iter(view.frames.iter().map(|it| it.is_code().then(|| it.folded())));
    let [mut callers, mut callees] = [BTreeMap::new(), BTreeMap::new()];
    for (frames, weight) in &view.stacks {
        let stack = Vec::from_iter(frames.iter().filter_map(|id| names[id.index()].as_deref()));
        let add = |to: &mut BTreeMap<String, [u64; 2]>, name: &str, is_own: bool| {
            let [own, total] = to.entry(name.into()).or_default();
            (*own, *total) = (*own + weight * u64::from(is_own), *total + weight);
        };
        // In a recursion, the outermost call has the caller and the innermost the callee.
        if let Some(at) = stack.iter().position(|name| *name == function).filter(|at| *at > 0) {
            add(&mut callers, stack[at - 1], stack.last() == Some(&function));
        }
        if let Some(at) =
            stack.iter().rposition(|name| *name == function).filter(|at| at + 1 < stack.len())
        {
            add(&mut callees, stack[at + 1], at + 2 == stack.len());
        }
    }
    [sorted("caller", callers), sorted("callee", callees)].concat()
}

/// An interrupt's work is not that of the task that it landed on.
pub(super) fn owner(profile: &Profile, row: &Row, tab: Tab) -> String {
    let task = &profile.tasks[row.task];
    let container = task.container.as_ref().map(|it| it.label());
    printable(&match (profile.stacks[row.stack].interrupt, tab) {
        (Some(_), _) => "[interrupts]".into(),
        (None, Tab::Containers) => container.unwrap_or("[host]".into()),
        (None, _) => format!(
            "{} ({}){}",
            task.process,
            task.pid,
            container.map_or(String::new(), |it| format!(" in {it}"))
        ),
    })
}

pub(super) fn owners(profile: &Profile, tab: Tab) -> Vec<Item> {
    let mut weights = BTreeMap::<_, [u64; 2]>::new();
    for row in profile.rows.iter().filter(|row| profile.weight(row) > 0) {
        let [kernel, total] = weights.entry(owner(profile, row, tab)).or_default();
        *kernel += if Mode::of(&profile.stacks[row.stack]) == Mode::User {
            0
        } else {
            profile.weight(row)
        };
        *total += profile.weight(row);
    }
    sorted("", weights)
}

pub fn heading(profile: &Profile, summary: &Summary) -> String {
    let recording = &profile.recording;
    let lost = if summary.lost_samples > 0 {
        format!(", {} lost", count(summary.lost_samples))
    } else {
        String::new()
    };
    printable(&format!(
        "{}, {} samples{lost}: {}",
        recording.describe_sampling(),
        count(summary.samples),
        recording.target
    ))
}

/// What is printed where there is no terminal.
pub fn plain_tables(profile: &Profile) -> String {
    let (summary, view) = (Summary::of(profile), View::of(profile, &view::Options::default()));
    let modes = summary
        .shares
        .named()
        .map(|(mode, share)| format!("{mode} {}", share.map_or("unseen".into(), percent)));
    let mut text = format!("{}\n{}\n", heading(profile, &summary), modes.join(", "));
    for ([first, name], items, rows) in [
        (["own", "function"], functions(&view, false), PLAIN_FUNCTIONS),
        (["kernel", "container"], owners(profile, Tab::Containers), PLAIN_OWNERS),
        (["kernel", "process"], owners(profile, Tab::Processes), PLAIN_OWNERS),
    ] {
        text += &format!("\n{first:>7} {:>7}  {name}\n", "total");
        for item in items.iter().take(rows) {
            let [first, total] =
                item.weights.map(|it| percent(ratio(it, view.total()).unwrap_or(0.0)));
            text += &format!("{first:>7} {total:>7}  {}\n", item.name);
        }
    }
    text + "\n"
}
