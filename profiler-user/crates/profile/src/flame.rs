//! Lays out the boxes of a flame graph for the terminal.

use std::ops::Range;

use super::Id;
use super::view::{FoldedStacks, Frame};

/// Frames with less than this share of the total weight are left out.
const MIN_WIDTH: f64 = 0.0001;

#[derive(Debug, PartialEq)]
pub struct FlameBox {
    /// This is `None` for the root box.
    pub frame: Option<Id<Frame>>,
    pub depth: u32,
    pub start: u64,
    pub weight: u64,
}

/// Boxes of equal width that stand on each other. Most of a large graph consists of thin towers.
struct Tower<'a> {
    /// A stack that passes through all of the tower's boxes.
    frames: &'a [Id<Frame>],
    /// The tower's indices in that stack. Level 0 stands directly on the root.
    levels: Range<usize>,
    start: u64,
    weight: u64,
}

pub struct FlameLayout<'a> {
    view: &'a FoldedStacks,
    towers: Vec<Tower<'a>>,
}

impl<'a> FlameLayout<'a> {
    /// Lays out the stacks. Neighbors are in the order of their names, and self time comes before
    /// callees.
    pub fn of(view: &'a FoldedStacks) -> Self {
        Self::with_ranks(view, &view.frame_ranks())
    }

    pub fn with_ranks(view: &'a FoldedStacks, ranks: &[u32]) -> Self {
        let (least, mut towers) = ((view.total() as f64 * MIN_WIDTH) as u64, Vec::new());
        // Each stack is paired with the rank of its frame at the level that is being sorted.
        let mut stacks = Vec::from_iter(
            view.stacks.iter().filter(|stack| stack.1 > 0).map(|stack| (None, stack)),
        );
        let mut groups = vec![(0, 0, &mut stacks[..])];
        while let Some((level, mut start, group)) = groups.pop() {
            for (rank, (frames, _)) in group.iter_mut() {
                *rank = view.drawn_at(frames, level).map(|id| ranks[id.index()]);
            }
            group.sort_unstable_by_key(|(rank, _)| *rank);
            for part in group.chunk_by_mut(|a, b| a.0 == b.0) {
                let weight = part.iter().map(|(_, (_, weight))| weight).sum();
                if let (Some(_), (frames, _)) = part[0]
                    && weight >= least
                {
                    let parts_at = |level: &usize| {
                        let own = view.drawn_at(frames, *level);
                        part[1..].iter().any(|(_, other)| view.drawn_at(&other.0, *level) != own)
                    };
                    let top = (level + 1..frames.len()).find(parts_at).unwrap_or(frames.len());
                    towers.push(Tower { frames, levels: level..top, start, weight });
                    groups.push((top, start, part));
                }
                start += weight;
            }
        }
        Self { view, towers }
    }

    /// Returns the boxes. The root comes first, and neighbors come from left to right.
    pub fn boxes(&self) -> impl Iterator<Item = FlameBox> {
        let root = FlameBox { frame: None, depth: 0, start: 0, weight: self.view.total() };
        let above =
            self.towers.iter().flat_map(move |&Tower { frames, ref levels, start, weight }| {
                levels.clone().map(move |level| {
                    let frame = self.view.drawn_at(frames, level);
                    FlameBox { frame, depth: level as u32 + 1, start, weight }
                })
            });
        std::iter::once(root).chain(above)
    }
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
        Vec::from_iter(FlameLayout::of(&view).boxes().map(describe)),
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
