//! A comparison, ready to be shown.

use std::borrow::Cow;

use anyhow::Result;
use bpfprof_profile::compare::{Change, Comparison};
use bpfprof_profile::view::Frame;
use bpfprof_profile::{Profile, SampleType, merge};
use rustc_hash::FxHashMap;

use super::Drawing;

/// The weights of each side are scaled to add up to this.
const SIDE_WEIGHT: f64 = 1e9;

pub struct Difference<'a> {
    /// The stacks of both sides together, so that code which vanished has a width too.
    pub drawing: Drawing<'a>,
    pub comparison: &'a Comparison,
    /// A line that says which profiles were compared.
    pub about: String,
    pub notes: Vec<String>,
    changes: FxHashMap<&'a str, &'a Change>,
}

/// Merges the two sides into one profile, in which they weigh the same.
pub fn both_sides(sides: [Vec<Profile>; 2]) -> Result<Profile> {
    let mut scaled_sides = Vec::new();
    for runs in sides {
        let mut scaled = merge::merge(runs)?;
        let total: f64 = scaled.rows.iter().map(|row| row.events() as f64).sum();
        for row in &mut scaled.rows {
            row.values[SampleType::Cpu] = (row.events() as f64 / total * SIDE_WEIGHT).ceil() as u64;
        }
        scaled.recording.mixed_rates = true;
        scaled_sides.push(scaled);
    }
    merge::merge(scaled_sides)
}

impl<'a> Difference<'a> {
    pub fn new(
        drawing: Drawing<'a>,
        comparison: &'a Comparison,
        about: String,
        notes: Vec<String>,
    ) -> Self {
        let changes =
            comparison.functions.iter().map(|change| (change.name.as_str(), change)).collect();
        Self { drawing, comparison, about, notes, changes }
    }

    /// Returns the change in the frame's function, if that change is significant.
    pub fn significant(&self, frame: &Frame) -> Option<&Change> {
        self.changes
            .get(&*frame.function())
            .copied()
            .filter(|change| frame.is_code() && change.significant)
    }

    pub fn title(&self) -> Cow<'_, str> {
        self.drawing.title.unwrap_or("What changed").into()
    }
}
