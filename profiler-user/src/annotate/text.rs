//! Formats an annotated listing as text.

use std::collections::BTreeMap;

use bpfprof_profile::text::{columns, count, percent, percent_of, printable, ratio};

use super::disassemble::{BranchTarget, Flow};
use super::{Annotation, CodePart, InstructionRow, SourceFiles};

/// A listing with more rows than this shows only the instructions around the sampled ones.
const MAX_UNSHORTENED_ROWS: usize = 200;
const CONTEXT_ROWS: usize = 8;
const HOTTEST_LINES: usize = 5;
/// If an instruction has at least this share of the samples, the one before it is marked as the
/// likely cause.
const MIN_SHARE_FOR_SKID: f64 = 0.05;

pub(super) fn words(text: &str) -> Vec<String> {
    text.split(',').map(str::to_owned).collect()
}

pub(super) fn finish(lines: Vec<String>) -> String {
    lines.iter().map(|line| printable(line) + "\n").collect()
}

/// Keeps only the lines near those that are flagged, and marks each gap.
pub(super) fn shortened(
    lines: Vec<(bool, Vec<String>)>,
    full: bool,
    gap_column: usize,
) -> Vec<Vec<String>> {
    let is_near = |at: usize| {
        lines[at.saturating_sub(CONTEXT_ROWS)..lines.len().min(at + CONTEXT_ROWS + 1)]
            .iter()
            .any(|line| line.0)
    };
    let kept = Vec::from_iter(
        (0..lines.len()).map(|at| (at, full || lines.len() <= MAX_UNSHORTENED_ROWS || is_near(at))),
    );
    let run = |run: &[(usize, bool)]| match run[0].1 {
        true => Vec::from_iter(run.iter().map(|(at, _)| lines[*at].1.clone())),
        false => vec![
            [
                vec![String::new(); gap_column],
                vec![format!("... {} more; --full shows them", run.len())],
            ]
            .concat(),
        ],
    };
    kept.chunk_by(|a, b| a.1 == b.1).flat_map(run).collect()
}

impl Annotation {
    pub(super) fn share(&self, weight: u64) -> String {
        ratio(weight, self.weight).filter(|_| weight > 0).map(percent).unwrap_or_default()
    }

    pub(super) fn heading(&self) -> String {
        let self_weight =
            self.parts.iter().flat_map(|part| &part.rows).map(|row| row.tally.self_weight).sum();
        let of_all = percent_of(self.weight, self.whole);
        format!(
            "{}: {} {} ({of_all} of the profile), {} in its own code",
            self.name,
            count(self.weight),
            self.unit,
            count(self_weight)
        )
    }

    pub(super) fn remarks(&self) -> Vec<String> {
        let skid = match self.has_skid {
            true => format!(
                "{} has skid: a sample lands after the instruction that took the time, which is marked.",
                self.event
            ),
            false => format!(
                "{} has no skid here: each sample is on the instruction that caused it.",
                self.event
            ),
        };
        let shown: u64 = self.parts.iter().map(CodePart::weight).sum();
        let lacking = (shown < self.weight)
            .then(|| format!("{} is in code that was not found.", self.share(self.weight - shown)));
        [skid].into_iter().chain(lacking).chain(self.notes.iter().cloned()).collect()
    }

    /// Describes an instruction: its text, its target, and whether skid has moved its samples to
    /// the next one.
    pub(super) fn describe(&self, part: &CodePart, index: usize) -> String {
        let InstructionRow { instruction, target, tally, .. } = &part.rows[index];
        let mut text = instruction.text.clone();
        text.extend(target.as_ref().map(|name| format!(" <{name}>")));
        if let Flow::Call(target) = instruction.flow {
            text +=
                if matches!(target, BranchTarget::Direct(_)) { " (direct)" } else { " (indirect)" };
        }
        let mut seen =
            Vec::from_iter(tally.callees.iter().filter(|(name, _)| Some(*name) != target.as_ref()));
        seen.sort_by_key(|(_, weight)| std::cmp::Reverse(**weight));
        if !seen.is_empty() {
            text += &format!(
                " -> {}",
                Vec::from_iter(seen.iter().take(3).map(|(name, _)| name.as_str())).join(", ")
            );
        }
        let next = part.rows.get(index + 1).filter(|next| {
            self.has_skid && ratio(next.tally.self_weight, self.weight) >= Some(MIN_SHARE_FOR_SKID)
        });
        if let Some(next) =
            next.filter(|_| matches!(instruction.flow, Flow::Next | Flow::Branch(_)))
        {
            let how = if next.only_follows { "likely" } else { "this or a jump is the" };
            text += &format!("  <- {how} cost of the {} below", self.share(next.tally.self_weight));
        }
        text
    }

