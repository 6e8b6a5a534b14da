//! Walks PHP 8's linked list of `zend_execute_data`. [`Interpreter::state`] is the address of
//! `EG(current_execute_data)`, and the first of [`Interpreter::offsets`] is that of
//! `zend_op_array.filename`.

use super::{Cursor, RuntimeStep};
use crate::abi::{Interpreter, UnwindError, frame_flag};
use crate::unwind::Memory;

/// PHP's value of [`Interpreter::language`].
pub const ID: u32 = 1;

/// The offset of `zend_execute_data.func`. The two words of `This` follow it, and then
/// `prev_execute_data`.
const FRAME_FUNCTION: u64 = 24;
/// The bit in the second word of `This` that says that the function was called from C.
const CALL_TOP: u64 = 1 << 17;
/// The value of `zend_function.type` for a function that is written in C.
const INTERNAL_FUNCTION: u8 = 1;
/// The offset of `zend_class_entry.name`.
const CLASS_NAME: u64 = 8;
/// The offset of `zend_string.val`.
const STRING_TEXT: u64 = 24;
/// The type tag in the header of every `zend_string`.
const STRING_TYPE: u64 = 6;

/// Reads the frame at the cursor, and moves the cursor to its caller.
#[inline(always)]
pub fn step(
    interpreter: &Interpreter,
    cursor: &mut Cursor,
    memory: &mut impl Memory,
) -> Result<RuntimeStep, UnwindError> {
    const BAD: UnwindError = UnwindError::BadRuntimeFrame;
    if !cursor.is_started {
        cursor.is_started = true;
        cursor.next = memory.read_value(interpreter.state).ok_or(BAD)?;
    }
    if cursor.next == 0 {
        return Ok(RuntimeStep::Root);
    }
    let [function, _, call_info, caller]: [u64; 4] =
        memory.read_value(cursor.next.wrapping_add(FRAME_FUNCTION)).ok_or(BAD)?;
    cursor.next = caller;
    // The engine pushes frames without a function, for generators and for calls from C.
    if function == 0 {
        return Ok(RuntimeStep::Hidden);
    }
    let [kind, mut name, mut class]: [u64; 3] = memory.read_value(function).ok_or(BAD)?;
    let is_internal = kind as u8 == INTERNAL_FUNCTION;
    let mut flags = if call_info & CALL_TOP != 0 && !is_internal { frame_flag::ENTRY } else { 0 };
    if name == 0 && is_internal {
        // This is the outermost frame of a fiber. The code that resumed the fiber is on another
        // native stack, so its frames do not belong in this sample.
        cursor.next = 0;
        return Ok(RuntimeStep::Hidden);
    } else if name == 0 {
        let filename = function.wrapping_add(interpreter.offsets[0].into());
        name = memory.read_value(filename).ok_or(BAD)?;
        if memory.read_value::<u64>(name).ok_or(BAD)? >> 32 & 0xf != STRING_TYPE {
            return Err(BAD);
        }
        (flags, class) = (flags | frame_flag::FILE, 0);
    } else if class != 0 {
        let class_name: u64 = memory.read_value(class.wrapping_add(CLASS_NAME)).ok_or(BAD)?;
        class = class_name.wrapping_add(STRING_TEXT);
    }
    Ok(RuntimeStep::Frame { flags, class, name: name.wrapping_add(STRING_TEXT) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::abi::WalkEnd;
    use crate::unwind::runtimes::RuntimeWalk;
    use crate::unwind::tests::BASE;

    const fn address(word: u64) -> u64 {
        BASE + 8 * word
    }

    /// The memory of a script `a.php` that is in `Cart::add`, and the walk of it after `edit`.
    fn walk(edit: impl Fn(&mut [u64])) -> (Vec<u8>, WalkEnd) {
        let string = |text: &[u8; 8]| [STRING_TYPE << 32, 0, 0, u64::from_le_bytes(*text)];
        let mut memory = vec![0; 48];
        for (word, values) in [
            (0, &[address(1)][..]),
            // The two frames, from `func` on.
            (4, &[address(16), 0, 0, address(8)]),
            (11, &[address(20), 0, CALL_TOP, 0]),
            // The method, the script's top level with its file name, and the class.
            (16, &[2, address(28), address(25)]),
            (20, &[2, 0, 0, address(36)]),
            (26, &[address(32)]),
            (28, &string(b"add\0\0\0\0\0")),
            (32, &string(b"Cart\0\0\0\0")),
            (36, &string(b"a.php\0\0\0")),
        ] {
            memory[word..][..values.len()].copy_from_slice(values);
        }
        edit(&mut memory);
        let interpreter =
            Interpreter { language: ID, offsets: [24, 0, 0], state: BASE, evaluator: [0; 2] };
        let walk = RuntimeWalk::run(&interpreter, 0, &mut memory);
        (walk.frames().to_vec(), walk.record.header.end())
    }

    #[test]
    fn a_method_has_its_class_and_top_level_code_has_its_file() {
        assert_eq!(walk(|_| ()), (b"\0Cart\0add\0\x03\0a.php\0".to_vec(), WalkEnd::Root));
    }

    #[test]
    fn a_malformed_frame_ends_the_walk_and_keeps_the_frames_before_it() {
        let expected = (b"\0Cart\0add\0".to_vec(), WalkEnd::Failed(UnwindError::BadRuntimeFrame));
        assert_eq!(walk(|memory| memory[7] = 8), expected, "the caller is unreadable");
        assert_eq!(walk(|memory| memory[36] = 0), expected, "the file name is not a string");
    }

    #[test]
    fn a_list_of_frames_that_loops_is_cut_short() {
        let (frames, end) = walk(|memory| memory[7] = address(1));
        assert_eq!((frames.len(), end), (10 * 1024, WalkEnd::Failed(UnwindError::TooDeep)));
    }
}
