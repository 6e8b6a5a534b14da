//! Tables for people: as plain text, and as Markdown.

use bpfprof_profile::compare::{Change, Comparison};
use bpfprof_profile::text::ratio;
use bpfprof_profile::text::{columns, count, percent, printable};
use bpfprof_profile::view::costs;

use super::Drawing;

/// A pull request's comment has little room.
const MAX_MARKDOWN_ROWS: usize = 30;
/// A comparison lists every significant change, and other functions up to this many rows.
const COMPARISON_ROWS: usize = 20;

/// The last column is a function's name.
pub struct Table {
    notes: Vec<String>,
    header: Vec<String>,
    rows: Vec<Vec<String>>,
}

impl Table {
    /// Each function's own and total time.
    pub fn of_costs(drawing: &Drawing) -> Self {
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
            header: ["own", "total", &unit, "function"].map(str::to_owned).into(),
            rows: costs(view)
                .into_iter()
                .map(|it| vec![share(it.own), share(it.total), count(it.own), it.name])
                .collect(),
        }
    }

    pub fn of_changes(comparison: &Comparison, notes: Vec<String>) -> Self {
        let signed = |change: f64| {
            if change > 99.0 { "far more".into() } else { format!("{:+.1}%", change * 100.0) }
        };
        let row = |it: &Change| {
            let interval = it.low.zip(it.high).map_or(String::new(), |(low, high)| {
                format!("{} to {}", signed(low), signed(high))
            });
            let verdict = [["noise"; 2], ["faster", "slower"]][usize::from(it.significant)]
                [usize::from(it.is_rise())];
            vec![
                percent(it.share_before),
                percent(it.share_after),
                it.in_words(),
                interval,
                verdict.into(),
                it.name.clone(),
            ]
        };
        let listed = comparison
            .functions
            .iter()
            .enumerate()
            .filter(|(rank, it)| it.significant || *rank < COMPARISON_ROWS);
        let header = ["before", "after", "change", "interval", "verdict", "function"]
            .map(str::to_owned)
            .into();
        Self { notes, header, rows: listed.map(|(_, it)| row(it)).collect() }
    }

    pub fn text(&self) -> String {
        let rows = [std::slice::from_ref(&self.header), &self.rows].concat();
        let lines = columns(&rows, |column| column + 1 < self.header.len());
        let notes = self.notes.iter().map(|note| printable(note));
        notes.chain([String::new()]).chain(lines).map(|line| line + "\n").collect()
    }

    pub fn markdown(&self) -> String {
        // As entities, no character of a name can be markup, a link or a mention.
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
        text
    }
}

#[test]
fn a_name_stays_one_cell_of_text() {
    let profile = bpfprof_profile::example::profile(&[("p;a|<b>`@all", 1)]);
    let table =
        Table::of_costs(&Drawing::new(std::borrow::Cow::Owned(profile), Default::default(), None));
    assert!(
        table.markdown().ends_with("| 100.0% | 100.0% | 1 | a&#124;&#60;b&#62;&#96;&#64;all |\n")
    );
    assert!(table.text().ends_with("100.0%  100.0%        1  a|<b>`@all\n"));
}
