//! Writes the samples of one binary in the text form of LLVM's sample profiles, for `clang -fprofile-sample-use`.
//!
//! LLVM wants to know how often each line ran. Without branch records, the nearest measure is the most samples that one
//! of the line's instructions has. Likewise, the samples in a function's first bytes stand for the calls to it.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::Result;
use bpfprof_profile::feedback::{Instruction, SourcePosition};
use bpfprof_profile::text::printable;
use rustc_hash::FxHashMap;

use super::{BinaryNeed, Drawing, FormatWriter, IGNORED_BY_DATA};

pub const WRITER: FormatWriter = FormatWriter {
    needs_binary: Some(BinaryNeed::Lines),
    ignores: IGNORED_BY_DATA,
    ..FormatWriter::new("llvm-profile", ".llvmprof", write)
};

const ENTRY_BYTES: u64 = 16;

/// The lines from the function's start, and the base discriminator.
type LineKey = (u16, u64);

#[derive(Default)]
struct FunctionSamples<'a> {
    head: u64,
    lines: BTreeMap<LineKey, LineSamples<'a>>,
    inlined: BTreeMap<(LineKey, &'a str), FunctionSamples<'a>>,
}

#[derive(Default)]
struct LineSamples<'a> {
    count: u64,
    callees: BTreeMap<&'a str, u64>,
}

type Functions<'a> = BTreeMap<&'a str, FunctionSamples<'a>>;

/// LLVM packs a base discriminator, a duplication factor and more into DWARF's one number. Each part is a set bit if it
/// is 0, and otherwise has 7 bits, or 14 if its seventh is set. This returns the first part and the rest.
fn split_discriminator(packed: u64) -> (u64, u64) {
    match (packed & 1, packed & 0x40) {
        (1, _) => (0, packed >> 1),
        (_, 0) => (packed >> 1 & 0x1f, packed >> 7),
        _ => (packed >> 1 & 0x1f | packed >> 2 & 0xfe0, packed >> 14),
    }
}

fn key(position: &SourcePosition) -> LineKey {
    (position.line_offset as u16, split_discriminator(position.discriminator).0)
}

/// Returns the samples of the instruction's line, within the functions that it was inlined into.
fn line_of<'a, 'b>(
    functions: &'b mut Functions<'a>,
    instruction: &'a Instruction,
) -> Option<&'b mut LineSamples<'a>> {
    let mut function = functions.entry(&instruction.sources.first()?.function).or_default();
    for pair in instruction.sources.windows(2) {
        function = function.inlined.entry((key(&pair[0]), &pair[1].function)).or_default();
    }
    Some(function.lines.entry(key(instruction.sources.last()?)).or_default())
}

fn write(drawing: &Drawing, out: &mut dyn Write) -> Result<()> {
    let (profile, mut functions, mut counts) =
        (&drawing.profile, Functions::new(), FxHashMap::<_, u64>::default());
    for row in profile.rows.iter().filter(|row| row.samples > 0) {
        let stack = &profile.stacks[row.stack];
        let Some((id, instruction)) =
            stack.user_instruction().and_then(|id| drawing.instructions.get_key_value(&id))
        else {
            continue;
        };
        *counts.entry(id).or_default() += row.samples;
        let is_entry =
            instruction.symbol.as_ref().is_some_and(|symbol| symbol.offset < ENTRY_BYTES);
        let Some(callee) = instruction.sources.first().filter(|_| is_entry) else { continue };
        functions.entry(&callee.function).or_default().head += row.samples;
        let call = stack
            .frames
            .get(1)
            .filter(|_| stack.frames[0] == *id)
            .and_then(|id| drawing.instructions.get(id));
        if let Some(line) = call.and_then(|call| line_of(&mut functions, call)) {
            *line.callees.entry(&callee.function).or_default() += row.samples;
        }
    }
    for (id, count) in counts {
        let instruction = &drawing.instructions[id];
        if let (Some(line), Some(position)) =
            (line_of(&mut functions, instruction), instruction.sources.last())
        {
            // An unrolled or vectorized loop does this many rounds of the source in one.
            let copies =
                split_discriminator(split_discriminator(position.discriminator).1).0.max(1);
            line.count = line.count.max(count.saturating_mul(copies));
        }
    }
    let mut functions = Vec::from_iter(functions);
    functions.sort_by_cached_key(|(_, function)| std::cmp::Reverse(function.total()));
    for (name, function) in functions {
        writeln!(out, "{}:{}:{}", printable(name), function.total(), function.head)?;
        function.write_body(1, out)?;
    }
    Ok(())
}

impl LineSamples<'_> {
    fn total(&self) -> u64 {
        self.count.max(self.callees.values().sum())
    }
}

impl FunctionSamples<'_> {
    fn total(&self) -> u64 {
        let parts = self
            .lines
            .values()
            .map(LineSamples::total)
            .chain(self.inlined.values().map(Self::total));
        parts.fold(0, u64::saturating_add)
    }

    fn write_body(&self, depth: usize, out: &mut dyn Write) -> io::Result<()> {
        let label = |key: &LineKey| match key {
            (line, 0) => format!("{:depth$}{line}", ""),
            (line, discriminator) => format!("{:depth$}{line}.{discriminator}", ""),
        };
        for (key, line) in &self.lines {
            let callees =
                line.callees.iter().map(|(name, count)| format!(" {}:{count}", printable(name)));
            writeln!(out, "{}: {}{}", label(key), line.total(), String::from_iter(callees))?;
        }
        for ((key, name), function) in &self.inlined {
            writeln!(out, "{}: {}:{}", label(key), printable(name), function.total())?;
            function.write_body(depth + 1, out)?;
        }
        Ok(())
    }
}

#[test]
fn a_discriminator_is_split_as_llvm_packs_it() {
    let packed = [0, 2, 62, 0xc0, 9, 0x402];
    assert_eq!(packed.map(split_discriminator), [(0, 0), (1, 0), (31, 0), (32, 0), (0, 4), (1, 8)]);
}
