//! Writes the samples of one binary as the input of `llvm-bolt -data`, in its form without branch records.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::Result;
use bpfprof_profile::text::printable;

use super::{BinaryNeed, Drawing, FormatWriter, IGNORED_BY_DATA};

pub const WRITER: FormatWriter = FormatWriter {
    needs_binary: Some(BinaryNeed::Symbols),
    ignores: IGNORED_BY_DATA,
    ..FormatWriter::new("bolt", ".fdata", write)
};

fn write(drawing: &Drawing, out: &mut dyn Write) -> Result<()> {
    let (profile, mut counts) = (&drawing.profile, BTreeMap::<_, u64>::new());
    for row in profile.rows.iter().filter(|row| row.samples > 0) {
        let instruction = profile.stacks[row.stack]
            .user_instruction()
            .and_then(|id| drawing.instructions.get(&id));
        if let Some(symbol) = instruction.and_then(|instruction| instruction.symbol.as_ref()) {
            *counts.entry(symbol).or_default() += row.samples;
        }
    }
    // BOLT divides a block's samples by its size if the event has "cycles" in its name, which suits any measure of time.
    let event =
        if profile.recording.is_clock() { "cycles" } else { profile.recording.event_name() };
    writeln!(out, "no_lbr {}", escaped(event))?;
    for (symbol, count) in counts {
        let number = symbol.local_number.map(|number| format!("/{number}")).unwrap_or_default();
        writeln!(out, "1 {}{number} {:x} {count}", escaped(&symbol.name), symbol.offset)?;
    }
    Ok(())
}

fn escaped(name: &str) -> String {
    printable(name).replace('\\', "\\\\").replace(' ', "\\ ")
}
