//! Lays out the boxes of a flame graph.

use super::Id;
use super::view::{FoldedStacks, Frame};

/// Frames with less than this share of the total weight are not drawn. It is inferno's default.
pub const MIN_SHARE: f64 = 0.0001;

#[derive(Debug, PartialEq)]
pub struct FlameBox {
    /// This is `None` for the root box.
    pub frame: Option<Id<Frame>>,
    pub depth: u32,
    pub start: u64,
    pub weight: u64,
}

/// Boxes that stand on one another and have the same width.
pub struct Run {
    /// The weight to the left of the boxes, and their own.
    pub start: u64,
    pub weight: u64,
    /// How many frames are beneath the first.
    pub depth: usize,
    pub frames: Vec<Id<Frame>>,
}

/// Each run is followed by those that stand on it, from left to right. Neighbors are in the order of their frames' `ranks`,
/// and self time comes first.
pub fn runs(view: &FoldedStacks, ranks: &[u32]) -> Vec<Run> {
    let as_drawn =
        |(frames, weight): &(Vec<_>, u64)| (Vec::from_iter(view.as_drawn(frames)), *weight);
    let mut stacks =
        Vec::from_iter(view.stacks.iter().filter(|(_, weight)| *weight > 0).map(as_drawn));
    let rank = |id: &Id<Frame>| ranks[id.index()];
    stacks.sort_unstable_by(|(left, _), (right, _)| {
        let shared = shared_frames(left, right);
        left.get(shared).map(rank).cmp(&right.get(shared).map(rank))
    });
    let weight_of = |stacks: &[(_, u64)]| stacks.iter().map(|(_, weight)| weight).sum::<u64>();

    let (mut runs, mut pending) = (Vec::new(), vec![(0, 0, &stacks[..])]);
    while let Some((start, depth, same @ [_, ..])) = pending.pop() {
        // The stacks are sorted, so all of them share what the first and the last do.
        let (first, last) = (&same[0].0, &same[same.len() - 1].0);
        let (top, weight) =
            (depth + shared_frames(&first[depth..], &last[depth..]), weight_of(same));
        if top > depth {
            runs.push(Run { start, weight, depth, frames: first[depth..top].to_vec() });
        }
        let mut end = start + weight;
        for above in same.chunk_by(|(left, _), (right, _)| left.get(top) == right.get(top)).rev() {
            end -= weight_of(above);
            pending.extend((above[0].0.len() > top).then_some((end, top, above)));
        }
    }
    runs
}

fn shared_frames(left: &[Id<Frame>], right: &[Id<Frame>]) -> usize {
    left.iter().zip(right).take_while(|(left, right)| left == right).count()
}

/// Returns the boxes that are wide enough to draw. The root comes first, and neighbors come from left to right.
pub fn boxes(view: &FoldedStacks, ranks: &[u32]) -> Vec<FlameBox> {
    let mut boxes = vec![FlameBox { frame: None, depth: 0, start: 0, weight: view.total() }];
    let least = (view.total() as f64 * MIN_SHARE) as u64;
    for Run { start, weight, depth, frames } in
        runs(view, ranks).into_iter().filter(|run| run.weight >= least)
    {
        let placed = |(depth, id)| FlameBox { frame: Some(id), depth, start, weight };
        boxes.extend((depth as u32 + 1..).zip(frames).map(placed));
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
