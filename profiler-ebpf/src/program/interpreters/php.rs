//! PHP 8's chain of `zend_execute_data`. The state is `EG(current_execute_data)`, and the first
//! offset is that of `zend_op_array.filename`.

use profiler_ebpf::wire::{MAX_USER_FRAMES, frame};

use super::Walk;
use crate::kernel::{Loop, read_user};

/// In a frame: `func`, the two words of `This`, and `prev_execute_data`.
const FRAME_FUNCTION: u64 = 24;
/// In the second word of `This`: the function was called from C.
const CALL_TOP: u64 = 1 << 17;
const INTERNAL_FUNCTION: u8 = 1;
const CLASS_NAME: u64 = 8;
const STRING_TEXT: u64 = 24;
const STRING_TYPE: u64 = 6;

#[inline(always)]
pub fn walk(walk: &mut Walk) {
    walk.next = read_user(walk.interpreter.state).unwrap_or(0);
    Frames(walk).repeat(MAX_USER_FRAMES as u32);
}

struct Frames<'a>(&'a mut Walk);

impl Loop for Frames<'_> {
    #[inline(always)]
    fn round(&mut self) -> bool {
        climb(self.0).unwrap_or(false)
    }
}

#[inline(always)]
fn climb(walk: &mut Walk) -> Option<bool> {
    if walk.next == 0 {
        walk.record.header.is_whole = 1;
        return None;
    }
    let [function, _, call, caller]: [u64; 4] = read_user(walk.next.wrapping_add(FRAME_FUNCTION))?;
    walk.next = caller;
    // The engine has frames of its own, for generators and for calls from C.
    if function == 0 {
        return Some(true);
    }
    let [kind, name, class]: [u64; 3] = read_user(function)?;
    let is_internal = kind as u8 == INTERNAL_FUNCTION;
    let entry = if call & CALL_TOP != 0 && !is_internal { frame::ENTRY } else { 0 };
    let (mut bits, mut name, mut class) = (entry, name, class);
    if name == 0 && is_internal {
        // The bottom of a fiber. What resumed it is on another native stack.
        walk.next = 0;
        return Some(true);
    } else if name == 0 {
        name = read_user(function.wrapping_add(walk.interpreter.offsets[0].into()))?;
        (read_user::<u64>(name)? >> 32 & 0xf == STRING_TYPE).then_some(())?;
        (bits, class) = (entry | frame::FILE, 0);
    } else if class != 0 {
        class = read_user::<u64>(class.wrapping_add(CLASS_NAME))?.wrapping_add(STRING_TEXT);
    }
    Some(walk.add(bits, class, name.wrapping_add(STRING_TEXT)))
}
