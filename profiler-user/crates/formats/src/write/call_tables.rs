//! The tables of `--view tree` and `--view stacks`.

use std::cmp::Reverse;

use bpfprof_profile::text::{count, percent, percent_of};
use bpfprof_profile::view::{self, FoldedStacks, ViewOptions, WaitFrames};

use super::Drawing;
use super::table::{Sort, heading, weight_title};
use super::text_table::TextTable;

/// Without `--limit`, a tree has at most this many calls, and none with less than this share.
const TREE_ROWS: usize = 200;
const MIN_SHARE_IN_TREE: f64 = 0.005;
const STACKS: usize = 10;
/// A stack's frames are wrapped at this width, unless a terminal leaves them less.
const FRAMES_WIDTH: usize = 100;
/// The room for the figures before them.
const FIGURES_WIDTH: usize = 20;

/// A wait ends at the call that blocked, as it does in the table of functions.
fn stacks_of(drawing: &Drawing, reverse: bool) -> FoldedStacks {
    let options = ViewOptions { waits: WaitFrames::UpToCall, reverse, ..drawing.options.clone() };
    FoldedStacks::of(&drawing.profile, &options)
}

/// A node's only child stands directly beneath it, so that a deep stack does not run off to the right.
pub fn tree(drawing: &Drawing) -> TextTable {
    let view = stacks_of(drawing, drawing.options.reverse);
    let total = view.total();
    let (least, limit) = match drawing.limit {
        Some(limit) => (1, limit),
        None => ((total as f64 * MIN_SHARE_IN_TREE).ceil() as u64, TREE_ROWS),
    };
    let nodes = view::tree(&view, least, limit);
    // Each pending node has the prefix of its own line, and that of the lines beneath it.
    let (mut rows, mut pending) = (Vec::new(), vec![(&nodes[0], String::new(), String::new())]);
    while let Some((node, own, beneath)) = pending.pop() {
        if let Some(frame) = node.frame {
            let figures = [
                percent_of(node.self_weight, total),
                percent_of(node.total, total),
                drawing.profile.recording.format_weight(drawing.options.value, node.total),
            ];
            let shown = figures.into_iter().skip(usize::from(view.reverse));
            rows.push(Vec::from_iter(shown.chain([own + &view.frames[frame].folded()])));
        }
        let mut children = Vec::from_iter(node.children.iter().map(|index| &nodes[*index]));
        if drawing.sort == Some(Sort::SelfWeight) {
            children.sort_by_key(|child| Reverse(child.self_weight));
        }
        for (index, child) in children.iter().enumerate().rev() {
            let [own, next] = match children.len() {
                1 => ["", ""],
                count if index + 1 == count => ["└ ", "  "],
                _ => ["├ ", "│ "],
            };
            pending.push((child, format!("{beneath}{own}"), format!("{beneath}{next}")));
        }
    }
    let mut notes = heading(drawing);
    let (direction, weight) =
        (if view.reverse { "callers" } else { "callees" }, weight_title(drawing));
    notes.push(match drawing.limit {
        Some(_) => format!("Each function has its {direction} beneath it."),
        None => format!(
            "Each function has its {direction} beneath it. These are at most {TREE_ROWS} calls of {} or more; -n lists others.",
            percent(MIN_SHARE_IN_TREE)
        ),
    });
    let titles = ["self", "total", &weight, "function"].into_iter().skip(usize::from(view.reverse));
    let header = Vec::from_iter(titles.map(str::to_owned));
    TextTable { notes, numbers: header.len() - 1, header, rows }
}

pub fn stacks(drawing: &Drawing) -> TextTable {
    let view = stacks_of(drawing, false);
    let (total, ranks) = (view.total(), view.frame_ranks());
    let mut stacks = Vec::from_iter(&view.stacks);
    stacks.sort_unstable_by(|(a, a_weight), (b, b_weight)| {
        let rank = |id: &bpfprof_profile::Id<view::Frame>| ranks[id.index()];
        b_weight.cmp(a_weight).then_with(|| a.iter().map(rank).cmp(b.iter().map(rank)))
    });
    stacks.truncate(drawing.limit.unwrap_or(STACKS));
    let width = drawing.width.map_or(FRAMES_WIDTH, |width| width.saturating_sub(FIGURES_WIDTH));
    let mut rows = Vec::new();
    for (frames, weight) in &stacks {
        let mut names = frames.iter().rev().map(|id| view.frames[*id].folded());
        let amount = drawing.profile.recording.format_weight(drawing.options.value, *weight);
        rows.push(vec![percent_of(*weight, total), amount, names.next().unwrap_or_default()]);
        for name in names {
            match rows.last_mut().and_then(|row| row.last_mut()) {
                Some(line) if line.len() + name.len() + 3 <= width => {
                    *line += &format!(" < {name}")
                }
                _ => rows.push(vec![String::new(), String::new(), format!("  < {name}")]),
            }
        }
    }
    let mut notes = heading(drawing);
    notes.push(format!(
        "The heaviest {} of {} stacks, each from its innermost frame outwards.",
        count(stacks.len() as u64),
        count(view.stacks.len() as u64)
    ));
    let header = ["share", &weight_title(drawing), "stack"].map(str::to_owned).into();
    TextTable { notes, header, rows, numbers: 2 }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(table: fn(&Drawing) -> TextTable, adjust: fn(&mut Drawing)) -> Vec<String> {
        let stacks = [("p;main;a;x", 50), ("p;main;a;y", 10), ("p;main;b", 25), ("p;main;b;x", 15)];
        let profile = bpfprof_profile::example::profile(&stacks);
        let mut drawing = Drawing::new(std::borrow::Cow::Owned(profile), Default::default(), None);
        adjust(&mut drawing);
        table(&drawing).rows.iter().map(|row| row.join("|")).collect()
    }

    #[test]
    fn a_tree_is_indented_only_where_it_branches() {
        let expected = [
            "0.0%|100.0%|100|p",
            "0.0%|100.0%|100|main",
            "0.0%|60.0%|60|├ a",
            "50.0%|50.0%|50|│ ├ x",
            "10.0%|10.0%|10|│ └ y",
            "25.0%|40.0%|40|└ b",
            "15.0%|15.0%|15|  x",
        ];
        assert_eq!(lines(tree, |_| {}), expected);
        assert_eq!(
            lines(tree, |drawing| drawing.sort = Some(Sort::SelfWeight))[2],
            "25.0%|40.0%|40|├ b"
        );
        let callers =
            lines(tree, |drawing| (drawing.options.reverse, drawing.limit) = (true, Some(2)));
        assert_eq!(callers, ["65.0%|65|x", "50.0%|50|a"]);
    }

    #[test]
    fn a_stack_is_wrapped_and_never_cut() {
        let narrow = lines(stacks, |drawing| {
            (drawing.width, drawing.limit) = (Some(FIGURES_WIDTH + 12), Some(2))
        });
        assert_eq!(narrow, ["50.0%|50|x < a < main", "||  < p", "25.0%|25|b < main < p"]);
    }
}
