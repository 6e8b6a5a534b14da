//! Where the boxes of a flame graph go.

use super::Id;
use super::view::{Frame, View};

/// Narrower frames are left out, as a share of the whole.
const MIN_WIDTH: f64 = 0.0001;

#[derive(Debug, PartialEq)]
pub struct Placed {
    /// `None` for the root.
    pub frame: Option<Id<Frame>>,
    pub depth: u32,
    pub start: u64,
    pub weight: u64,
}

/// Neighbours are in the order of their names. Own time comes before callees.
pub fn place(view: &View) -> Vec<Placed> {
    let mut by_name = Vec::from_iter(view.frames.with_ids());
    by_name.sort_by_key(|(_, frame)| (&frame.name, frame.kind as u8));
    let mut ranks = vec![0; by_name.len()];
    by_name.iter().enumerate().for_each(|(rank, (id, _))| ranks[id.index()] = rank as u32);

    let least = (view.total() as f64 * MIN_WIDTH) as u64;
    let mut placed = vec![Placed { frame: None, depth: 0, start: 0, weight: view.total() }];
    // Each stack with the rank of its frame at the depth that is being sorted.
    let mut stacks = Vec::from_iter(view.stacks.iter().map(|stack| (None, stack)));
    let mut groups = vec![(0, 0, &mut stacks[..])];
    while let Some((depth, mut start, group)) = groups.pop() {
        for (rank, (frames, _)) in group.iter_mut() {
            let frame =
                if view.reverse { frames.iter().nth_back(depth) } else { frames.get(depth) };
            *rank = frame.map(|id| ranks[id.index()]);
        }
        group.sort_unstable_by_key(|(rank, _)| *rank);
        for part in group.chunk_by_mut(|a, b| a.0 == b.0) {
            let weight = part.iter().map(|(_, (_, weight))| weight).sum();
            if let Some(rank) = part[0].0.filter(|_| weight >= least) {
                let frame = Some(by_name[rank as usize].0);
                placed.push(Placed { frame, depth: depth as u32 + 1, start, weight });
                groups.push((depth + 1, start, part));
            }
            start += weight;
        }
    }
    placed
}

#[test]
fn each_box_stands_on_its_caller_and_narrow_ones_are_left_out() {
    let stacks = [("p;b;c", 30_000), ("p;b", 10_000), ("p;a", 20_000), ("p;a;thin", 1)];
    let view = View::of(&crate::profile::example::profile(&stacks), &Default::default());
    let said = |it: Placed| {
        let name = it.frame.map_or("all", |id| &view.frames[id].name);
        (name, it.depth, it.start, it.weight)
    };
    assert_eq!(
        Vec::from_iter(place(&view).into_iter().map(said)),
        [
            ("all", 0, 0, 60_001),
            ("p", 1, 0, 60_001),
            ("a", 2, 0, 20_001),
            ("b", 2, 20_001, 40_000),
            ("c", 3, 30_001, 30_000)
        ]
    );
}
