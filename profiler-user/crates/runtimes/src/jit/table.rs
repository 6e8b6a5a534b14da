//! Answers which JIT function was at an address at a given time.

use rustc_hash::FxHashMap;

use super::JitSymbol;
use super::dropped::DroppedRanges;

/// A lookup goes back through at most this many of the symbols that have been near its address.
const MAX_HISTORY: usize = 4096;
/// A symbol with this name marks a time in which the code at its address is unknown. Neither file
/// format can hold this name.
const UNKNOWN: &str = "\0";

#[derive(Default)]
pub struct JitSymbolTable {
    symbols: Vec<JitSymbol>,
    /// Maps a size class and a block of addresses to the symbols that start in that block, oldest
    /// first. A class's blocks are as large as its largest symbol, so a symbol reaches no further
    /// than the next block.
    blocks: FxHashMap<(u32, u64), Vec<u32>>,
    /// Has one bit set for each size class that is in use.
    size_classes: u64,
    dropped: DroppedRanges,
    /// An estimate of the memory that the table takes.
    pub bytes: usize,
}

impl JitSymbolTable {
    pub fn add(&mut self, mut symbol: JitSymbol) {
        if symbol.name.is_empty() {
            let Some(moved) = self.find(symbol.source, symbol.since) else { return };
            let moved = self.get(moved);
            (symbol.name, symbol.source) = (moved.name.clone(), moved.source);
        }
        if self.is_repeat(&symbol) {
            return;
        }
        let class = symbol.size.next_power_of_two().ilog2().next_multiple_of(3).max(9);
        self.size_classes |= 1 << class;
        let block = self.blocks.entry((class, symbol.start >> class)).or_default();
        block.push(self.symbols.len() as u32);
        self.bytes += 2 * size_of::<JitSymbol>() + symbol.name.len();
        self.symbols.push(symbol);
    }

    /// Whether the symbol is the same as the latest one at its address.
    fn is_repeat(&self, symbol: &JitSymbol) -> bool {
        let latest = self.find(symbol.start, u64::MAX).map(|index| self.get(index));
        latest.is_some_and(|latest| {
            (latest.start, latest.size, &latest.name) == (symbol.start, symbol.size, &symbol.name)
        })
    }

    /// Adds a symbol whose code appeared at some time between its `since` and `latest`. If it
    /// replaces other code, its address is unknown between those times.
    pub fn add_undated(&mut self, symbol: JitSymbol, latest: u64) {
        let replaces_code =
            || !self.is_repeat(&symbol) && self.find(symbol.start, u64::MAX).is_some();
        if symbol.since < latest && replaces_code() {
            self.add(JitSymbol { name: UNKNOWN.into(), ..symbol });
            self.add(JitSymbol { since: latest, ..symbol });
        } else {
            self.add(symbol);
        }
    }

    /// Records that there was no room for a symbol, so that no older one is taken for it. The caller
    /// must add no more symbols after this.
    pub fn drop_symbol(&mut self, symbol: &JitSymbol) {
        if !self.is_repeat(symbol) {
            self.dropped.add(symbol.start, symbol.start + symbol.size, symbol.since);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.symbols.is_empty()
    }

    pub fn has_dropped_any(&self) -> bool {
        !self.dropped.is_empty()
    }

    pub fn get(&self, index: u32) -> &JitSymbol {
        &self.symbols[index as usize]
    }

    /// Returns the index of the last symbol that had appeared at `address` by `time`. If there is
    /// none, it returns the first one after `time`, because a runtime that is attached to late lists
    /// its old code as if it were new.
    pub fn find(&self, address: u64, time: u64) -> Option<u32> {
        let (mut before, mut after) = (None, None::<u32>);
        let mut classes = if self.dropped.covers(address, time) { 0 } else { self.size_classes };
        while classes != 0 {
            let class = classes.trailing_zeros();
            classes &= classes - 1;
            let blocks =
                [0, 1].map(|back| self.blocks.get(&(class, (address >> class).wrapping_sub(back))));
            for block in blocks.into_iter().flatten() {
                for &index in block.iter().rev().take(MAX_HISTORY) {
                    let symbol = self.get(index);
                    if address.wrapping_sub(symbol.start) >= symbol.size {
                        continue;
                    } else if symbol.since <= time {
                        before = before.max(Some(index));
                        break;
                    }
                    let is_earlier =
                        |old: u32| (symbol.since, !index) < (self.get(old).since, !old);
                    after = after.filter(|old| !is_earlier(*old)).or(Some(index));
                }
            }
        }
        before.or(after).filter(|index| self.get(*index).name != UNKNOWN)
    }
}
