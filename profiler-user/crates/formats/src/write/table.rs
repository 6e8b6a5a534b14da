//! Tables for people: as plain text, and as Markdown.

use std::io::Write;

use anyhow::Result;
use bpfprof_profile::compare::Change;
use bpfprof_profile::text::ratio;
use bpfprof_profile::text::{columns, count, percent, printable};
use bpfprof_profile::view::costs;

use super::{Difference, Drawing, FormatWriter};

pub const TEXT_WRITER: FormatWriter = FormatWriter {
    write_diff: Some(|diff, out| TextTable::of_changes(diff).write_text(out)),
    ..FormatWriter::new("text", ".txt", |drawing, out| {
        TextTable::of_functions(drawing).write_text(out)
    })
};

pub const MARKDOWN_WRITER: FormatWriter = FormatWriter {
    write_diff: Some(|diff, out| TextTable::of_changes(diff).write_markdown(out)),
    ..FormatWriter::new("markdown", ".md", |drawing, out| {
        TextTable::of_functions(drawing).write_markdown(out)
    })
};

/// A Markdown table has at most this many rows, because it is meant for a comment on a pull
/// request.
const MAX_MARKDOWN_ROWS: usize = 30;
/// A comparison lists every significant change, and other functions up to this many rows.
const COMPARISON_ROWS: usize = 20;

/// A table whose last column is a function's name.
struct TextTable {
    notes: Vec<String>,
    header: Vec<String>,
    rows: Vec<Vec<String>>,
}

impl TextTable {
    /// Lists each function's self and total weight.
    fn of_functions(drawing: &Drawing) -> Self {
        let (recording, view) = (&drawing.profile.recording, drawing.view());
        let (total, unit) = (view.total(), printable(drawing.unit()));
        let about = format!(
            "{} {unit}: {}, {}",
            count(total),
            recording.target,
            recording.describe_sampling()
        );
        let share = |weight| percent(ratio(weight, total).unwrap_or(0.0));
        Self {
            notes: drawing.title.map(str::to_owned).into_iter().chain([about]).collect(),
            header: ["self", "total", &unit, "function"].map(str::to_owned).into(),
            rows: costs(view)
                .into_iter()
                .map(|cost| {
                    vec![
                        share(cost.self_weight),
                        share(cost.total),
                        count(cost.self_weight),
                        cost.name,
                    ]
                })
                .collect(),
        }
    }

    fn of_changes(diff: &Difference) -> Self {
        let (comparison, notes) = (diff.comparison, diff.notes.clone());
        let signed = |change: f64| {
            if change > 99.0 { "far more".into() } else { format!("{:+.1}%", change * 100.0) }
        };
        let row = |change: &Change| {
            let interval = change.low.zip(change.high).map_or(String::new(), |(low, high)| {
                format!("{} to {}", signed(low), signed(high))
            });
            let verdict = [["noise"; 2], ["faster", "slower"]][usize::from(change.significant)]
                [usize::from(change.is_rise())];
            vec![
                percent(change.share_before),
                percent(change.share_after),
                change.in_words(),
                interval,
                verdict.into(),
                change.name.clone(),
            ]
        };
        let listed = comparison
            .functions
            .iter()
            .enumerate()
            .filter(|(rank, change)| change.significant || *rank < COMPARISON_ROWS);
        let header = ["before", "after", "change", "interval", "verdict", "function"]
            .map(str::to_owned)
            .into();
        Self { notes, header, rows: listed.map(|(_, change)| row(change)).collect() }
    }

    fn write_text(&self, out: &mut dyn Write) -> Result<()> {
        let rows = [std::slice::from_ref(&self.header), &self.rows].concat();
        let lines = columns(&rows, |column| column + 1 < self.header.len());
        let notes = self.notes.iter().map(|note| printable(note));
        let text =
            String::from_iter(notes.chain([String::new()]).chain(lines).map(|line| line + "\n"));
        Ok(out.write_all(text.as_bytes())?)
    }

    fn write_markdown(&self, out: &mut dyn Write) -> Result<()> {
        // Punctuation is written as HTML entities, so that no part of a name can be markup, a link
        // or a mention.
        let inert = |text: &str| -> String {
            let character = |c: char| {
                if "\\`*_[]<>|&~@#$!:".contains(c) { format!("&#{};", c as u32) } else { c.into() }
            };
            printable(text).chars().map(character).collect()
        };
        let line = |row: &Vec<String>| {
            format!("| {} |\n", Vec::from_iter(row.iter().map(|cell| inert(cell))).join(" | "))
        };
        let mut text: String = self.notes.iter().map(|note| inert(note) + "\n\n").collect();
        text += &format!("{}{}|---|\n", line(&self.header), "|---:".repeat(self.header.len() - 1));
        text.extend(self.rows.iter().take(MAX_MARKDOWN_ROWS).map(line));
        if let more @ 1.. = self.rows.len().saturating_sub(MAX_MARKDOWN_ROWS) {
            text += &format!("\nAnd {more} more functions.\n");
        }
        Ok(out.write_all(text.as_bytes())?)
    }
}

#[test]
fn a_name_stays_one_cell_of_text() {
    let profile = bpfprof_profile::example::profile(&[("p;a|<b>`@all", 1)]);
    let drawing = Drawing::new(std::borrow::Cow::Owned(profile), Default::default(), None);
    let [text, markdown] = [TEXT_WRITER, MARKDOWN_WRITER].map(|writer| {
        let mut bytes = Vec::new();
        (writer.write)(&drawing, &mut bytes).unwrap();
        String::from_utf8(bytes).unwrap()
    });
    assert!(markdown.ends_with("| 100.0% | 100.0% | 1 | a&#124;&#60;b&#62;&#96;&#64;all |\n"));
    assert!(text.ends_with("100.0%  100.0%        1  a|<b>`@all\n"));
}
