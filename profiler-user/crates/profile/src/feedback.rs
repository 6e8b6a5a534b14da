//! What a compiler or a binary optimizer needs of a profile: the samples of one binary's instructions.

use rustc_hash::FxHashMap;

use crate::{Id, Location, Module, ModuleKind, Profile, Stack};

/// What only the binary itself says of a location.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Instruction {
    pub symbol: Option<SymbolOffset>,
    /// The place in the function that holds the code, and then in each function that was inlined there.
    pub sources: Vec<SourcePosition>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SymbolOffset {
    /// The name as the symbol table has it.
    pub name: String,
    /// For a local symbol, which of those with its name it is, counted from 1 in the order of their addresses.
    pub local_number: Option<usize>,
    pub offset: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SourcePosition {
    /// The function's linkage name.
    pub function: String,
    /// The number of lines from the function's declaration.
    pub line_offset: i64,
    /// DWARF's number for one of the blocks of code on the line.
    pub discriminator: u64,
}

pub type Instructions = FxHashMap<Id<Location>, Instruction>;

impl Stack {
    /// Returns the instruction that was running, unless the CPU was in the kernel.
    pub fn user_instruction(&self) -> Option<Id<Location>> {
        self.exact
            .or(self.frames.first().copied())
            .filter(|_| self.kernel_frames == 0 && self.blocked.is_none())
    }
}

impl Profile {
    /// Returns the files whose code was running in any sample, the one with the most samples first.
    pub fn sampled_files(&self) -> Vec<Id<Module>> {
        let mut weights = vec![0; self.modules.len()];
        for (stack, weight) in self.stack_weights() {
            let module = stack.user_instruction().and_then(|id| self.locations[id].module);
            module.into_iter().for_each(|id| weights[id.index()] += weight);
        }
        let files = self
            .modules
            .with_ids()
            .filter(|(id, module)| module.kind == ModuleKind::File && weights[id.index()] > 0);
        let mut files = Vec::from_iter(files.map(|(id, _)| id));
        files.sort_by_key(|id| std::cmp::Reverse(weights[id.index()]));
        files
    }

    /// Returns the executable of the processes that have the most samples.
    pub fn main_binary(&self) -> Option<Id<Module>> {
        let mut samples = FxHashMap::<&str, u64>::default();
        for row in &self.rows {
            *samples.entry(&self.tasks[row.task].executable).or_default() += row.samples;
        }
        let files = self.modules.with_ids().filter(|(_, module)| module.kind == ModuleKind::File);
        let executables =
            files.filter_map(|(id, module)| Some((id, *samples.get(module.file_name())?)));
        executables.min_by_key(|(_, samples)| std::cmp::Reverse(*samples)).map(|(id, _)| id)
    }
}
