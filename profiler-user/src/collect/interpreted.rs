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
    interpreted: &Interpreted,
    mut locate: impl FnMut(Frame) -> T,
) -> Vec<T> {
    let ([start, end], frames) = (interpreted.header.evaluator, parse(&interpreted.frames));
    let is_entry = |frame: &Frame| frame.0 & frame::ENTRY != 0;
    let mut calls = Vec::from_iter(frames.split_inclusive(is_entry));
    if interpreted.header.is_whole != 0 {
        // Native code called a native function, and nothing is being interpreted.
        calls.pop_if(|call| !call.last().is_some_and(is_entry));
        if is_whole {
            // For a moment the interpreter has a frame and no call to run it, or the reverse. That
            // is always the innermost, so the outermost ones belong together.
            let evaluators = native.clone().filter(|(at, _)| (start..end).contains(at)).count();
            calls.reverse();
            calls.resize(evaluators, &[]);
            calls.reverse();
        }
    }
    let (mut calls, mut merged) = (calls.into_iter(), Vec::new());
    for (address, location) in native {
        if (start..end).contains(&address) {
            merged.extend(calls.next().unwrap_or_default().iter().copied().map(&mut locate));
        }
        merged.push(location);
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
        let native = native.split(' ').map(|name| (u64::from(name == "run"), name.to_owned()));
        let name = |(_, _, name): Frame| String::from_utf8_lossy(name).into_owned();
        merge(native, is_whole, &Interpreted { header, frames: frames.to_vec() }, name).join(" ")
    };
    let frames = b"\0\0c\0\x01\0b\0\0\0map\0\x01\0a\0";
    assert_eq!(merged("add run call run main", true, frames), "add c b run call map a run main");
    assert_eq!(merged("call run main", true, frames), "call map a run main");
    assert_eq!(merged("run call run main", true, &frames[8..]), "run call map a run main");
    assert_eq!(merged("jit", false, frames), "jit c b map a");
    assert_eq!(merged("free main", true, b"\0\0map\0"), "free main");
}
