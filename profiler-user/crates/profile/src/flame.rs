//! Lays out the boxes of a flame graph.

use std::ops::Range;

use super::Id;
use super::view::{FoldedStacks, Frame};

/// Frames with less than this share of the total weight are not drawn. It is inferno's default.
const MIN_SHARE: f64 = 0.0001;

#[derive(Debug, PartialEq)]
pub struct FlameBox {
    /// This is `None` for the root box.
    pub frame: Option<Id<Frame>>,
    pub depth: u32,
    pub start: u64,
    pub weight: u64,
}

/// Boxes that stand on one another and have the same width.
pub struct Run<'a> {
    /// The weight to the left of the boxes, and their own.
    pub start: u64,
    pub weight: u64,
    /// The boxes' levels in `stack`, which passes through all of them. Level 0 stands on the root.
    pub levels: Range<usize>,
    stack: &'a [Id<Frame>],
}

impl Run<'_> {
    pub fn frames(&self, view: &FoldedStacks) -> impl Iterator<Item = Id<Frame>> {
        self.levels.clone().filter_map(|level| view.drawn_at(self.stack, level))
    }
}

/// The least weight of a box that is drawn.
pub fn min_weight(view: &FoldedStacks) -> u64 {
    ((view.total() as f64 * MIN_SHARE) as u64).max(1)
}

/// Each run is followed by those that stand on it, from left to right. Neighbors are in the order of their frames' `ranks`,
/// and self time comes first. Boxes that are too thin to draw are not sorted or merged: each stack has a run of its own there.
pub fn runs<'a>(view: &'a FoldedStacks, ranks: &[u32]) -> Vec<Run<'a>> {
    let (least, mut runs) = (min_weight(view), Vec::new());
    // Each stack is paired with the rank of its frame at the level that is being sorted.
    let mut stacks =
        Vec::from_iter(view.stacks.iter().filter(|stack| stack.1 > 0).map(|stack| (None, stack)));
    let weight_of =
        |group: &[(_, &(_, u64))]| group.iter().map(|(_, (_, weight))| weight).sum::<u64>();
    let mut pending = vec![(0, 0, &mut stacks[..])];
    while let Some((level, mut start, group @ [_, ..])) = pending.pop() {
        let (weight, (_, (stack, _))) = (weight_of(group), group[0]);
        if weight < least {
            for &(_, (stack, weight)) in &*group {
                runs.push(Run { start, weight: *weight, levels: level..stack.len(), stack });
                start += weight;
            }
            continue;
        }
        let parts_at = |level: &usize| {
            let own = view.drawn_at(stack, *level);
            group[1..].iter().any(|(_, other)| view.drawn_at(&other.0, *level) != own)
        };
        let top = (level..stack.len()).find(parts_at).unwrap_or(stack.len());
        runs.extend((top > level).then_some(Run { start, weight, levels: level..top, stack }));
        for (rank, (frames, _)) in group.iter_mut() {
            *rank = view.drawn_at(frames, top).map(|id| ranks[id.index()]);
        }
        group.sort_unstable_by_key(|(rank, _)| *rank);
        let mut end = start + weight;
        for above in group.chunk_by_mut(|left, right| left.0 == right.0).rev() {
            end -= weight_of(above);
            pending.extend(above[0].0.map(|_| (top, end, above)));
        }
    }
    runs
}

/// Returns the boxes that are wide enough to draw. The root comes first, and neighbors come from left to right.
pub fn boxes(view: &FoldedStacks, ranks: &[u32]) -> Vec<FlameBox> {
    let mut boxes = vec![FlameBox { frame: None, depth: 0, start: 0, weight: view.total() }];
    let least = min_weight(view);
    for run in runs(view, ranks).iter().filter(|run| run.weight >= least) {
        let placed =
            |(depth, id)| FlameBox { frame: Some(id), depth, start: run.start, weight: run.weight };
        boxes.extend((run.levels.start as u32 + 1..).zip(run.frames(view)).map(placed));
    }
    boxes
}

#[test]
fn each_box_stands_on_its_caller_and_narrow_ones_are_left_out() {
    let stacks = [("p;b;c", 30_000), ("p;b", 10_000), ("p;a;x", 20_000), ("p;a;x;thin", 1)];
    let view = FoldedStacks::of(&crate::example::profile(&stacks), &Default::default());
    let describe = |placed: FlameBox| {
        let name = placed.frame.map_or("all", |id| &view.frames[id].name);
        (name, placed.depth, placed.start, placed.weight)
    };
    assert_eq!(
        Vec::from_iter(boxes(&view, &view.frame_ranks()).into_iter().map(describe)),
        [
            ("all", 0, 0, 60_001),
            ("p", 1, 0, 60_001),
            ("a", 2, 0, 20_001),
            ("x", 3, 0, 20_001),
            ("b", 2, 20_001, 40_000),
            ("c", 3, 30_001, 30_000)
        ]
    );
}
