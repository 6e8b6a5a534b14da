//! Holds each distinct stack once, within a memory budget.

use bpfprof_profile::{Blocked, Id, Interner, Location, Profile, Stack};
use rustc_hash::FxHashMap;

use crate::{StackFinisher, WalkOutcome};

/// The memory that a stack takes beside its frames, both here and when it is drawn.
const OVERHEAD_BYTES: usize = 160;
/// Once nine tenths of the budget are used, a new stack keeps only this many inner frames. Once all
/// of it is used, a new stack keeps one.
const DEPTH_NEAR_BUDGET: usize = 4;

pub struct StackTable {
    stacks: Interner<(Stack, WalkOutcome)>,
    states: FxHashMap<(Id<Stack>, Blocked), Id<Stack>>,
    bytes: usize,
    budget_bytes: usize,
    /// Whether any stack has lost its outer frames to the budget.
    pub has_cut_any: bool,
}

impl StackTable {
    pub fn new(budget_bytes: usize) -> Self {
        Self {
            stacks: Interner::default(),
            states: FxHashMap::default(),
            bytes: 0,
            budget_bytes,
            has_cut_any: false,
        }
    }

    pub fn intern(&mut self, stack: Stack, outcome: WalkOutcome) -> Id<Stack> {
        let mut key = (stack, outcome);
        if self.bytes > self.budget_bytes / 10 * 9 && !self.stacks.contains(&key) {
            let depth = if self.bytes > self.budget_bytes { 1 } else { DEPTH_NEAR_BUDGET };
            if key.0.frames.len() > depth {
                key.1 = outcome.cut_for_memory(&mut key.0, depth);
                self.has_cut_any = true;
            }
        }
        let bytes = OVERHEAD_BYTES + key.0.frames.capacity() * size_of::<Id<Location>>();
        let (next_index, index) = (self.stacks.len(), self.stacks.intern(key).index());
        if index == next_index {
            self.bytes += bytes;
        }
        Id::at(index)
    }

    pub fn get(&self, id: Id<Stack>) -> &Stack {
        &self.stacks[Id::at(id.index())].0
    }

    /// Returns a stack that differs from a known one only in its state.
    pub fn in_state(&mut self, id: Id<Stack>, state: Blocked) -> Id<Stack> {
        if let Some(known) = self.states.get(&(id, state)) {
            return *known;
        }
        let (stack, outcome) = self.stacks[Id::at(id.index())].clone();
        let new = self.intern(Stack { blocked: Some(state), ..stack }, outcome);
        *self.states.entry((id, state)).or_insert(new)
    }

    /// Gives its stacks to a profile that has its locations and rows. Also counts the samples in
    /// those rows by the reasons why their stacks lack frames.
    pub fn finish(self, profile: &mut Profile) {
        let mut samples_by_stack = vec![0; self.stacks.len()];
        profile.rows.iter().for_each(|row| samples_by_stack[row.stack.index()] += row.samples);
        let (mut finisher, mut errors) =
            (StackFinisher::new(profile), std::collections::BTreeMap::new());
        let settle = |((mut stack, outcome), samples): ((Stack, WalkOutcome), u64)| {
            for reason in finisher.settle(&mut stack, outcome).into_iter().filter(|_| samples > 0) {
                *errors.entry(reason).or_default() += samples;
            }
            stack
        };
        profile.stacks =
            self.stacks.into_list().into_iter().zip(samples_by_stack).map(settle).collect();
        profile.recording.unwind_errors =
            errors.into_iter().map(|(reason, samples)| (reason.into(), samples)).collect();
    }
}

#[test]
fn past_the_budget_known_stacks_stay_complete_and_new_ones_keep_their_innermost_frame() {
    let stack = |outermost| Stack {
        frames: [0, 1, 2, 3, 4, outermost].map(Id::at).into(),
        ..Stack::default()
    };
    let mut table = StackTable::new(10_000);
    let ids = Vec::from_iter(
        (0..1000).map(|outermost| table.intern(stack(outermost), WalkOutcome::default())),
    );
    assert!(table.has_cut_any && table.stacks.len() < 60);
    assert_eq!(table.intern(stack(0), WalkOutcome::default()), ids[0]);

    let mut profile = Profile {
        locations: (0..1000).map(|_| Location::default()).collect(),
        ..Profile::default()
    };
    table.finish(&mut profile);
    let last = &profile.stacks[ids[999]];
    assert_eq!((last.frames[0], last.end), (Id::at(0), bpfprof_profile::StackEnd::Truncated));
}
