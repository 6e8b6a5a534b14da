//! Prepares inferno's input: folded stacks that its parser cannot misread, and their colors.

use std::fmt::Write;

use anyhow::{Result, ensure};
use bpfprof_profile::view::{FoldedStacks, Frame};
use bpfprof_profile::{Id, Interner};
use inferno::flamegraph::color::PaletteMap;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::BoxStyle;

/// Frames with less than this share of the total weight are not drawn. It is inferno's default.
const MIN_SHARE: f64 = 0.0001;
/// inferno's input and output are both held in memory. If they would take more than about this
/// many bytes, the minimum width is doubled until they fit.
const MAX_BYTES: usize = 256 << 20;
/// The size of one box in inferno's memory and in its markup, without the frame's name.
const BYTES_PER_BOX: usize = 256;
/// inferno removes one of these from the end of a name before it shows the name.
const HIDDEN_SUFFIXES: [&str; 4] = ["_[w]", "_[k]", "_[i]", "_[j]"];

pub struct FoldedInput {
    /// One folded stack a line, in the order of their boxes from left to right.
    pub lines: String,
    pub palette: PaletteMap,
    /// The value for inferno's `min_width` option.
    pub min_width_percent: f64,
    pub thin: ThinFrames,
}

/// The frames that are too thin to draw, in the form that `script.js` reads.
#[derive(Default, Serialize)]
pub struct ThinFrames {
    pub names: Vec<String>,
    /// For each stack that has such frames: its start and its weight, as in inferno's `fg:x` and
    /// `fg:w` attributes, and those frames as indices into `names`.
    pub stacks: Vec<(u64, u64, Vec<u32>)>,
}

/// A stack of the graph.
struct GraphStack {
    /// The frames, from the root of the graph outwards.
    frames: Vec<Id<Frame>>,
    weight: u64,
    /// How many of the frames are wide enough to draw.
    drawn: usize,
}

impl GraphStack {
    /// The frames that inferno is given. Leaving out the thin ones, which it would drop, saves most
    /// of its time and memory. It ignores the weight of an empty line, so one frame always stays.
    fn kept(&self) -> &[Id<Frame>] {
        &self.frames[..self.drawn.max(1)]
    }
}

impl FoldedInput {
    /// `view` must have some weight.
    pub fn new(view: &FoldedStacks, style: impl Fn(&Frame) -> BoxStyle) -> Result<Self> {
        Self::within(MAX_BYTES, view, style)
    }

    pub fn within(
        max_bytes: usize,
        view: &FoldedStacks,
        style: impl Fn(&Frame) -> BoxStyle,
    ) -> Result<Self> {
        let (mut stacks, total) = (sorted_stacks(view), view.total());
        let mut min_weight = ((total as f64 * MIN_SHARE) as u64).max(1);
        while mark_drawn_frames(&mut stacks, min_weight) * BYTES_PER_BOX + name_bytes(view, &stacks)
            > max_bytes
        {
            ensure!(
                min_weight <= total / 2,
                "its widest stacks alone are larger than the limit of {} MiB for an SVG\n  write an .html file instead",
                max_bytes >> 20
            );
            min_weight *= 2;
        }

        let (mut labels, mut lines) = (FrameLabels::default(), String::new());
        for same in stacks.chunk_by(|left, right| left.kept() == right.kept()) {
            for (depth, &id) in same[0].kept().iter().enumerate() {
                lines += if depth == 0 { "" } else { ";" };
                lines += labels.get(id, || style(&view.frames[id]));
            }
            writeln!(lines, " {}", weight_of(same))?;
        }
        Ok(Self {
            lines,
            palette: labels.palette,
            // Half a unit less keeps rounding from dropping a frame of exactly the minimum weight.
            min_width_percent: (min_weight as f64 - 0.5) / total as f64 * 100.0,
            thin: thin_frames(view, &stacks, style),
        })
    }
}

