//! The functions as a table of own and total time.

use std::fmt::Write;

use super::Drawing;
use crate::profile::summary::{costs, ratio};
use crate::profile::text::{count, percent, printable};

pub fn write(drawing: &Drawing) -> String {
    let (recording, view) = (&drawing.profile.recording, drawing.view());
    let (total, unit) = (view.total(), printable(recording.unit()));
    let mut text = drawing.title.map_or(String::new(), |title| printable(title) + "\n");
    let about = format!("{}, {}", recording.target, recording.describe_sampling());
    let _ = writeln!(text, "{} {unit}: {}\n", count(total), printable(&about));
    let width = count(total).len().max(unit.len());
    let _ = writeln!(text, "{:>7} {:>7}  {unit:>width$}  function", "own", "total");
    let share = |weight| percent(ratio(weight, total).unwrap_or(0.0));
    for cost in costs(view) {
        let (own, total) = (share(cost.own), share(cost.total));
        let _ = writeln!(text, "{own:>7} {total:>7}  {:>width$}  {}", count(cost.own), cost.name);
    }
    text
}
