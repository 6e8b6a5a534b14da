//! The outputs that are tables: of functions, of waits, or of the changes in a comparison.

use bpfprof_profile::compare::Change;
use bpfprof_profile::text::{count, percent, percent_of, printable};
use bpfprof_profile::view::{costs, costs_with_waits};

use super::text_table::TextTable;
use super::{Difference, Drawing, FormatWriter, call_tables, waits};

pub const TEXT_WRITER: FormatWriter = FormatWriter {
    write_diff: Some(|diff, out| {
        TextTable::write_text(&[of_changes(diff)], diff.drawing.width, out)
    }),
    is_table: true,
    ..FormatWriter::new("text", ".txt", |drawing, out| {
        TextTable::write_text(&tables(drawing), drawing.width, out)
    })
};

pub const MARKDOWN_WRITER: FormatWriter = FormatWriter {
    write_diff: Some(|diff, out| {
        TextTable::write_markdown(&[of_changes(diff)], diff.drawing.limit.is_some(), out)
    }),
    is_table: true,
    ..FormatWriter::new("markdown", ".md", |drawing, out| {
        TextTable::write_markdown(
            &tables(drawing),
            drawing.limit.is_some() || drawing.table != TableView::Functions,
            out,
        )
    })
};

/// A comparison lists every significant change, and other functions up to this many rows.
const COMPARISON_ROWS: usize = 20;
/// In a narrower terminal, the intervals of a comparison would leave no room for the names.
const MIN_WIDTH_FOR_INTERVALS: usize = 80;
/// More functions than this would push the hottest off a terminal's screen.
const ROWS_ON_A_TERMINAL: usize = 25;

/// The choices of `--view`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum TableView {
    #[default]
    Functions,
    Tree,
    Stacks,
    Waits,
}

impl TableView {
    /// Returns the options that change nothing in this table.
    pub fn ignores(self) -> &'static [&'static str] {
        match self {
            Self::Functions => &["--group-by", "--split", "--reverse"],
            Self::Tree => &[],
            Self::Stacks => &["--reverse", "--sort"],
            Self::Waits => &["--split", "--reverse", "--sort"],
        }
    }
}

/// The choices of `--sort`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sort {
    SelfWeight,
    Total,
}

fn tables(drawing: &Drawing) -> Vec<TextTable> {
    match drawing.table {
        TableView::Functions => vec![of_functions(drawing)],
        TableView::Tree => vec![call_tables::tree(drawing)],
        TableView::Stacks => vec![call_tables::stacks(drawing)],
        TableView::Waits => waits::tables(drawing),
    }
}

/// Returns the lines that say what a table is of.
pub fn heading(drawing: &Drawing) -> Vec<String> {
    let recording = &drawing.profile.recording;
    let about = format!(
        "{}: {}, {}",
        drawing.describe_total(),
        recording.target,
        recording.describe_sampling()
    );
    drawing.title.map(str::to_owned).into_iter().chain([about]).collect()
}

pub fn weight_title(drawing: &Drawing) -> String {
    if drawing.options.value.is_time() { "time".into() } else { printable(drawing.unit()) }
}

/// Lists each function's self and total weight.
fn of_functions(drawing: &Drawing) -> TextTable {
    let (recording, view, value) =
        (&drawing.profile.recording, drawing.view(), drawing.options.value);
    let total = view.total();
    let share = |weight| percent_of(weight, total);
    let mut costs = if value.has_waits() {
        costs_with_waits(&drawing.profile, &drawing.options)
    } else {
        costs(view)
    };
    if drawing.sort == Some(Sort::Total) {
        costs.sort_by_key(|cost| std::cmp::Reverse(cost.total));
    }
    let limit = drawing.limit.or(drawing.width.map(|_| ROWS_ON_A_TERMINAL)).unwrap_or(usize::MAX);
    let mut notes = heading(drawing);
    if drawing.limit.is_none() && costs.len() > limit {
        notes.push(format!(
            "The first {limit} of {} functions; -n lists more.",
            count(costs.len() as u64)
        ));
    }
    let shown = costs.into_iter().take(limit);
    TextTable {
        notes,
        header: ["self", "total", &weight_title(drawing), "function"].map(str::to_owned).into(),
        rows: shown
            .map(|cost| {
                vec![
                    share(cost.self_weight),
                    share(cost.total),
                    recording.format_weight(value, cost.self_weight),
                    cost.name,
                ]
            })
            .collect(),
        numbers: 3,
    }
}

fn of_changes(diff: &Difference) -> TextTable {
    let (comparison, notes) = (diff.comparison, diff.notes.clone());
    let signed = |change: f64| {
        if change > 99.0 { "far more".into() } else { format!("{:+.1}%", change * 100.0) }
    };
    let row = |change: &Change| {
        let interval = change
            .low
            .zip(change.high)
            .map_or(String::new(), |(low, high)| format!("{} to {}", signed(low), signed(high)));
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
    let listed = comparison.functions.iter().enumerate().filter(|(rank, change)| {
        change.significant || *rank < diff.drawing.limit.unwrap_or(COMPARISON_ROWS)
    });
    let header =
        ["before", "after", "change", "interval", "verdict", "function"].map(str::to_owned).into();
    let rows = listed.map(|(_, change)| row(change)).collect();
    let mut table = TextTable { notes, header, numbers: 5, rows };
    if diff.drawing.width.is_some_and(|width| width < MIN_WIDTH_FOR_INTERVALS) {
        table.numbers -= 1;
        table.rows.iter_mut().chain([&mut table.header]).for_each(|row| drop(row.remove(3)));
    }
    table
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
