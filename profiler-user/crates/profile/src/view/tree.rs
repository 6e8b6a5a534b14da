//! Turns folded stacks into the heaviest part of their call tree.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use super::{FoldedStacks, Frame};
use crate::Id;

pub struct TreeNode {
    /// This is `None` for the root.
    pub frame: Option<Id<Frame>>,
    pub total: u64,
    /// The weight of the stacks that end here, as they are drawn.
    pub self_weight: u64,
    /// The indices of the children that were kept, the heaviest first.
    pub children: Vec<usize>,
}

/// Returns the root, and after it the `limit` heaviest nodes that weigh at least `least`.
pub fn tree(view: &FoldedStacks, least: u64, limit: usize) -> Vec<TreeNode> {
    let (ranks, mut nodes) = (view.frame_ranks(), Vec::<TreeNode>::new());
    // A candidate is its total and its order among equals, and then its parent, its depth and its stacks.
    let root = (view.total(), Reverse(0), 0, 0, Vec::from_iter(0..view.stacks.len()));
    let mut candidates = BinaryHeap::from([root]);
    while nodes.len() <= limit
        && let Some((total, _, parent, depth, stacks)) = candidates.pop()
    {
        let frame_at = |stack: usize, level: usize| view.drawn_at(&view.stacks[stack].0, level);
        let frame = usize::checked_sub(depth, 1).and_then(|level| frame_at(stacks[0], level));
        let index = nodes.len();
        let mut parts = IndexMap::<_, (u64, Vec<usize>), FxBuildHasher>::default();
        for stack in stacks {
            let part = parts.entry(frame_at(stack, depth)).or_default();
            part.0 += view.stacks[stack].1;
            part.1.push(stack);
        }
        let self_weight = parts.get(&None).map_or(0, |part| part.0);
        nodes.get_mut(parent).into_iter().for_each(|parent| parent.children.push(index));
        nodes.push(TreeNode { frame, total, self_weight, children: Vec::new() });
        let heavy = parts.into_iter().filter(|(_, (total, _))| *total >= least);
        candidates.extend(heavy.filter_map(|(frame, (total, stacks))| {
            Some((total, Reverse(ranks[frame?.index()]), index, depth + 1, stacks))
        }));
    }
    nodes
}

#[test]
fn the_heaviest_nodes_are_kept_with_their_callers() {
    let stacks = [("p;a;x", 50), ("p;a", 10), ("p;b;y", 39), ("p;c", 1)];
    let view = FoldedStacks::of(&crate::example::profile(&stacks), &Default::default());
    let kept = |least, limit| {
        let describe = |node: &TreeNode| {
            format!("{} {} {}", view.frames[node.frame.unwrap()].name, node.self_weight, node.total)
        };
        Vec::from_iter(tree(&view, least, limit)[1..].iter().map(describe))
    };
    assert_eq!(kept(2, 99), ["p 0 100", "a 10 60", "x 50 50", "b 0 39", "y 39 39"]);
    assert_eq!(kept(0, 2), ["p 0 100", "a 10 60"]);
}
