//! A table for people: as plain text, and as Markdown.

use std::io::Write;

use anyhow::Result;
use bpfprof_profile::text::{columns, printable};

/// A Markdown table has at most this many rows, because it is meant for a comment on a pull
/// request.
const MAX_MARKDOWN_ROWS: usize = 30;

/// Some lines of text, and then a table unless there is no header.
#[derive(Default)]
pub struct TextTable {
    pub notes: Vec<String>,
    pub header: Vec<String>,
    pub rows: Vec<Vec<String>>,
    /// How many of the first columns are aligned right.
    pub numbers: usize,
}

impl TextTable {
    /// A row that is longer than `width` is cut.
    pub fn write_text(tables: &[Self], width: Option<usize>, out: &mut dyn Write) -> Result<()> {
        let texts = tables.iter().map(|table| table.text(width.unwrap_or(usize::MAX)));
        Ok(out.write_all(Vec::from_iter(texts).join("\n").as_bytes())?)
    }

    /// With `is_limited`, the rows have been chosen already, and all are written.
    pub fn write_markdown(tables: &[Self], is_limited: bool, out: &mut dyn Write) -> Result<()> {
        let limit = if is_limited { usize::MAX } else { MAX_MARKDOWN_ROWS };
        Ok(out.write_all(
            Vec::from_iter(tables.iter().map(|table| table.markdown(limit))).join("\n").as_bytes(),
        )?)
    }

    fn text(&self, width: usize) -> String {
        let rows = [&self.header]
            .into_iter()
            .chain(&self.rows)
            .map(|row| Vec::from_iter(row.iter().map(|cell| printable(cell))));
        let lines = [String::new()]
            .into_iter()
            .chain(columns(&Vec::from_iter(rows), |column| column < self.numbers))
            .map(|line| match line.chars().nth(width) {
                Some(_) => line.chars().take(width.saturating_sub(1)).chain(['…']).collect(),
                None => line,
            });
        let notes = self.notes.iter().map(|note| printable(note));
        notes.chain(lines.filter(|_| !self.header.is_empty())).map(|line| line + "\n").collect()
    }

    fn markdown(&self, limit: usize) -> String {
        // Punctuation is written as HTML entities, so that no part of a name can be markup, a link
        // or a mention.
        let inert = |text: &str| -> String {
            let character = |c: char| {
                if "\\`*_[]<>|&~@#$!:".contains(c) { format!("&#{};", c as u32) } else { c.into() }
            };
            // A tree's indentation would be dropped as white space.
            let text = printable(text);
            let name = text.trim_start_matches([' ', '│']);
            let indentation = text[..text.len() - name.len()].replace(' ', "&nbsp;");
            indentation + &String::from_iter(name.chars().map(character))
        };
        let line = |row: &Vec<String>| {
            format!("| {} |\n", Vec::from_iter(row.iter().map(|cell| inert(cell))).join(" | "))
        };
        let mut text: String = self.notes.iter().map(|note| inert(note) + "\n\n").collect();
        if !self.header.is_empty() {
            let alignments =
                "|---:".repeat(self.numbers) + &"|---".repeat(self.header.len() - self.numbers);
            text += &format!("{}{alignments}|\n", line(&self.header));
        }
        text.extend(self.rows.iter().take(limit).map(line));
        if let more @ 1.. = self.rows.len().saturating_sub(limit) {
            text += &format!("\nAnd {more} more functions.\n");
        }
        text
    }
}
