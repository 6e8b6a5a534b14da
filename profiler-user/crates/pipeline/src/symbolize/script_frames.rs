//! Puts the frames of runtimes among the native ones.
//!
//! The walk gives an interpreter's frames to each native call of its evaluator, from the innermost on.
//! They are paired again here, for two reasons. A deferred walk gives them all at the point where it
//! stopped. And for a moment an interpreter has a frame and no native call to run it, or the reverse.
//! That happens only at the innermost end, so a complete stack is paired from the outermost.

use profiler_ebpf::abi::{RuntimeFrame, RuntimeSlot, UnwindError, WalkEnd, frame_flag};

use crate::RuntimeStack;

/// One frame of the merged stack.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Placed {
    /// The native frame with this index.
    Native(usize),
    Script(RuntimeFrame),
    /// Stands for frames of a runtime that could not be read.
    Unread,
    /// The frames of a runtime ran out of room here, so the stack must end.
    Truncated,
}

/// Returns the merged stack. `native` has the address of each native frame, and `reached_root` says
/// whether that is all of them. All stacks have their innermost frame first.
pub fn merge(
    native: &[u64],
    reached_root: bool,
    is_jit_code: impl Fn(u64) -> bool,
    script: &RuntimeStack,
) -> Vec<Placed> {
    // Each frame goes with the number of native frames that are inside it.
    let mut merged = Vec::with_capacity(script.frames.len() + native.len() + 1);
    for (index, slot) in script.state.slots.iter().enumerate() {
        let frames = script.frames.iter().filter(|frame| usize::from(frame.slot) == index);
        let (mut frames, before) = (Vec::from_iter(frames.copied()), merged.len());
        if slot.instance.evaluator_ranges > 0 {
            restore_order(&mut frames);
            pair_with_evaluators(&mut merged, native, reached_root, &is_jit_code, slot, &frames);
        } else {
            // A JIT compiler's frame stands under the native frame of its own code.
            let depth = |frame: &RuntimeFrame| usize::from(frame.native_depth) + 1;
            let believed = frames.iter().filter(|frame| depth(frame) <= native.len());
            merged.extend(believed.map(|frame| (depth(frame), Placed::Script(*frame))));
        }
        match (merged[before..].last(), slot.end()) {
            (Some(&(depth, _)), WalkEnd::Failed(UnwindError::TooDeep)) => {
                // The native call that runs the last of the frames is kept.
                merged.push((depth + 1, Placed::Truncated))
            }
            (Some(&(depth, _)), WalkEnd::Failed(_)) => merged.push((depth, Placed::Unread)),
            _ => {}
        }
    }
    merged.extend((0..native.len()).map(|index| (index, Placed::Native(index))));
    merged.sort_by_key(|(depth, _)| *depth);
    merged.into_iter().map(|(_, placed)| placed).collect()
}

fn is_entry(frame: &RuntimeFrame) -> bool {
    frame.flags & frame_flag::ENTRY != 0
}

/// Turns each run of [`frame_flag::REVERSED`] frames around, and joins it to the group before it.
fn restore_order(frames: &mut [RuntimeFrame]) {
    for run in frames.chunk_by_mut(|_, next| next.flags & frame_flag::REVERSED != 0) {
        let [first, reversed @ ..] = run else { continue };
        reversed.reverse();
        if let Some(last) = reversed.last_mut() {
            last.flags = std::mem::take(&mut first.flags);
        }
    }
}

