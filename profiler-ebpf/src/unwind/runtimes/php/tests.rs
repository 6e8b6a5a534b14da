use super::*;
use crate::abi::{RuntimeInstance, UnwindError, WalkEnd};
use crate::unwind::VariablePath;
use crate::unwind::tests::{BASE, walk_with};

const fn address(word: u64) -> u64 {
    BASE + 8 * word
}

/// The frames of a script that is in line 9 of `Cart::add`, called from line 3, after `edit`.
fn walk(edit: impl Fn(&mut [u64])) -> (Vec<RuntimeFrame>, WalkEnd) {
    let string = |hash| [6 << 32, hash, 3, 0];
    let mut memory = vec![0; 64];
    for (word, values) in [
        (0, &[address(1)][..]),
        (1, &[address(52), 0, 0, address(16), 0, 0, address(8)]),
        (8, &[address(56), 0, 0, address(23), 0, CALL_TOP, 0]),
        // The method and the script's top level: name, class, file, lines, opcodes and their count.
        (16, &[2, address(36), address(30), address(44), 8, address(52), 1]),
        (23, &[2, 0, 0, address(44), 1, address(56), 1]),
        (31, &[address(40)]),
        (36, &string(0xadd)),
        (40, &string(0xca7)),
        (44, &string(0xf11e)),
        (55, &[9]),
        (59, &[3]),
    ] {
        memory[word..][..values.len()].copy_from_slice(values);
    }
    edit(&mut memory);
    let layout = Layout { file_name: 24, opcodes: 40, opcode_count: 48, ..Layout::default() };
    let instance = RuntimeInstance {
        walker: ID,
        state: VariablePath::global(BASE),
        ..RuntimeInstance::default()
    };
    let (_, walk) = walk_with::<Php>(instance.with_layout(layout), 0x30, 0, memory);
    (walk.frames[..walk.state.frame_count as usize].to_vec(), walk.state.slots[0].end())
}

#[test]
fn each_frame_has_its_function_and_its_line() {
    let (frames, end) = walk(|_| ());
    let found = Vec::from_iter(frames.iter().map(|frame| (frame.id, frame.position, frame.flags)));
    assert_eq!(found, [(address(16), 9, 0), (address(23), 3, frame_flag::ENTRY)]);
    assert_eq!(end, WalkEnd::Root);
    let (frames, _) = walk(|memory| memory[1] = address(56));
    assert_eq!(frames[0].position, 0, "the saved opcode is left over from another function");
}

#[test]
fn a_function_at_a_reused_address_has_another_check_value() {
    let check = |word: usize, value| walk(|memory| memory[word] = value).0[0].check;
    let (same, others) = (check(63, 1), [37, 41, 45, 20].map(|word| check(word, 0x123)));
    assert_eq!(same, walk(|_| ()).0[0].check);
    assert!(others.iter().all(|other| *other != same && other & function::UNREAD_STRINGS == 0));
    assert_eq!(check(17, 8) & function::UNREAD_STRINGS, 1, "the name is not resident");
}

#[test]
fn a_malformed_frame_ends_the_walk_and_keeps_the_frames_before_it() {
    for (word, value) in [(7, 8), (26, address(0))] {
        let (frames, end) = walk(|memory| memory[word] = value);
        assert_eq!((frames.len(), end), (1, WalkEnd::Failed(BAD)), "word {word}");
    }
}

#[test]
fn a_list_of_frames_that_loops_is_cut_short() {
    let too_deep = WalkEnd::Failed(UnwindError::TooDeep);
    let (frames, end) = walk(|memory| memory[7] = address(1));
    assert_eq!((frames.len(), end), (1024, too_deep));
    assert_eq!(walk(|memory| (memory[4], memory[7]) = (0, address(1))), (Vec::new(), too_deep));
}
