//! Decides which boxes inferno writes, which the script adds when the picture opens, and which are too thin to draw.

use anyhow::{Result, ensure};
use bpfprof_profile::Id;
use bpfprof_profile::view::{FoldedStacks, Frame};

/// Frames with less than this share of the total weight are not drawn. It is inferno's default.
const MIN_SHARE: f64 = 0.0001;
/// Writing a box takes far longer than sampling it. Past this many, the thinnest are left to the script.
const MAX_WRITTEN_BOXES: usize = 2000;
/// A box with this share of the total weight, which is six pixels, is written in any case.
const ALWAYS_WRITTEN_SHARE: f64 = 0.005;
/// If the boxes would take more than about this many bytes, the minimum width is doubled until they fit.
pub const MAX_BYTES: usize = 256 << 20;
/// The size of one box in inferno's memory and in its markup, without the frame's name.
const BYTES_PER_BOX: usize = 256;

/// Boxes that stand on one another and have the same width.
pub struct Run {
    /// The weight to the left of the boxes, and their own.
    pub start: u64,
    pub weight: u64,
    /// How many frames are beneath the first.
    pub depth: usize,
    pub frames: Vec<Id<Frame>>,
}

pub struct Boxes {
    /// Each run is followed by those that stand on it, from left to right.
    pub runs: Vec<Run>,
    /// The least weights of a run that is drawn, and of one that inferno writes.
    pub min_drawn: u64,
    pub min_written: u64,
}

impl Boxes {
    /// `view` must have some weight.
    pub fn within(max_bytes: usize, view: &FoldedStacks) -> Result<Self> {
        let (runs, total) = (runs(view), view.total());
        let weight_of = |share| ((total as f64 * share) as u64).max(1);
        let at_least = |weight| runs.iter().filter(move |run| run.weight >= weight);
        let count = |weight| at_least(weight).map(|run| run.frames.len()).sum::<usize>();
        // inferno's input repeats a name for each stack that has it.
        let name_bytes = |weight: u64| {
            let of_run = |run: &Run| {
                let names: usize = run.frames.iter().map(|id| view.frames[*id].name.len()).sum();
                names.saturating_mul((run.weight / weight).min(MAX_WRITTEN_BOXES as u64) as usize)
            };
            at_least(weight).map(of_run).fold(0, usize::saturating_add)
        };
        let mut min_drawn = weight_of(MIN_SHARE);
        while count(min_drawn) * BYTES_PER_BOX > max_bytes {
            min_drawn = doubled(min_drawn, total, max_bytes)?;
        }
        let mut min_written = min_drawn;
        while count(min_written) > MAX_WRITTEN_BOXES
            && min_written < weight_of(ALWAYS_WRITTEN_SHARE)
        {
            min_written = (2 * min_written).min(weight_of(ALWAYS_WRITTEN_SHARE));
        }
        while name_bytes(min_written) > max_bytes {
            min_written = doubled(min_written, total, max_bytes)?;
        }
        Ok(Self { runs, min_drawn, min_written })
    }

    /// Returns how many rows the runs of at least `weight` take, without the root's.
    pub fn rows(&self, weight: u64) -> usize {
        let wide = self.runs.iter().filter(|run| run.weight >= weight);
        wide.map(|run| run.depth + run.frames.len()).max().unwrap_or(0)
    }
}

fn doubled(weight: u64, total: u64, max_bytes: usize) -> Result<u64> {
    ensure!(
        weight <= total / 2,
        "its widest stacks alone are larger than the limit of {} MiB for an SVG\n  write an .html file instead",
        max_bytes >> 20
    );
    Ok(2 * weight)
}

/// Neighbors are in the order of their names, and self time comes first.
fn runs(view: &FoldedStacks) -> Vec<Run> {
    let ranks = view.frame_ranks();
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
    while let Some((start, depth, same)) = pending.pop() {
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
