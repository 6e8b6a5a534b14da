//! Puts an interpreter's frames among the native ones, each on top of the native call that runs it.

use bpfprof_runtimes::interpreter::ScriptFrame;
use profiler_ebpf::abi::WalkEnd;

use crate::InterpreterStack;

/// Returns the merged stack. `native` has the address and the location of each native frame, and
/// `reached_root` says whether that is all of them. Both stacks have their innermost frame first.
pub fn merge<'a, T>(
    native: impl Iterator<Item = (u64, T)> + Clone,
    reached_root: bool,
    is_jit_code: impl Fn(u64) -> bool,
    script: &'a InterpreterStack,
    mut locate: impl FnMut(ScriptFrame<'a>) -> T,
) -> Vec<T> {
    let ([start, end], frames) = (script.header.evaluator, ScriptFrame::parse_all(&script.frames));
    // Each of these groups is run by one native call to the evaluator.
    let mut groups = Vec::from_iter(frames.split_inclusive(ScriptFrame::is_entry));
    let count = |matches: &dyn Fn(u64) -> bool| {
        native.clone().filter(|(address, _)| matches(*address)).count()
    };
    let is_evaluator = |address: u64| (start..end).contains(&address);
    // JIT code may take over the evaluator's frame.
    let has_jit = count(&is_evaluator) < frames.iter().filter(|frame| frame.is_entry()).count();
    let is_compiled = |address| has_jit && is_jit_code(address);
    if script.header.end() == WalkEnd::Root {
        // An outermost group without an entry frame is a built-in function that native code called.
        groups.pop_if(|group| !group.last().is_some_and(ScriptFrame::is_entry));
        if reached_root {
            // For a moment the interpreter has a frame and no native call to run it, or the reverse.
            // That happens only at the innermost end, so the groups are paired from the outermost.
            groups.reverse();
            groups.resize(count(&is_evaluator) + count(&is_compiled), &[]);
            groups.reverse();
        }
    }
    let (mut groups, mut merged) = (groups.into_iter(), Vec::new());
    for (address, location) in native {
        let group =
            if is_evaluator(address) || is_compiled(address) { groups.next() } else { None };
        let locations = group.unwrap_or_default().iter().copied().map(&mut locate);
        if is_compiled(address) {
            merged.extend([location].into_iter().chain(locations));
        } else {
            merged.extend(locations.chain([location]));
        }
    }
    // The groups whose native calls are missing stand directly on the `[broken stack]` frame.
    merged.extend(groups.filter(|_| !reached_root).flatten().copied().map(locate));
    merged
}

#[test]
fn each_frame_stands_on_the_call_that_runs_it() {
    let merged = |native: &str, reached_root, frames: &[u8]| {
        let header = profiler_ebpf::abi::RuntimeFramesHeader {
            kind: 0,
            walk_end: WalkEnd::Root.to_byte().into(),
            time: 0,
            evaluator: [1, 2],
        };
        let address = |name| u64::from(name == "run") + 5 * u64::from(name == "jit");
        let native = native.split(' ').map(|name| (address(name), name.to_owned()));
        let script = InterpreterStack { header, frames: frames.to_vec() };
        merge(native, reached_root, |address| address == 5, &script, |frame| frame.function().name)
            .join(" ")
    };
    let frames = b"\0\0c\0\x01\0b\0\0\0map\0\x01\0a\0";
    assert_eq!(merged("add run call run main", true, frames), "add c b run call map a run main");
    assert_eq!(merged("call run main", true, frames), "call map a run main");
    assert_eq!(merged("run call run main", true, &frames[8..]), "run call map a run main");
    assert_eq!(merged("jit call run main", true, frames), "jit c b call map a run main");
    assert_eq!(merged("jit", false, frames), "jit c b map a");
    assert_eq!(merged("free main", true, b"\0\0map\0"), "free main");
}