/// Sorts the stacks so that neighbors are in the order of their names, and self time comes first.
fn sorted_stacks(view: &FoldedStacks) -> Vec<GraphStack> {
    let ranks = view.frame_ranks();
    let mut stacks = Vec::from_iter(view.stacks.iter().map(|(frames, weight)| GraphStack {
        frames: view.as_drawn(frames).collect(),
        weight: *weight,
        drawn: 0,
    }));
    let rank = |id: &Id<Frame>| ranks[id.index()];
    stacks.sort_unstable_by(|left, right| {
        left.frames.iter().map(rank).cmp(right.frames.iter().map(rank))
    });
    stacks
}

fn weight_of(stacks: &[GraphStack]) -> u64 {
    stacks.iter().map(|stack| stack.weight).sum()
}

/// Sets `drawn` in each of the sorted `stacks`, and returns the number of boxes that will be drawn.
fn mark_drawn_frames(stacks: &mut [GraphStack], min_weight: u64) -> usize {
    let (mut boxes, mut pending) = (0, vec![(0, stacks)]);
    while let Some((depth, siblings)) = pending.pop() {
        for same in
            siblings.chunk_by_mut(|left, right| left.frames.get(depth) == right.frames.get(depth))
        {
            if depth < same[0].frames.len() && weight_of(same) >= min_weight {
                boxes += 1;
                pending.push((depth + 1, same));
            } else {
                same.iter_mut().for_each(|stack| stack.drawn = depth);
            }
        }
    }
    boxes
}

/// Returns the total length of the names in inferno's input.
fn name_bytes(view: &FoldedStacks, stacks: &[GraphStack]) -> usize {
    let lines = stacks.chunk_by(|left, right| left.kept() == right.kept());
    lines
        .flat_map(|same| same[0].kept())
        .map(|id| view.frames[*id].name.len() + "_[w];".len())
        .sum()
}

fn thin_frames(
    view: &FoldedStacks,
    stacks: &[GraphStack],
    style: impl Fn(&Frame) -> BoxStyle,
) -> ThinFrames {
    let (mut frames, mut thin_stacks, mut start) = (Interner::default(), Vec::new(), 0);
    for stack in stacks {
        let thin = stack.frames[stack.drawn..].iter();
        let mut indices = Vec::from_iter(thin.map(|id| frames.intern(*id).index() as u32));
        if !indices.is_empty() {
            indices.sort_unstable();
            indices.dedup();
            thin_stacks.push((start, stack.weight, indices));
        }
        start += stack.weight;
    }
    let names = frames.into_list().into_iter().map(|id| style(&view.frames[id]).text).collect();
    ThinFrames { names, stacks: thin_stacks }
}

/// The text that stands for each frame in inferno's input, and the color of each text.
///
/// Every label ends in one of [`HIDDEN_SUFFIXES`], for two reasons. The suffix keeps inferno from
/// reading the end of a name as a count or as a suffix, and a name of "-" as a separator. It also
/// gives frames of one name but different kinds a box and a color each. [`Frame::name`] is already
/// free of the other things that inferno acts on: semicolons, line breaks and a leading "# ".
#[derive(Default)]
struct FrameLabels {
    by_frame: FxHashMap<Id<Frame>, String>,
    /// How many frames so far have shown each text.
    uses: FxHashMap<String, usize>,
    palette: PaletteMap,
}

impl FrameLabels {
    fn get(&mut self, frame: Id<Frame>, style: impl FnOnce() -> BoxStyle) -> &str {
        self.by_frame.entry(frame).or_insert_with(|| {
            let BoxStyle { text, color } = style();
            let uses = self.uses.entry(text.clone()).or_default();
            // There are more kinds of frame than suffixes. A trailing space does not show either.
            let spaces = " ".repeat(*uses / HIDDEN_SUFFIXES.len());
            let label = text + &spaces + HIDDEN_SUFFIXES[*uses % HIDDEN_SUFFIXES.len()];
            *uses += 1;
            self.palette.insert(&label, color);
            label
        })
    }
}
