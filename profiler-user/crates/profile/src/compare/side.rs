//! The cost of each function in one set of runs, by blocks of time.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::view::{FoldedStacks, ViewOptions, WaitFrames};
use crate::{Interner, Profile};

/// Each run's time slices are joined into at most this many blocks, so that neighboring blocks are
/// less correlated.
const BLOCKS: usize = 32;

#[derive(Clone, Default)]
pub struct BlockCosts {
    /// The cost in each block of time. The list is empty for a function that never ran.
    pub by_block: Vec<f64>,
    pub samples: f64,
}

impl BlockCosts {
    pub fn total(&self) -> f64 {
        // The sum of no floats is minus zero, which would be printed with its sign.
        self.by_block.iter().sum::<f64>() + 0.0
    }

    pub fn minus(&self, part: &Self) -> Self {
        let mut rest =
            Self { by_block: self.by_block.clone(), samples: self.samples - part.samples };
        rest.by_block
            .iter_mut()
            .zip(&part.by_block)
            .for_each(|(sum, part)| *sum = (*sum - part).max(0.0));
        rest
    }

    fn add(&mut self, block: usize, samples: u64, events: u64) {
        if self.by_block.len() <= block {
            self.by_block.resize(block + 1, 0.0);
        }
        self.by_block[block] += events as f64;
        self.samples += samples as f64;
    }
}

#[derive(Default)]
pub struct Side {
    pub all: BlockCosts,
    /// For each run, the indices of its blocks.
    pub run_blocks: Vec<Range<usize>>,
    functions: FxHashMap<usize, BlockCosts>,
    /// Each function's cost with all that it calls, if that was asked for.
    inclusive: FxHashMap<usize, BlockCosts>,
    none: BlockCosts,
}

impl Side {
    /// Functions are matched by name, because their addresses differ between builds.
    pub fn of(
        runs: &[Profile],
        options: &ViewOptions,
        inclusive: bool,
        names: &mut Interner<String>,
    ) -> Self {
        let mut side = Self::default();
        for run in runs {
            let mut starts = Vec::from_iter(run.rows.iter().map(|row| row.slice.start));
            starts.sort_unstable();
            starts.dedup();
            let (first, count) = (side.blocks(), starts.len().clamp(1, BLOCKS));
            side.run_blocks.push(first..first + count);
            let (frames, shown) = FoldedStacks::by_row(
                run,
                &ViewOptions { waits: WaitFrames::UpToCall, ..options.clone() },
            );
            let mut functions = FxHashMap::default();
            for (row, stack) in run.rows.iter().zip(shown).filter(|(row, _)| row.events() > 0) {
                let Some(stack) = stack else { continue };
                let mut outwards =
                    stack.iter().rev().filter(|id| frames[**id].is_code()).map(|id| {
                        *functions
                            .entry(*id)
                            .or_insert_with(|| names.intern(frames[*id].function()).index())
                    });
                let Some(leaf) = outwards.next() else { continue };
                let block = first
                    + starts.partition_point(|start| *start < row.slice.start) * count
                        / starts.len();
                let add =
                    |costs: &mut BlockCosts| costs.add(block, row.samples.max(1), row.events());
                add(side.functions.entry(leaf).or_default());
                add(&mut side.all);
                if inclusive {
                    // A recursive function counts once in each stack.
                    for function in FxHashSet::from_iter(outwards.chain([leaf])) {
                        add(side.inclusive.entry(function).or_default());
                    }
                }
            }
        }
        side
    }

    pub fn costs(&self, function: usize) -> &BlockCosts {
        self.functions.get(&function).unwrap_or(&self.none)
    }

    pub fn inclusive_costs(&self, function: usize) -> &BlockCosts {
        self.inclusive.get(&function).unwrap_or(&self.none)
    }

    pub fn runs(&self) -> usize {
        self.run_blocks.len()
    }

    pub fn blocks(&self) -> usize {
        self.run_blocks.last().map_or(0, |blocks| blocks.end)
    }
}