fn pair_with_evaluators(
    merged: &mut Vec<(usize, Placed)>,
    native: &[u64],
    reached_root: bool,
    is_jit_code: impl Fn(u64) -> bool,
    slot: &RuntimeSlot,
    frames: &[RuntimeFrame],
) {
    let instance = &slot.instance;
    let evaluators = (0..instance.ranges.len()).take(instance.evaluator_ranges as usize);
    let is_evaluator =
        |address| evaluators.clone().any(|range| instance.range_holds(range, address));
    // JIT code may take over the evaluator's frame.
    let has_jit = native.iter().filter(|address| is_evaluator(**address)).count()
        < frames.iter().filter(|frame| is_entry(frame)).count();
    let runs_group =
        |index: &usize| is_evaluator(native[*index]) || has_jit && is_jit_code(native[*index]);
    let calls = Vec::from_iter((0..native.len()).filter(runs_group));
    // Each of these groups is run by one native call.
    let mut groups = Vec::from_iter(frames.split_inclusive(is_entry));
    if slot.end() == WalkEnd::Root {
        // An outermost group without an entry frame is a built-in function that native code called.
        groups.pop_if(|group| !group.last().is_some_and(is_entry));
        if reached_root {
            groups.reverse();
            groups.resize(calls.len(), &[]);
            groups.reverse();
        }
    }
    for (number, group) in groups.into_iter().enumerate() {
        let (depth, is_compiled) = match calls.get(number) {
            Some(&call) if is_evaluator(native[call]) => (call, false),
            Some(&call) => (call + 1, true),
            // A group whose native call is missing stands directly on the `[broken stack]` frame.
            None => (native.len(), false),
        };
        let start = merged.len();
        merged.extend(group.iter().map(|frame| (depth, Placed::Script(*frame))));
        // JIT code stores its position only when it calls out, so that of the innermost frame is stale.
        if is_compiled
            && number == 0
            && let Some((_, Placed::Script(innermost))) = merged.get_mut(start)
        {
            innermost.position = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In `script`, `!` ends an entry frame's name, and `<` that of a reversed frame.
    fn merged(native: &str, reached_root: bool, script: &str, end: WalkEnd) -> String {
        let (native, names) =
            (Vec::from_iter(native.split(' ')), Vec::from_iter(script.split(' ')));
        let frame = |(id, name): (u64, &&str)| {
            let flags = u8::from(name.ends_with('!')) | u8::from(name.ends_with('<')) << 1;
            RuntimeFrame { id, flags, ..RuntimeFrame::default() }
        };
        let mut stack =
            RuntimeStack { frames: (0..).zip(&names).map(frame).collect(), ..Default::default() };
        let slot = &mut stack.state.slots[0];
        (slot.instance.evaluator_ranges, slot.instance.ranges[0]) = (1, [1, 1]);
        slot.walk_end = end.to_byte().into();
        let address = |name: &&str| u64::from(*name == "run") + 5 * u64::from(*name == "jit");
        let addresses = Vec::from_iter(native.iter().map(address));
        let name = |placed| match placed {
            Placed::Native(index) => native[index],
            Placed::Script(frame) => names[frame.id as usize].trim_end_matches(['!', '<']),
            Placed::Unread => "?",
            Placed::Truncated => "|",
        };
        let frames = merge(&addresses, reached_root, |address| address == 5, &stack);
        Vec::from_iter(frames.into_iter().map(name)).join(" ")
    }

    #[test]
    fn each_frame_stands_on_the_call_that_runs_it() {
        for (native, reached_root, script, expected) in [
            ("add run call run main", true, "c b! map a!", "add c b run call map a run main"),
            ("call run main", true, "c b! map a!", "call map a run main"),
            ("run call run main", true, "map a!", "run call map a run main"),
            ("jit call run main", true, "c b! map a!", "jit c b call map a run main"),
            ("jit", false, "c b! map a!", "jit c b map a"),
            ("free main", true, "map", "free main"),
            (
                "run next run",
                true,
                "f inner! outer< middle< a!",
                "f inner middle outer run next a run",
            ),
        ] {
            assert_eq!(merged(native, reached_root, script, WalkEnd::Root), expected);
        }
    }

    #[test]
    fn the_frames_that_a_runtime_did_not_give_are_marked() {
        let failed = |error| merged("add run main", true, "c b", WalkEnd::Failed(error));
        assert_eq!(failed(UnwindError::TooDeep), "add c b run | main");
        assert_eq!(failed(UnwindError::BadRuntimeFrame), "add c b ? run main");
    }
}
