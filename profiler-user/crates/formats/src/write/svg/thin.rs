//! The boxes that inferno does not write. The script draws and searches them, and a viewer that runs no script shows
//! their outline.

use std::collections::BTreeMap;
use std::fmt::Write;

use bpfprof_profile::view::{FoldedStacks, Frame};
use bpfprof_profile::{Id, Interner};
use serde::Serialize;

use super::BoxStyle;
use super::boxes::Boxes;

/// The outline's unit of width is this part of the graph's, and its unit of height is a row.
pub const OUTLINE_WIDTH: u64 = 12_000;

/// `script.js` reads this.
#[derive(Serialize)]
pub struct ThinFrames {
    pub names: Vec<String>,
    colors: Vec<String>,
    /// Each run's start, weight and depth, its frames as indices into `names`, and its weight as the tooltips give it. That
    /// text is empty if the run is too thin to draw, and it then has each frame once, in no order.
    runs: Vec<(u64, u64, usize, Vec<u32>, String)>,
    /// The data of an SVG path for each color, in which the root's row starts at 0.
    #[serde(skip)]
    pub outline: BTreeMap<[u8; 3], String>,
}

impl ThinFrames {
    pub fn new(
        view: &FoldedStacks,
        boxes: &Boxes,
        style: impl Fn(&Frame) -> BoxStyle,
        amount: impl Fn(u64) -> String,
    ) -> Result<Self, std::fmt::Error> {
        let (mut frames, mut styles) = (Interner::<Id<Frame>>::default(), Vec::new());
        let (mut runs, mut outline, total) =
            (Vec::new(), BTreeMap::<_, String>::new(), view.total());
        for run in boxes.runs.iter().filter(|run| run.weight < boxes.min_written) {
            let mut indices =
                Vec::from_iter(run.frames(view).map(|id| frames.intern(id).index() as u32));
            styles.extend(
                (styles.len()..frames.len()).map(|new| style(&view.frames[frames[Id::at(new)]])),
            );
            let is_drawn = run.weight >= boxes.min_drawn;
            let [left, right] = [run.start, run.start + run.weight]
                .map(|weight| u128::from(weight) * u128::from(OUTLINE_WIDTH) / u128::from(total));
            let (hue, mut row) = (|index: &u32| styles[*index as usize].hue, run.levels.start + 1);
            for same in indices.chunk_by(|one, next| hue(one) == hue(next)).filter(|_| is_drawn) {
                let color = hue(&same[0]);
                write!(
                    outline.entry([color.r, color.g, color.b]).or_default(),
                    "M{left} {row}H{right}v{}H{left}z",
                    same.len()
                )?;
                row += same.len();
            }
            if !is_drawn {
                indices.sort_unstable();
                indices.dedup();
                indices.shrink_to_fit();
            }
            runs.push((
                run.start,
                run.weight,
                run.levels.start,
                indices,
                if is_drawn { amount(run.weight) } else { String::new() },
            ));
        }
        let (names, colors) =
            styles.into_iter().map(|style| (style.text, style.color.to_string())).unzip();
        Ok(Self { names, colors, runs, outline })
    }
}
