//! Shows one function's samples by instruction and source line. It reads binaries, jitdump files
//! and source files.

mod bodies;
mod disassemble;
mod script;
mod select;
mod side_by_side;
mod sources;
mod tally;
#[cfg(test)]
mod tests;
mod text;

use std::path::PathBuf;

use anyhow::Result;
use bpfprof_binary::symbols::SymbolFrame;
use bpfprof_profile::{Id, Location, Module, Profile, RuntimeHint};
use disassemble::{Flow, Instruction};
use rustc_hash::FxHashSet;
use script::ScriptAnnotation;
pub use sources::SourceFiles;
use tally::LocationWeights;

pub struct Annotation {
    pub name: String,
    /// The weight of the stacks that have the function, and of all stacks.
    pub weight: u64,
    pub whole: u64,
    pub unit: String,
    pub event: String,
    pub has_skid: bool,
    /// The function's JIT compilations, copies and cold parts, the hottest first.
    pub parts: Vec<CodePart>,
    pub notes: Vec<String>,
}

pub struct CodePart {
    pub title: String,
    pub rows: Vec<InstructionRow>,
}

pub struct InstructionRow {
    pub instruction: Instruction,
    /// The source frames of the instruction, innermost first.
    pub frames: Vec<SymbolFrame>,
    /// The function that the instruction calls or jumps to, if that is outside this part.
    pub target: Option<String>,
    pub tally: LocationWeights,
    /// Whether this instruction can be reached only from the one before it.
    pub only_follows: bool,
}

impl CodePart {
    fn weight(&self) -> u64 {
        self.rows.iter().map(|row| row.tally.weight()).sum()
    }

    fn add(&mut self, address: u64, mut tally: LocationWeights) {
        let index =
            self.rows.partition_point(|row| row.instruction.address <= address).saturating_sub(1);
        // The kernel's walker, and older profiles, give a system call the address of the next
        // instruction.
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

pub enum Listing {
    MachineCode(Annotation),
    Script(ScriptAnnotation),
}

impl Listing {
    pub fn of(
        profile: &Profile,
        wanted: &str,
        debug_dirs: &[PathBuf],
        hints: &[RuntimeHint],
    ) -> Result<Self> {
        let (name, locations, notes) = select::function(profile, wanted)?;
        // A compiled method whose code was not kept still has its lines.
        let has_only_lines = |location: &Location| {
            let is_kept = |id: Id<Module>| !profile.modules[id].listings.is_empty();
            profile.is_interpreted(location)
                || profile.is_managed(location)
                    && !location.module.is_some_and(is_kept)
                    && location
                        .lines
                        .iter()
                        .any(|line| !profile.functions[line.function].file.is_empty())
        };
        if locations.iter().all(|id| has_only_lines(&profile.locations[*id])) {
            return Ok(Self::Script(ScriptAnnotation::of(profile, name, &locations)));
        }
        Annotation::of(profile, name, &locations, notes, debug_dirs, hints).map(Self::MachineCode)
    }

    pub fn event(&self) -> &str {
        match self {
            Self::MachineCode(annotation) => &annotation.event,
            Self::Script(annotation) => &annotation.event,
        }
    }
}

impl Annotation {
    fn of(
        profile: &Profile,
        name: String,
        locations: &[Id<Location>],
        mut notes: Vec<String>,
        debug_dirs: &[PathBuf],
        hints: &[RuntimeHint],
    ) -> Result<Self> {
        let tallies = tally::of(profile, locations);
        let weight = tallies.iter().map(|(_, tally)| tally.weight()).sum();
        let mut parts = bodies::parts(profile, tallies, debug_dirs, hints, &mut notes)?;
        parts.iter_mut().for_each(CodePart::follow_jumps);
        parts.sort_by_key(|part| std::cmp::Reverse(part.weight()));
        let frames = || parts.iter().flat_map(|part| &part.rows).flat_map(|row| &row.frames);
        notes.extend(hints.iter().filter_map(|hint| match hint {
            RuntimeHint::ApproximateLines { extension, sentence } => {
                frames().any(|frame| frame.file.ends_with(extension)).then(|| sentence.to_string())
            }
            _ => None,
        }));
        let recording = &profile.recording;
        // Page faults and context switches happen at an exact instruction, whereas a counter's
        // interrupt comes some time after it.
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
