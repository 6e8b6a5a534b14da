//! Two listings of one function, side by side.

use std::time::{Duration, Instant};

use bpfprof_profile::text::columns;
use similar::{Algorithm, capture_diff_slices_deadline};

use super::text::{finish, shortened, words};
use super::{Annotation, InstructionRow};

impl Annotation {
    /// Shows the hottest part of each side, aligned by their instructions.
    pub fn side_by_side(&self, after: &Self, full: bool) -> String {
        let mut lines =
            vec![format!("before  {}", self.heading()), format!("after   {}", after.heading())];
        let mut remarks = indexmap::IndexSet::<String>::from_iter(
            self.remarks().into_iter().chain(after.remarks()),
        );
        remarks.extend(
            (self.parts.len() + after.parts.len() > 2)
                .then(|| "Only the hottest part or compilation of each side is shown.".into()),
        );
        lines.extend(remarks.into_iter().chain([String::new()]));
        let keys =
            [self, after].map(|side| Vec::from_iter(side.parts[0].rows.iter().map(comparison_key)));
        let deadline = Some(Instant::now() + Duration::from_secs(5));
        let mut rows = Vec::new();
        for step in capture_diff_slices_deadline(Algorithm::Patience, &keys[0], &keys[1], deadline)
        {
            let (tag, mut old, mut new) = step.as_tag_tuple();
            while let pair @ ([Some(_), _] | [_, Some(_)]) = [old.next(), new.next()] {
                let mark = match pair {
                    _ if tag == similar::DiffTag::Equal => "",
                    [_, None] => "-",
                    [None, _] => "+",
                    _ => "~",
                };
                let cells = |side: &Self, index: Option<usize>| {
                    let part = &side.parts[0];
                    index.map_or_else(Default::default, |at| {
                        [side.share(part.rows[at].tally.weight()), side.describe(part, at)]
                    })
                };
                let ([a, b], [c, d]) = (cells(self, pair[0]), cells(after, pair[1]));
                rows.push((
                    !(mark.is_empty() && a.is_empty() && c.is_empty()),
                    vec![mark.into(), a, b, c, d],
                ));
            }
        }
        let header = vec![words(",before,instruction,after,instruction")];
        lines.extend(columns(&[header, shortened(rows, full, 2)].concat(), |column| {
            column % 2 == 1
        }));
        finish(lines)
    }
}

/// Returns the instruction's text without its addresses, which differ between any two builds or
/// runs.
fn comparison_key(row: &InstructionRow) -> String {
    let without_address = |word: &str| {
        let digits = word.strip_prefix("0x").map_or(0, str::len);
        if digits > 0 && row.instruction.target().is_some() || digits > 3 {
            "address".into()
        } else {
            word.to_owned()
        }
    };
    let words = row
        .instruction
        .text
        .split(|character: char| !character.is_ascii_alphanumeric())
        .map(without_address);
    Vec::from_iter(words.chain(row.target.clone())).join(" ")
}
