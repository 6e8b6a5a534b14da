//! Prepares inferno's input: folded stacks that its parser cannot misread, and their colors.

use std::fmt::Write;

use bpfprof_profile::Id;
use bpfprof_profile::view::{FoldedStacks, Frame};
use inferno::flamegraph::color::PaletteMap;
use rustc_hash::FxHashMap;

use super::BoxStyle;
use super::boxes::Boxes;

/// inferno removes one of these from the end of a name before it shows the name.
const HIDDEN_SUFFIXES: [&str; 4] = ["_[w]", "_[k]", "_[i]", "_[j]"];

pub struct FoldedInput {
    /// One folded stack a line, in the order of their boxes from left to right.
    pub lines: String,
    pub palette: PaletteMap,
}

impl FoldedInput {
    /// The lines leave out the frames that inferno is not to write, which saves most of its time and memory.
    pub fn new(
        view: &FoldedStacks,
        boxes: &Boxes,
        style: impl Fn(&Frame) -> BoxStyle,
    ) -> Result<Self, std::fmt::Error> {
        let (mut labels, mut lines) = (FrameLabels::default(), String::new());
        // The runs from the root to the present one: where each ends in the graph, and in `stack`.
        let (mut open, mut stack, mut position) = (Vec::<(u64, usize)>::new(), String::new(), 0);
        // inferno ignores the weight of an empty line, so a thin run on the root keeps its first frame.
        let kept = boxes
            .runs
            .iter()
            .filter(|run| run.weight >= boxes.min_written || run.levels.start == 0);
        for run in kept.map(Some).chain([None]) {
            let start = run.map_or(u64::MAX, |run| run.start);
            while let Some(&(end, length)) = open.last() {
                stack.truncate(length);
                if end.min(start) > position {
                    writeln!(lines, "{} {}", &stack[1..], end.min(start) - position)?;
                    position = end.min(start);
                }
                if open.pop_if(|_| end <= start).is_none() {
                    break;
                }
            }
            let Some(run) = run else { break };
            stack.truncate(open.last().map_or(0, |(_, length)| *length));
            for id in
                run.frames(view).take(if run.weight < boxes.min_written { 1 } else { usize::MAX })
            {
                stack.extend([";", labels.get(id, || style(&view.frames[id]))]);
            }
            position = start;
            open.push((start + run.weight, stack.len()));
        }
        Ok(Self { lines, palette: labels.palette })
    }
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
            let BoxStyle { text, color, .. } = style();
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