    /// Returns each source line's share as it was sampled, and its share if skid is corrected by
    /// one instruction.
    fn hottest_lines(&self, sources: &mut SourceFiles) -> Vec<Vec<String>> {
        let mut by_line = BTreeMap::<_, [u64; 2]>::new();
        for part in &self.parts {
            for (index, row) in part.rows.iter().enumerate() {
                let (all, self_weight) = (row.tally.weight(), row.tally.self_weight);
                let [sampled, likely] = by_line.entry(source(row, sources)).or_default();
                (*sampled, *likely) = (*sampled + all, *likely + all - self_weight);
                let cause = &part.rows[index - usize::from(self.has_skid && row.only_follows)];
                by_line.entry(source(cause, sources)).or_default()[1] += self_weight;
            }
        }
        let mut by_line = Vec::from_iter(
            by_line.into_iter().filter(|entry| !entry.0.is_empty() && entry.1 != [0; 2]),
        );
        by_line.sort_by_key(|(_, [sampled, likely])| {
            std::cmp::Reverse((*sampled.max(likely), *likely))
        });
        let row = |(line, [sampled, likely]): (String, [u64; 2])| {
            vec![self.share(sampled), self.share(likely), line]
        };
        [words("sampled,less skid,line")]
            .into_iter()
            .chain(by_line.into_iter().take(HOTTEST_LINES).map(row))
            .collect()
    }

    pub fn text(&self, sources: &mut SourceFiles, full: bool) -> String {
        let mut lines = [vec![self.heading()], self.remarks()].concat();
        let hottest = self.hottest_lines(sources);
        lines.extend(
            sources
                .missing()
                .map(|file| format!("{file} was not found; --source-dir says where sources are.")),
        );
        if hottest.len() > 1 {
            lines.push(String::new());
            lines.extend(columns(&hottest, |column| column < 2));
        }
        for part in &self.parts {
            let mut last_source = String::new();
            let row = |(index, row): (usize, &InstructionRow)| {
                let (here, calls) =
                    (source(row, sources), row.tally.weight() - row.tally.self_weight);
                // The instruction before a sampled one may be its true cost, so it has its source too.
                let is_new = std::mem::replace(&mut last_source, here.clone()) != here
                    || part.rows[index..].iter().take(2).any(|near| near.tally.weight() > 0);
                let address = format!("{:x}", row.instruction.address);
                let cells = vec![
                    self.share(row.tally.self_weight),
                    self.share(calls),
                    address,
                    self.describe(part, index),
                    if is_new { here } else { String::new() },
                ];
                (row.tally.weight() > 0, cells)
            };
            let rows = shortened(part.rows.iter().enumerate().map(row).collect(), full, 3);
            lines.extend([
                String::new(),
                format!("{} in {}", percent_of(part.weight(), self.weight), part.title),
            ]);
            lines.extend(columns(
                &[vec![words("self,calls,address,instruction,source")], rows].concat(),
                |column| column < 3,
            ));
        }
        finish(lines)
    }
}

fn source(row: &InstructionRow, sources: &mut SourceFiles) -> String {
    let place = |frame: &bpfprof_binary::symbols::SymbolFrame| {
        format!("{}:{}", frame.file.rsplit('/').next().unwrap_or_default(), frame.line)
    };
    let Some(innermost) = row.frames.first().filter(|frame| frame.line > 0) else {
        return String::new();
    };
    let text: String =
        sources.line(&innermost.file, innermost.line).trim_start().chars().take(80).collect();
    let inlined = row
        .frames
        .windows(2)
        .take(2)
        .map(|pair| format!("  [{} inlined at {}]", pair[0].name, place(&pair[1])));
    format!("{}  {text}{}", place(innermost), String::from_iter(inlined)).trim_end().into()
}
