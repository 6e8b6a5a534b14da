//! One function's samples, by instruction and source line. Reads binaries, jitdump files and
//! source files, and imports `jit` and above.

mod beside;
mod bodies;
mod disassemble;
mod select;
mod sources;
mod tally;
#[cfg(test)]
mod tests;
mod text;

use std::path::PathBuf;

use anyhow::Result;
use rustc_hash::FxHashSet;

pub use sources::Sources;

use bpfprof_binary::symbols::Frame;
use bpfprof_profile::{Profile, RuntimeHint};

use disassemble::{Flow, Instruction};
use tally::Tally;

pub struct Annotation {
    pub name: String,
    /// The weight of the stacks that have the function, and of all stacks.
    pub weight: u64,
    pub whole: u64,
    pub unit: String,
    pub event: String,
    pub has_skid: bool,
    /// Its compilations, copies and cold parts, the hottest first.
    pub parts: Vec<Part>,
    pub notes: Vec<String>,
}

pub struct Part {
    pub title: String,
    pub rows: Vec<Row>,
}

pub struct Row {
    pub instruction: Instruction,
    /// Innermost first.
    pub frames: Vec<Frame>,
    /// Where it calls or jumps to, outside the part.
    pub target: Option<String>,
    pub tally: Tally,
    /// Whether the instruction before it is the only one that leads to it.
    pub only_follows: bool,
}

impl Part {
    fn weight(&self) -> u64 {
        self.rows.iter().map(|row| row.tally.weight()).sum()
    }

    fn add(&mut self, address: u64, mut tally: Tally) {
        let index =
            self.rows.partition_point(|row| row.instruction.address <= address).saturating_sub(1);
        // From the kernel's walker, and in older profiles, a system call's address is the one after it.
        if let Some(before) = index.checked_sub(1).map(|index| &mut self.rows[index])
            && before.instruction.flow == Flow::SystemCall
        {
            before.tally.kernel += std::mem::take(&mut tally.kernel);
        }
        self.rows[index].tally += tally;
    }

    fn follow_jumps(&mut self) {
        let jumps =
            FxHashSet::from_iter(self.rows.iter().filter_map(|row| row.instruction.target()));
        let mut goes_on = false;
        for row in &mut self.rows {
            row.only_follows = goes_on && !jumps.contains(&row.instruction.address);
            goes_on =
                matches!(row.instruction.flow, Flow::Next | Flow::Branch(_) | Flow::SystemCall);
        }
    }
}

impl Annotation {
    pub fn of(
        profile: &Profile,
        wanted: &str,
        debug_dirs: &[PathBuf],
        hints: &[RuntimeHint],
    ) -> Result<Self> {
        let (name, locations, mut notes) = select::function(profile, wanted)?;
        let tallies = tally::of(profile, &locations);
        let weight = tallies.iter().map(|(_, tally)| tally.weight()).sum();
        let mut parts = bodies::parts(profile, tallies, debug_dirs, hints, &mut notes)?;
        parts.iter_mut().for_each(Part::follow_jumps);
        parts.sort_by_key(|part| std::cmp::Reverse(part.weight()));
        let recording = &profile.recording;
        // Faults and switches happen at an instruction, and counters overflow some time after one.
        let is_exact = ["page-faults", "context-switches"].contains(&recording.event_name())
            || profile.stacks.iter().any(|stack| stack.exact.is_some());
        Ok(Self {
            name,
            weight,
            whole: profile.stack_weights().map(|(_, weight)| weight).sum(),
            unit: recording.unit().into(),
            event: recording.event.clone(),
            has_skid: !is_exact,
            parts,
            notes,
        })
    }
}
