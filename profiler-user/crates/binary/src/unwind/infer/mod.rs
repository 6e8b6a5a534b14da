//! Infers unwind rules from machine code that no table covers. It follows the flow of control, and tracks where the
//! stack pointer, the return address and the preserved registers are.
//!
//! An area is swept once, which is cheap. Only the functions that are wanted are then explored.
//!
//! The walk checks each step by such a rule: its return address must follow a call.

pub mod accuracy;
mod arm64;
mod byte_table;
mod explore;
mod instruction;
mod rules;
mod search;
mod state;
mod sweep;
#[cfg(test)]
mod tests;
mod trampolines;
mod x86_64;

use std::hash::Hash;
use std::ops::Range;

use profiler_ebpf::unwind::{Isa, Rule, base};

use explore::Explorer;
pub use instruction::Flow;
use instruction::{Abi, Decoder};
use search::Search;
use state::State;
pub use sweep::Landmarks;
use sweep::mark;

/// Returns the length of the instruction that starts `code`, and where it passes control to.
pub fn flow_at(isa: Isa, code: &[u8], address: u64) -> Option<(usize, Flow)> {
    let code = &code[..code.len().min(16)];
    let instruction = match isa {
        Isa::Arm64 => arm64::Arm64::new(code, address).decode(0),
        _ => x86_64::X86_64::new(code, address).decode(0),
    };
    instruction.map(|instruction| (instruction.length, instruction.flow))
}

/// A stretch of machine code, with all that is known of its functions.
#[derive(Clone, Copy)]
pub struct Area<'a> {
    pub isa: Isa,
    pub code: &'a [u8],
    /// The linked address of the code.
    pub address: u64,
    /// The addresses of the functions that have symbols.
    pub symbols: &'a [u64],
    pub entry_point: Option<u64>,
    /// Whether a JIT compiler made the code. A function there that keeps a frame pointer gets no rules.
    pub is_generated: bool,
}

impl Area<'_> {
    fn offset_of(&self, address: u64) -> Option<usize> {
        Some(address.wrapping_sub(self.address) as usize).filter(|offset| *offset < self.code.len())
    }

    pub fn sweep(&self) -> Landmarks {
        match self.isa {
            Isa::Arm64 => sweep::sweep(&mut arm64::Arm64::new(self.code, self.address), self),
            _ => sweep::sweep(&mut x86_64::X86_64::new(self.code, self.address), self),
        }
    }
}

/// What has been inferred of an area. `T` describes an instruction.
pub struct Inferred<T> {
    address: u64,
    descriptions: Vec<T>,
    /// Ranges of offsets in order, each with the index of its description.
    runs: Vec<(Range<u32>, u32)>,
    /// The offsets at which a function, or a part of one that lies apart from it, starts.
    starts: Vec<u32>,
    /// The offsets of the bytes before functions that no call precedes.
    before_functions: Vec<u32>,
}

impl<T> Inferred<T> {
    /// Returns the descriptions of the instructions that have been reached among `addresses`.
    pub fn runs(&self, addresses: &Range<u64>) -> impl Iterator<Item = (Range<u64>, &T)> {
        let at = |offset: u32| self.address + u64::from(offset);
        let (first, end) =
            (self.runs.partition_point(|(run, _)| at(run.end) <= addresses.start), addresses.end);
        let runs = self.runs[first..].iter().take_while(move |(run, _)| at(run.start) < end);
        runs.map(move |(run, index)| {
            (at(run.start)..at(run.end), &self.descriptions[*index as usize])
        })
    }

    /// Returns the addresses of the function, or the part of one, that has `address`, if that has been reached.
    pub fn function_at(&self, address: u64) -> Option<Range<u64>> {
        self.runs(&(address..address + 1)).next()?;
        let at = |offset: &u32| self.address + u64::from(*offset);
        let (before, after) =
            self.starts.split_at(self.starts.partition_point(|start| at(start) <= address));
        let next = after.first().map_or(u64::MAX, at);
        Some(at(before.last()?)..next.min(at(&self.runs.last()?.0.end)))
    }
}

