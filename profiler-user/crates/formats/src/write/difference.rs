//! A comparison, ready to be shown.

use std::borrow::Cow;

use anyhow::Result;
use bpfprof_profile::compare::{Change, Comparison};
use bpfprof_profile::view::Frame;
use bpfprof_profile::{Profile, SampleType, merge};
use rustc_hash::FxHashMap;

use super::Drawing;

/// Each side of the picture weighs this much.
const SIDE_WEIGHT: f64 = 1e9;

pub struct Difference<'a> {
    /// Both sides together, so that code which vanished has a width too.
    pub drawing: Drawing<'a>,
    pub comparison: &'a Comparison,
    /// Which profiles were compared.
    pub about: String,
    pub notes: Vec<String>,
    changes: FxHashMap<&'a str, &'a Change>,
}

/// The two sides as one profile, in which they weigh the same.
pub fn both_sides(sides: [Vec<Profile>; 2]) -> Result<Profile> {
    let mut halves = Vec::new();
    for runs in sides {
        let mut half = merge::merge(runs)?;
        let total: f64 = half.rows.iter().map(|row| row.events() as f64).sum();
        for row in &mut half.rows {
            row.values[SampleType::Cpu] = (row.events() as f64 / total * SIDE_WEIGHT).ceil() as u64;
        }
        half.recording.mixed_rates = true;
        halves.push(half);
    }
    merge::merge(halves)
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

    /// The change in the frame's function, if it is beyond noise.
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
