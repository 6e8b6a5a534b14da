//! The rules of one page, added in strokes of which the later cover the earlier.

use std::ops::Range;

use profiler_ebpf::tables::PAGE_BYTES;
use profiler_ebpf::unwind::{Rule, base};

/// A page of dense code has about this many rules.
const USUAL_RUNS: usize = 2048;
/// Strokes mostly come in order, and then touch only this many of the last runs.
const NEAR_THE_END: usize = 4;

pub struct RangeMap {
    /// What is left of each stroke, in order. The first starts with the page.
    runs: Vec<Rule>,
    /// The addresses that can be added, and where in the page they start.
    addresses: Range<u64>,
    first_byte: u16,
}

impl RangeMap {
    pub fn new() -> Self {
        let mut runs = Vec::with_capacity(USUAL_RUNS);
        runs.push(Rule::plain(base::GUESS));
        Self { runs, addresses: 0..0, first_byte: 0 }
    }

    /// From now on, only `addresses` are added. They must fit in the page from `first_byte` on.
    pub fn place(&mut self, addresses: Range<u64>, first_byte: u16) {
        (self.addresses, self.first_byte) = (addresses, first_byte);
    }

    fn byte(&self, address: u64) -> u16 {
        let Range { start, end } = self.addresses;
        self.first_byte + (address.clamp(start, end) - start) as u16
    }

    pub fn insert(&mut self, addresses: Range<u64>, rule: Rule) {
        let (start, end) = (self.byte(addresses.start), self.byte(addresses.end));
        if start >= end {
            return;
        }
        let near = self.runs.len().saturating_sub(NEAR_THE_END);
        let skipped = if self.runs[near].start < start { near } else { 0 };
        let from = skipped + self.runs[skipped..].partition_point(|run| run.start < start);
        let to = from + self.runs[from..].partition_point(|run| run.start <= end);
        let (stroke, rest) = (Rule { start, ..rule }, Rule { start: end, ..self.runs[to - 1] });
        if to - from == 1 {
            self.runs[from] = stroke;
            self.runs.insert(to, rest);
        } else {
            self.runs.splice(from..to, [stroke, rest]);
        }
    }

    /// Where the stroke at the first of `addresses` gives way to another, if that is among them.
    pub fn first_edge(&self, addresses: Range<u64>) -> Option<u64> {
        let (start, end) = (self.byte(addresses.start), self.byte(addresses.end));
        let next = self.runs.iter().find(|run| run.start > start)?;
        (next.start < end).then(|| self.addresses.start + u64::from(next.start - self.first_byte))
    }

    /// In order, starting with the page, and each unlike the one before.
    pub fn into_rules(mut self) -> Vec<Rule> {
        self.runs.pop_if(|last| u64::from(last.start) == PAGE_BYTES);
        self.runs.dedup_by_key(|run| Rule { start: 0, ..*run });
        self.runs
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(bpfprof_profile::example::seeded())]

        #[test]
        fn every_byte_has_the_rule_of_its_last_stroke(
            first_byte in prop_oneof![Just(0), Just(PAGE_BYTES as u16 - 64), 0..1000u16],
            strokes in prop::collection::vec((90..175u64, 0..24u64, 0..3i32), 0..40),
        ) {
            let mut rules = RangeMap::new();
            rules.place(100..164, first_byte);
            let mut bytes = vec![None; PAGE_BYTES as usize];
            let byte = |address| usize::from(first_byte) + address as usize - 100;
            let rule = |index: usize| Rule { cfa: strokes[index].2, ..Rule::plain(base::SP) };
            for (index, &(start, length, _)) in strokes.iter().enumerate() {
                rules.insert(start..start + length, rule(index));
                (start.max(100)..(start + length).min(164)).for_each(|at| bytes[byte(at)] = Some(index));
            }
            let edge = (110..164).find(|at| bytes[byte(*at)] != bytes[byte(110)]);
            prop_assert_eq!(rules.first_edge(110..200), edge);
            let each = bytes.iter().zip(0..).map(|(stroke, start)| {
                Rule { start, ..stroke.map_or(Rule::plain(base::GUESS), rule) }
            });
            let mut expected = Vec::from_iter(each);
            expected.dedup_by_key(|it| Rule { start: 0, ..*it });
            prop_assert_eq!(rules.into_rules(), expected);
        }
    }
}
