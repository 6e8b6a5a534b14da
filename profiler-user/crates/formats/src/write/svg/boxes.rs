//! Decides which boxes inferno writes, which the script draws, and which are too thin to draw.

use anyhow::{Result, ensure};
use bpfprof_profile::flame::{self, Run};
use bpfprof_profile::view::FoldedStacks;

/// inferno is slow to write boxes. Past this many, the script draws the thinnest in the browser.
const MAX_WRITTEN_BOXES: usize = 2000;
/// A box with this share of the total weight, which is six pixels, is written in any case.
const ALWAYS_WRITTEN_SHARE: f64 = 0.005;
/// If the boxes would take more than about this many bytes, the minimum width is doubled until they fit.
pub const MAX_BYTES: usize = 256 << 20;
/// The size of one box in inferno's memory and in its markup, without the frame's name.
const BYTES_PER_BOX: usize = 256;

pub struct Boxes<'a> {
    pub runs: Vec<Run<'a>>,
    /// The least weights of a run that is drawn, and of one that inferno writes.
    pub min_drawn: u64,
    pub min_written: u64,
}

impl<'a> Boxes<'a> {
    /// `view` must have some weight.
    pub fn within(max_bytes: usize, view: &'a FoldedStacks) -> Result<Self> {
        let (runs, total) = (flame::runs(view, &view.frame_ranks()), view.total());
        let always_written = (total as f64 * ALWAYS_WRITTEN_SHARE) as u64;
        let at_least = |weight| runs.iter().filter(move |run| run.weight >= weight);
        let count = |weight| at_least(weight).map(|run| run.levels.len()).sum::<usize>();
        // inferno's input repeats a name for each stack that has it.
        let name_bytes = |weight: u64| {
            let of_run = |run: &Run| {
                let names: usize = run.frames(view).map(|id| view.frames[id].name.len()).sum();
                names.saturating_mul((run.weight / weight).min(MAX_WRITTEN_BOXES as u64) as usize)
            };
            at_least(weight).map(of_run).fold(0, usize::saturating_add)
        };
        let mut min_drawn = flame::min_weight(view);
        while count(min_drawn) * BYTES_PER_BOX > max_bytes {
            min_drawn = doubled(min_drawn, total, max_bytes)?;
        }
        let mut min_written = min_drawn;
        while count(min_written) > MAX_WRITTEN_BOXES && min_written < always_written {
            min_written = (2 * min_written).min(always_written);
        }
        while name_bytes(min_written) > max_bytes {
            min_written = doubled(min_written, total, max_bytes)?;
        }
        Ok(Self { runs, min_drawn, min_written })
    }

    /// Returns how many rows the runs of at least `weight` take, without the root's.
    pub fn rows(&self, weight: u64) -> usize {
        let wide = self.runs.iter().filter(|run| run.weight >= weight);
        wide.map(|run| run.levels.end).max().unwrap_or(0)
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
