//! Puts the frames of runtimes among the native ones.
//!
//! The walk gives an interpreter's frames to each native call of its evaluator, from the innermost on.
//! They are paired again here, for two reasons. A deferred walk gives them all at the point where it
//! stopped. And for a moment an interpreter has a frame and no native call to run it, or the reverse.
//! That happens only at the innermost end, so a complete stack is paired from the outermost.

use std::ops::Range;

use bpfprof_runtimes::{Evaluator, RuntimeId};
use profiler_ebpf::abi::{RuntimeFrame, RuntimeSlot, UnwindError, WalkEnd, frame_flag};

use crate::RuntimeStack;

/// The sizes of functions are not known here. An address is taken to be in one if it is the nearest after
/// its start, and nearer than this.
const MAX_CALL_OFFSET: u32 = 4096;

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

/// What a native frame's address is in.
#[derive(Clone, Copy, PartialEq)]
pub enum Code {
    Generated,
    /// The mapping that starts here, if there is one.
    Mapped(Option<u64>),
}

/// One native call of an evaluator.
struct Call {
    /// The index of the native frame that the group stands on.
    base: usize,
    /// The index of the group's JIT code, unless that is known to have stored its position.
    compiled: Option<usize>,
}

/// Returns the merged stack. `native` has the address of each native frame, and `reached_root` says
/// whether that is all of them. All stacks have their innermost frame first.
pub fn merge(
    native: &[u64],
    reached_root: bool,
    code_at: impl Fn(u64) -> Code,
    script: &RuntimeStack,
) -> Vec<Placed> {
    // Each frame goes with the number of native frames that are inside it.
    let mut merged = Vec::with_capacity(script.frames.len() + native.len() + 1);
    let mut replaced = Vec::new();
    for (index, slot) in script.state.slots.iter().enumerate() {
        let frames = script.frames.iter().filter(|frame| usize::from(frame.slot) == index);
        let (mut frames, before) = (Vec::from_iter(frames.copied()), merged.len());
        if evaluator(slot) == Evaluator::HasOwnStack {
            merged.extend(frames.iter().map(|frame| (native.len(), Placed::Script(*frame))));
        } else if !slot.instance.is_jit() {
            restore_order(&mut frames);
            let calls = evaluator_calls(native, &code_at, slot, &frames, &mut replaced);
            pair_with_calls(&mut merged, native, reached_root, &calls, slot, &frames);
        } else {
            // A JIT compiler's frame takes the place of the native frame of its own code.
            let depth = |frame: &RuntimeFrame| usize::from(frame.native_depth);
            frames.retain(|frame| depth(frame) < native.len());
            replaced.extend(frames.iter().map(depth));
            merged.extend(frames.iter().map(|frame| (depth(frame), Placed::Script(*frame))));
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
    replaced.sort_unstable();
    let shown = (0..native.len()).filter(|index| replaced.binary_search(index).is_err());
    merged.extend(shown.map(|index| (index, Placed::Native(index))));
    merged.sort_by_key(|(depth, _)| *depth);
    merged.into_iter().map(|(_, placed)| placed).collect()
}

fn evaluator(slot: &RuntimeSlot) -> Evaluator {
    RuntimeId::of_walker(slot.instance.walker)
        .map_or(Evaluator::RunsFrames, |runtime| runtime.evaluator())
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

/// Returns the native calls that run the groups of `frames`. `replaced` gets the native frames that
/// only stand for those frames, and so are not shown.
fn evaluator_calls(
    native: &[u64],
    code_at: impl Fn(u64) -> Code,
    slot: &RuntimeSlot,
    frames: &[RuntimeFrame],
    replaced: &mut Vec<usize>,
) -> Vec<Call> {
    let instance = &slot.instance;
    let ranges = (0..instance.ranges.len()).take(instance.evaluator_ranges as usize);
    let is_evaluator = |index: usize| {
        native
            .get(index)
            .is_some_and(|at| ranges.clone().any(|range| instance.range_holds(range, *at)))
    };
    let code = |index: usize| native.get(index).map(|address| code_at(*address));
    let is_generated = |index| code(index) == Some(Code::Generated);
    let evaluators = Vec::from_iter((0..native.len()).filter(|index| is_evaluator(*index)));
    let interpreted = |base| Call { base, compiled: None };
    match evaluator(slot) {
        Evaluator::RunsFrames | Evaluator::HasOwnStack => {
            let has_jit = evaluators.len() < frames.iter().filter(|frame| is_entry(frame)).count();
            let call = |index| match is_evaluator(index) {
                true => Some(interpreted(index)),
                false => (has_jit && is_generated(index))
                    .then_some(Call { base: index + 1, compiled: Some(index) }),
            };
            (0..native.len()).filter_map(call).collect()
        }
        Evaluator::AfterTrampoline => {
            replaced.extend(
                evaluators.iter().map(|index| index + 1).filter(|caller| is_generated(*caller)),
            );
            evaluators.into_iter().map(interpreted).collect()
        }
        Evaluator::CallsLoop => {
            let inner_ends = [0].into_iter().chain(evaluators.iter().map(|index| index + 1));
            let call = |(inner_end, &evaluator): (usize, &usize)| {
                // Generated code that another library calls, such as libffi, is not the runtime's.
                let is_own =
                    |index: &usize| is_generated(*index) && code(index + 1) == code(evaluator);
                let compiled = Vec::from_iter((inner_end..evaluator).filter(is_own));
                replaced.extend(&compiled);
                match compiled.first() {
                    Some(&base) => Call { base, compiled: (base == 0).then_some(base) },
                    None => interpreted(evaluator.saturating_sub(1).max(inner_end)),
                }
            };
            inner_ends.zip(&evaluators).map(call).collect()
        }
        Evaluator::Reenters => {
            let goes_on = |index: usize| index.checked_sub(2).is_some_and(is_evaluator);
            evaluators.into_iter().filter(|index| !goes_on(*index)).map(interpreted).collect()
        }
    }
}

fn pair_with_calls(
    merged: &mut Vec<(usize, Placed)>,
    native: &[u64],
    reached_root: bool,
    calls: &[Call],
    slot: &RuntimeSlot,
    frames: &[RuntimeFrame],
) {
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
        // A group whose native call is missing stands directly on the `[broken stack]` frame.
        let missing = Call { base: native.len(), compiled: None };
        let (call, start) = (calls.get(number).unwrap_or(&missing), merged.len());
        let inner_end =
            number.checked_sub(1).map_or(0, |inner| calls.get(inner).unwrap_or(&missing).base + 1);
        let mut base = call.base;
        merged.extend(group.iter().rev().map(|frame| {
            if frame.flags & frame_flag::NATIVE == 0 {
                return (base, Placed::Script(*frame));
            }
            base = base.min(call.compiled.unwrap_or(base));
            base = caller_of(frame.position, native, inner_end..base).unwrap_or(base);
            (base, Placed::Script(RuntimeFrame { position: 0, ..*frame }))
        }));
        merged[start..].reverse();
        // JIT code stores its position only when it calls out, so that of the innermost frame is stale.
        if call.compiled.is_some()
            && number == 0
            && let Some((_, Placed::Script(innermost))) = merged.get_mut(start)
        {
            innermost.position = 0;
        }
    }
}

/// Returns the index of the caller of the native frame, among those in `range`, that is in the function
/// whose address ends in `function`. There is none if that function has ended in a tail call.
fn caller_of(function: u32, native: &[u64], range: Range<usize>) -> Option<usize> {
    let function = Some(function).filter(|function| *function != 0)?;
    let offset = |index: &usize| (native[*index] as u32).wrapping_sub(function);
    let near = range.rev().filter(|index| offset(index) < MAX_CALL_OFFSET);
    Some(near.min_by_key(offset)? + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In `script`, `!` ends an entry frame's name, and `<` that of a reversed frame. A name in capitals
    /// is implemented by the native function of that name.
    fn merged(native: &str, reached_root: bool, script: &str, end: WalkEnd) -> String {
        merged_in("PHP", native, reached_root, script, end)
    }

    fn merged_in(
        runtime: &str,
        native: &str,
        reached_root: bool,
        script: &str,
        end: WalkEnd,
    ) -> String {
        let (native, names) =
            (Vec::from_iter(native.split(' ')), Vec::from_iter(script.split(' ')));
        let address = |name: &&str| match *name {
            "sort" => 0x10000,
            "cmp" => 0x10100,
            "new" => 0x20000,
            _ => {
                ["", "run", "jit", "ffi"].iter().position(|known| known == name).unwrap_or(0) as u64
            }
        };
        let frame = |(id, name): (u64, &&str)| {
            let flags = u8::from(name.ends_with('!')) | u8::from(name.ends_with('<')) << 1;
            let position = address(&name.to_lowercase().as_str()) as u32;
            let flags =
                flags | if name.starts_with(char::is_uppercase) { frame_flag::NATIVE } else { 0 };
            RuntimeFrame { id, flags, position, ..RuntimeFrame::default() }
        };
        let mut stack =
            RuntimeStack { frames: (0..).zip(&names).map(frame).collect(), ..Default::default() };
        let slot = &mut stack.state.slots[0];
        (slot.instance.evaluator_ranges, slot.instance.ranges[0]) = (1, [1, 1]);
        slot.instance.walker = RuntimeId::named(runtime).unwrap().walker().unwrap();
        slot.walk_end = end.to_byte().into();
        let code_at =
            |address| if address == 2 { Code::Generated } else { Code::Mapped(Some(address / 3)) };
        let addresses = Vec::from_iter(native.iter().map(address));
        let name = |placed| match placed {
            Placed::Native(index) => native[index],
            Placed::Script(frame) => names[frame.id as usize].trim_end_matches(['!', '<']),
            Placed::Unread => "?",
            Placed::Truncated => "|",
        };
        let frames = merge(&addresses, reached_root, code_at, &stack);
        Vec::from_iter(frames.into_iter().map(name)).join(" ")
    }

    #[test]
    fn each_frame_stands_on_the_call_that_runs_it() {
        for (native, reached_root, script, expected) in [
            ("add run call run main", true, "c b! map a!", "add c b run call map a run main"),
            ("call run main", true, "c b! map a!", "call map a run main"),
            ("run call run main", true, "map a!", "run call map a run main"),
            ("jit call run main", true, "c b! map a!", "jit c b call map a run main"),
            ("add jit run main", true, "MD5 b! a!", "add MD5 jit b a run main"),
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
    fn each_kind_of_evaluator_has_its_own_place_for_the_frames() {
        for (runtime, native, expected) in [
            ("Python", "run jit call run jit main", "b run call a run main"),
            ("Ruby", "add loop run call loop run main", "add b loop run call a loop run main"),
            ("Ruby", "run call jit send loop run main", "b run call a send loop run main"),
            ("Ruby", "loop run jit ffi loop run main", "b loop run jit ffi a loop run main"),
            ("Perl", "run catch run call xs run main", "b run catch run call xs a run main"),
        ] {
            assert_eq!(merged_in(runtime, native, true, "b! a!", WalkEnd::Root), expected);
        }
    }

    #[test]
    fn a_method_in_c_stands_directly_under_its_own_function() {
        let native = "eq cmp send qsort sort call loop run main";
        let expected = "eq cmp CMP send qsort sort SORT call NEW a loop run main";
        assert_eq!(merged_in("Ruby", native, true, "CMP SORT NEW a!", WalkEnd::Root), expected);
    }

    #[test]
    fn the_frames_that_a_runtime_did_not_give_are_marked() {
        let failed = |error| merged("add run main", true, "c b", WalkEnd::Failed(error));
        assert_eq!(failed(UnwindError::TooDeep), "add c b run | main");
        assert_eq!(failed(UnwindError::BadRuntimeFrame), "add c b ? run main");
    }
}
