//! The addresses of the symbols that were dropped because their table was full. Any older symbol that
//! the table has at such an address may be out of date.

use std::collections::BTreeMap;

/// When there are more ranges than this, those that are close together are joined.
const MAX_RANGES: usize = 65_536;

#[derive(Default)]
pub struct DroppedRanges {
    /// Maps a range's start to its end and to the time of its earliest dropped symbol. The ranges
    /// never overlap.
    ranges: BTreeMap<u64, (u64, u64)>,
    /// Ranges that are no further apart than this are joined.
    gap: u64,
}

impl DroppedRanges {
    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    pub fn add(&mut self, start: u64, end: u64, since: u64) {
        self.join(start, end, since);
        while self.ranges.len() > MAX_RANGES {
            self.gap = self.gap.saturating_mul(2).max(16);
            for (start, (end, since)) in std::mem::take(&mut self.ranges) {
                self.join(start, end, since);
            }
        }
    }

    fn join(&mut self, mut start: u64, mut end: u64, mut since: u64) {
        while let Some((&other_start, &(other_end, other_since))) =
            self.ranges.range(..=end.saturating_add(self.gap)).next_back()
            && other_end.saturating_add(self.gap) >= start
        {
            self.ranges.remove(&other_start);
            (start, end, since) =
                (start.min(other_start), end.max(other_end), since.min(other_since));
        }
        self.ranges.insert(start, (end, since));
    }

    pub fn covers(&self, address: u64, time: u64) -> bool {
        let last = self.ranges.range(..=address).next_back();
        last.is_some_and(|(_, (end, since))| address < *end && *since <= time)
    }
}

#[test]
fn any_number_of_ranges_stay_covered_in_bounded_memory_and_far_addresses_do_not() {
    let (mut dropped, starts) =
        (DroppedRanges::default(), (0..200_000u64).map(|number| (1 << 20) + 100 * number));
    starts.clone().for_each(|start| dropped.add(start, start + 10, 5));
    assert!(
        dropped.ranges.len() <= MAX_RANGES
            && starts.clone().all(|start| dropped.covers(start + 9, 5))
    );
    assert!(!dropped.covers(1 << 20, 4) && !dropped.covers(1000, 9) && !dropped.covers(1 << 40, 9));
}
