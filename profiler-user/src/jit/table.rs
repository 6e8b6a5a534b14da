//! Which function was at an address, and when.

use rustc_hash::FxHashMap;

use super::entry::Entry;
use super::lost::Lost;

/// A lookup goes back through this many of the functions that were near its address.
const MAX_HISTORY: usize = 4096;
/// The name of an entry that stands for not knowing. No runtime can write it.
const UNKNOWN: &str = "\0";

#[derive(Default)]
pub struct Table {
    entries: Vec<Entry>,
    /// The entries that start in each block, oldest first. Those of each class of size have blocks
    /// of that size, so an entry reaches no further than the next block.
    blocks: FxHashMap<(u32, u64), Vec<u32>>,
    /// One bit for each class in use.
    classes: u64,
    lost: Lost,
    /// About how much memory it takes.
    pub bytes: usize,
}

impl Table {
    pub fn add(&mut self, mut entry: Entry) {
        if entry.name.is_empty() {
            let Some(old) = self.find(entry.source, entry.since).map(|index| self.get(index))
            else {
                return;
            };
            (entry.name, entry.source) = (old.name.clone(), old.source);
        }
        if self.has(&entry) {
            return;
        }
        let class = entry.size.next_power_of_two().ilog2().next_multiple_of(3).max(9);
        self.classes |= 1 << class;
        self.blocks
            .entry((class, entry.start >> class))
            .or_default()
            .push(self.entries.len() as u32);
        self.bytes += 2 * size_of::<Entry>() + entry.name.len();
        self.entries.push(entry);
    }

    /// Whether the entry only repeats the latest one for its address.
    fn has(&self, entry: &Entry) -> bool {
        let latest = self.find(entry.start, u64::MAX).map(|index| self.get(index));
        latest.is_some_and(|it| {
            (it.start, it.size, &it.name) == (entry.start, entry.size, &entry.name)
        })
    }

    /// Adds an entry that began at some time between its `since` and `by`. If it replaces other
    /// code, nobody can tell which of the two ran in between.
    pub fn add_late(&mut self, entry: Entry, by: u64) {
        if entry.since < by && !self.has(&entry) && self.find(entry.start, u64::MAX).is_some() {
            self.add(Entry { name: UNKNOWN.into(), ..entry });
            self.add(Entry { since: by, ..entry });
        } else {
            self.add(entry);
        }
    }

    /// Leaves an entry out. No older one may then pass for it, and nothing more may be added.
    pub fn lose(&mut self, entry: &Entry) {
        if !self.has(entry) {
            self.lost.add(entry.start, entry.start + entry.size, entry.since);
        }
    }

    pub fn has_lost_any(&self) -> bool {
        !self.lost.is_empty()
    }

    pub fn get(&self, index: u32) -> &Entry {
        &self.entries[index as usize]
    }

    /// The last entry that had begun by `time`. Failing that, the first one after it: a runtime
    /// that is asked late lists its old code as if it were new.
    pub fn find(&self, address: u64, time: u64) -> Option<u32> {
        let (mut before, mut after) = (None, None::<u32>);
        let mut classes = if self.lost.covers(address, time) { 0 } else { self.classes };
        while classes != 0 {
            let class = classes.trailing_zeros();
            classes &= classes - 1;
            let blocks =
                [0, 1].map(|back| self.blocks.get(&(class, (address >> class).wrapping_sub(back))));
            for block in blocks.into_iter().flatten() {
                for &index in block.iter().rev().take(MAX_HISTORY) {
                    let entry = self.get(index);
                    if address.wrapping_sub(entry.start) >= entry.size {
                        continue;
                    } else if entry.since <= time {
                        before = before.max(Some(index));
                        break;
                    }
                    let is_earlier = |old: u32| (entry.since, !index) < (self.get(old).since, !old);
                    after = after.filter(|old| !is_earlier(*old)).or(Some(index));
                }
            }
        }
        before.or(after).filter(|index| self.get(*index).name != UNKNOWN)
    }
}
