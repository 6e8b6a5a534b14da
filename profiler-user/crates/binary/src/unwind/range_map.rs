//! Maps the bytes of one page to their unwind rules. A later insertion overrides earlier ones.

use std::ops::Range;

use profiler_ebpf::abi::PAGE_BYTES;
use profiler_ebpf::unwind::{Rule, RuleRow, base};

/// A page of dense code has about this many rules.
const TYPICAL_RUNS: usize = 2048;
/// Ranges are mostly inserted in ascending order, so this many runs at the end are searched first.
const TAIL_RUNS: usize = 4;

pub struct RangeMap {
    /// The rules, sorted by their `start`. Each applies up to the next, and the first starts at 0.
    runs: Vec<RuleRow>,
    /// The linked addresses of the current segment within the page. Insertions are clipped to them.
    addresses: Range<u64>,
    /// The offset in the page of the first of `addresses`.
    first_byte: u32,
}

impl RangeMap {
    pub fn new() -> Self {
        let mut runs = Vec::with_capacity(TYPICAL_RUNS);
        runs.push(RuleRow::whole_page(Rule::from_base(base::FP_FALLBACK)));
        Self { runs, addresses: 0..0, first_byte: 0 }
    }

    /// Clips later insertions to `addresses`, which must fit in the page when they start at `first_byte`.
    pub fn set_segment(&mut self, addresses: Range<u64>, first_byte: u32) {
        (self.addresses, self.first_byte) = (addresses, first_byte);
    }

    fn page_offset(&self, address: u64) -> u32 {
        let Range { start, end } = self.addresses;
        self.first_byte + (address.clamp(start, end) - start) as u32
    }

    pub fn insert(&mut self, addresses: Range<u64>, rule: Rule) {
        let (start, end) = (self.page_offset(addresses.start), self.page_offset(addresses.end));
        if start >= end {
            return;
        }
        let near = self.runs.len().saturating_sub(TAIL_RUNS);
        let skipped = if self.runs[near].start < start { near } else { 0 };
        let from = skipped + self.runs[skipped..].partition_point(|run| run.start < start);
        let to = from + self.runs[from..].partition_point(|run| run.start <= end);
        let (inserted, rest) =
            (RuleRow { start, rule }, RuleRow { start: end, ..self.runs[to - 1] });
        if to - from == 1 {
            self.runs[from] = inserted;
            self.runs.insert(to, rest);
        } else {
            self.runs.splice(from..to, [inserted, rest]);
        }
    }

    /// Returns the address at which the run that holds `addresses.start` ends, if that is in `addresses`.
    pub fn next_boundary(&self, addresses: Range<u64>) -> Option<u64> {
        let (start, end) = (self.page_offset(addresses.start), self.page_offset(addresses.end));
        let next = self.runs.iter().find(|run| run.start > start)?;
        (next.start < end).then(|| self.addresses.start + u64::from(next.start - self.first_byte))
    }

    /// Returns the addresses in the current segment that have been given no rule.
    pub fn holes(&self) -> Vec<Range<u64>> {
        let Range { start, end } = self.addresses;
        let address =
            |offset: u32| (start + u64::from(offset.saturating_sub(self.first_byte))).min(end);
        let ends = self.runs[1..].iter().map(|run| address(run.start)).chain([end]);
        let holes =
            self.runs.iter().zip(ends).filter(|(run, _)| run.rule.base == base::FP_FALLBACK);
        holes.map(|(run, end)| address(run.start)..end).filter(|hole| !hole.is_empty()).collect()
    }

    /// Returns the rules in order from offset 0, with equal neighbours merged.
    pub fn into_rows(mut self) -> Vec<RuleRow> {
        self.runs.pop_if(|last| u64::from(last.start) == PAGE_BYTES);
        self.runs.dedup_by_key(|run| run.rule);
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
        fn every_byte_has_the_rule_that_was_inserted_last(
            first_byte in prop_oneof![Just(0), Just(PAGE_BYTES as u32 - 64), 0..1000u32],
            insertions in prop::collection::vec((90..175u64, 0..24u64, 0..3i32), 0..40),
        ) {
            let mut rules = RangeMap::new();
            rules.set_segment(100..164, first_byte);
            let mut bytes = vec![None; PAGE_BYTES as usize];
            let page_offset = |address| first_byte as usize + address as usize - 100;
            let rule = |index: usize| Rule { cfa: insertions[index].2, ..Rule::from_base(base::SP) };
            for (index, &(start, length, _)) in insertions.iter().enumerate() {
                rules.insert(start..start + length, rule(index));
                (start.max(100)..(start + length).min(164)).for_each(|at| bytes[page_offset(at)] = Some(index));
            }
            let edge = (110..164).find(|at| bytes[page_offset(*at)] != bytes[page_offset(110)]);
            prop_assert_eq!(rules.next_boundary(110..200), edge);
            let each = bytes.iter().zip(0..).map(|(inserted, start)| {
                RuleRow { start, rule: inserted.map_or(Rule::from_base(base::FP_FALLBACK), rule) }
            });
            let mut expected = Vec::from_iter(each);
            expected.dedup_by_key(|run| run.rule);
            prop_assert_eq!(rules.into_rows(), expected);
        }
    }
}