impl Inferred<Option<Rule>> {
    /// Calls `add` with the rules that overlap `addresses`. A later call overrides an earlier one.
    pub fn for_each_rule(&self, addresses: &Range<u64>, mut add: impl FnMut(Range<u64>, Rule)) {
        self.runs(addresses)
            .filter_map(|(run, rule)| Some((run, (*rule)?)))
            .for_each(|(run, rule)| add(run, rule));
        let bytes = self.before_functions.iter().map(|offset| self.address + u64::from(*offset));
        for byte in bytes.filter(|byte| addresses.contains(byte)) {
            add(byte..byte + 1, Rule::from_base(base::BEFORE_FUNCTION));
        }
    }
}

/// Returns the best rule of each instruction in `span`, which is a result of [`Landmarks::span`].
pub fn rules(area: &Area, landmarks: &Landmarks, span: Range<usize>) -> Inferred<Option<Rule>> {
    infer(area, landmarks, span, |abi, state| rules::all(abi, state).next())
}

/// Returns the best rule of each instruction in an area.
pub fn all_rules(area: &Area) -> Inferred<Option<Rule>> {
    rules(area, &area.sweep(), 0..area.code.len())
}

fn infer<T: Hash + Eq>(
    area: &Area,
    landmarks: &Landmarks,
    span: Range<usize>,
    describe: fn(&'static Abi, &State) -> T,
) -> Inferred<T> {
    let Area { code, address, .. } = *area;
    match area.isa {
        Isa::Arm64 => infer_with(arm64::Arm64::new(code, address), area, landmarks, span, describe),
        _ => infer_with(x86_64::X86_64::new(code, address), area, landmarks, span, describe),
    }
}

fn infer_with<T: Hash + Eq>(
    decoder: impl Decoder,
    area: &Area,
    landmarks: &Landmarks,
    span: Range<usize>,
    describe: fn(&'static Abi, &State) -> T,
) -> Inferred<T> {
    let spans = landmarks.with_sources(&span);
    let bytes = spans.iter().map(Range::len).sum();
    let Search { explorer, functions, owners, starts, .. } =
        Search::run(Explorer::new(decoder, area, landmarks, bytes, describe), &spans);
    let mut runs = Vec::<(Range<u32>, u32)>::new();
    for offset in span.start as u32..span.end as u32 {
        let Some(index) = explorer.description_at(offset as usize) else { continue };
        match runs.last_mut() {
            _ if area.is_generated
                && functions[owners.get(offset as usize) as usize].has_frame_record => {}
            Some((run, last)) if run.end == offset && *last == index as u32 => run.end += 1,
            _ => runs.push((offset..offset + 1, index as u32)),
        }
    }
    // A fiber's first function may return to the start of any other, such as the one that follows the area.
    let is_after_no_call = |offset: &usize| {
        let has = |offset, mark| landmarks.has(offset, mark);
        let is_start = has(*offset, mark::ADDRESS_TAKEN | mark::FUNCTION)
            || has(*offset, mark::AFTER_EXIT | mark::AFTER_CALL)
                && starts.get(offset) == Some(&true)
            || *offset == area.code.len();
        let is_unused =
            has(offset - 1, mark::PADDING) && explorer.description_at(offset - 1).is_none();
        is_start
            && !area.is_generated
            && (is_unused || has(*offset, mark::AFTER_EXIT) && !has(*offset, mark::AFTER_CALL))
    };
    Inferred {
        address: area.address,
        runs,
        starts: starts.keys().map(|start| *start as u32).collect(),
        before_functions: (span.start + 1..=span.end)
            .filter(is_after_no_call)
            .map(|offset| offset as u32 - 1)
            .collect(),
        descriptions: explorer.descriptions.into_iter().collect(),
    }
}
