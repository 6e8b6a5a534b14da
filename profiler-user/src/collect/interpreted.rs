//! Puts an interpreter's frames among the native ones, each on top of the call that runs it.

use profiler_ebpf::wire::frame;

use crate::capture::Interpreted;

/// A frame's bits, class and name.
pub type Frame<'a> = (u8, &'a [u8], &'a [u8]);

fn parse(mut bytes: &[u8]) -> Vec<Frame<'_>> {
    let next = || {
        let (bits, rest) = bytes.split_first()?;
        let mut parts = rest.splitn(3, |byte| *byte == 0);
        let frame = (*bits, parts.next()?, parts.next()?);
        bytes = parts.next()?;
        Some(frame)
    };
    std::iter::from_fn(next).collect()
}

/// `native` has each frame's address, innermost first. So has the result.
pub fn merge<T>(
    native: impl Iterator<Item = (u64, T)> + Clone,
    is_whole: bool,
    is_generated: impl Fn(u64) -> bool,
    interpreted: &Interpreted,
    mut locate: impl FnMut(Frame) -> T,
) -> Vec<T> {
    let ([start, end], frames) = (interpreted.header.evaluator, parse(&interpreted.frames));
    let is_entry = |frame: &Frame| frame.0 & frame::ENTRY != 0;
    let mut calls = Vec::from_iter(frames.split_inclusive(is_entry));
    let count = |is: &dyn Fn(u64) -> bool| native.clone().filter(|(at, _)| is(*at)).count();
    let is_evaluator = |address: u64| (start..end).contains(&address);
    // A JIT's code may take over the evaluator's frame.
    let has_jit = count(&is_evaluator) < frames.iter().filter(|it| is_entry(it)).count();
    let is_compiled = |address| has_jit && is_generated(address);
    if interpreted.header.is_whole != 0 {
        // Native code called a native function, and nothing is being interpreted.
        calls.pop_if(|call| !call.last().is_some_and(is_entry));
        if is_whole {
            // For a moment the interpreter has a frame and no call to run it, or the reverse. That
            // is always the innermost, so the outermost ones belong together.
            let evaluators = count(&is_evaluator) + count(&is_compiled);
            calls.reverse();
            calls.resize(evaluators, &[]);
            calls.reverse();
        }
    }
    let (mut calls, mut merged) = (calls.into_iter(), Vec::new());
    for (address, location) in native {
        let frames =
            if is_evaluator(address) || is_compiled(address) { calls.next() } else { None };
        let frames = frames.unwrap_or_default().iter().copied().map(&mut locate);
        if is_compiled(address) {
            merged.extend([location].into_iter().chain(frames));
        } else {
            merged.extend(frames.chain([location]));
        }
    }
    // These stand right under the mark that native frames are missing.
    merged.extend(calls.filter(|_| !is_whole).flatten().copied().map(locate));
    merged
}

#[test]
fn each_frame_stands_on_the_call_that_runs_it() {
    let merged = |native: &str, is_whole, frames: &[u8]| {
        let header = profiler_ebpf::wire::InterpretedHeader {
            kind: 0,
            is_whole: 1,
            time: 0,
            evaluator: [1, 2],
        };
        let native = native
            .split(' ')
            .map(|name| (u64::from(name == "run") + 5 * u64::from(name == "jit"), name.to_owned()));
        let name = |(_, _, name): Frame| String::from_utf8_lossy(name).into_owned();
        merge(
            native,
            is_whole,
            |at| at == 5,
            &Interpreted { header, frames: frames.to_vec() },
            name,
        )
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
