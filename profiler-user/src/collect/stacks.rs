//! Holds each distinct stack once, within a budget, and settles at the end how each one ends.

use bpfprof_profile::{Id, Interner, Location, Profile, Stack, StackEnd};

use super::{replaced, start_code};

/// What a stack takes beside its frames, here and when it is drawn.
const OVERHEAD_BYTES: usize = 160;
/// Past nine tenths of the budget a new stack keeps this many inner frames, and past all of it one.
const FRAMES_WHEN_CROWDED: usize = 4;

/// What only names can settle about how a stack ends.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Doubt {
    None,
    /// A walk by frame pointers may have ended in start code, which keeps none.
    FramePointers {
        ended_in_zero: bool,
    },
    /// A walk by tables had to trust a frame pointer after this many frames, and met a zero
    /// one or stopped in generated code, as Erlang's stacks do.
    Guessed {
        sure_frames: usize,
    },
}

pub struct Stacks {
    all: Interner<(Stack, Doubt)>,
    bytes: usize,
    budget: usize,
    /// Whether any has lost its outer frames to the budget.
    pub were_cut: bool,
}

impl Stacks {
    pub fn new(budget: usize) -> Self {
        Self { all: Interner::default(), bytes: 0, budget, were_cut: false }
    }

    #[cfg(test)]
    fn get(&self, id: Id<Stack>) -> &Stack {
        &self.all[Id::at(id.index())].0
    }

    pub fn intern(&mut self, stack: Stack, doubt: Doubt) -> Id<Stack> {
        let mut key = (stack, doubt);
        if self.bytes > self.budget / 10 * 9 && !self.all.contains(&key) {
            let frames = if self.bytes > self.budget { 1 } else { FRAMES_WHEN_CROWDED };
            if key.0.frames.len() > frames {
                (key, self.were_cut) = ((cut(key.0, key.1, frames), Doubt::None), true);
            }
        }
        let (count, bytes) =
            (self.all.len(), OVERHEAD_BYTES + key.0.frames.capacity() * size_of::<Id<Location>>());
        let index = self.all.intern(key).index();
        self.bytes += if index == count { bytes } else { 0 };
        Id::at(index)
    }

    /// Fills in the stacks of a profile that has its names.
    pub fn finish(self, profile: &mut Profile) {
        let settle = |(mut stack, doubt): (Stack, Doubt)| {
            match doubt {
                Doubt::FramePointers { ended_in_zero }
                    if start_code::ends(profile, &stack, ended_in_zero) =>
                {
                    stack.end = StackEnd::Root
                }
                Doubt::Guessed { .. } if start_code::is_named_as_start(profile, &stack) => {
                    stack.end = StackEnd::Root
                }
                Doubt::Guessed { sure_frames } => stack.frames.truncate(sure_frames),
                _ => {}
            }
            stack
        };
        profile.stacks = self.all.into_list().into_iter().map(settle).collect();
        replaced::mark_lost_callers(profile);
    }
}

fn cut(mut stack: Stack, doubt: Doubt, frames: usize) -> Stack {
    let frames =
        if let Doubt::Guessed { sure_frames } = doubt { frames.min(sure_frames) } else { frames };
    stack.frames = stack.frames[..frames].to_vec();
    (stack.kernel_frames, stack.kernel_truncated, stack.end) =
        (stack.kernel_frames.min(frames), false, StackEnd::Truncated);
    stack.interrupt.iter_mut().for_each(|it| it.frames = it.frames.min(frames));
    stack
}

#[test]
fn past_the_budget_known_stacks_stay_whole_and_new_ones_keep_their_innermost_frame() {
    let stack = |outermost| Stack {
        frames: [0, 1, 2, 3, 4, outermost].map(Id::at).into(),
        ..Stack::default()
    };
    let mut stacks = Stacks::new(10_000);
    let ids = Vec::from_iter((0..1000).map(|it| stacks.intern(stack(it), Doubt::None)));
    assert!(
        stacks.were_cut && stacks.all.len() < 60 && stacks.intern(stack(0), Doubt::None) == ids[0]
    );
    assert_eq!(
        (stacks.get(ids[999]).frames[0], stacks.get(ids[999]).end),
        (Id::at(0), StackEnd::Truncated)
    );
}
