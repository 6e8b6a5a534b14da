//! Tells PHP's functions apart. PHP frees every function at the end of a request, and the next request
//! reuses its memory, so the check value is made from the contents of the names.

use bytemuck::{Pod, Zeroable};

use super::Layout;
use crate::abi::Spans;
use crate::opaque_zero;
use crate::unwind::Memory;

/// The value of `zend_function.type` for a function that is written in C.
const INTERNAL_FUNCTION: u8 = 1;
/// The offset of `zend_class_entry.name`.
const CLASS_NAME: u64 = 8;
/// The type tag in the header of every `zend_string`.
const STRING_TYPE: u64 = 6;
/// The offset of `zend_string.val`.
pub const STRING_TEXT: u64 = 24;

/// The index in [`Spans`] of each `zend_string` of a function. A string that it lacks has length 0.
pub mod span {
    pub const NAME: usize = 0;
    pub const CLASS: usize = 1;
    pub const FILE: usize = 2;
}

/// Bit N of a check value is set if the string in span N could not be read. That happens in a new
/// worker, whose page tables do not have all of opcache's shared memory yet. The string's address then
/// stands for its contents.
pub const UNREAD_STRINGS: u64 = 0b111;

/// The start of a `zend_function`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct FunctionHead {
    kind: u64,
    name: u64,
    class: u64,
}

impl FunctionHead {
    #[inline(always)]
    pub(super) fn is_internal(&self) -> bool {
        self.kind as u8 == INTERNAL_FUNCTION
    }

    /// Whether this is the function of the outermost frame of every fiber.
    #[inline(always)]
    pub(super) fn is_fiber_bottom(&self) -> bool {
        self.is_internal() && self.name == 0
    }
}

#[inline(always)]
fn mix(hash: u64, word: u64) -> u64 {
    (hash.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// Returns the check value of the function at `address`, and lists its memory in `spans`. Returns
/// `None` if that is not a function. To check a value again, pass its [`UNREAD_STRINGS`] as `unread`.
#[inline(always)]
pub fn identify(
    layout: &Layout,
    address: u64,
    head: &FunctionHead,
    mut unread: u64,
    spans: &mut Spans,
    memory: &mut impl Memory,
) -> Option<u64> {
    spans.fill([opaque_zero(); 2]);
    (spans[span::NAME][0], spans[3]) = (head.name, [address, size_of::<FunctionHead>() as u64]);
    let mut hash = 0;
    if !head.is_internal() {
        let file_member = address.wrapping_add(layout.file_name.into());
        let [file, lines] = memory.read_value(file_member)?;
        (spans[span::FILE][0], spans[4], hash) = (file, [file_member, 16], lines);
    }
    if head.class != 0 {
        let name_member = head.class.wrapping_add(CLASS_NAME);
        // An unreadable class counts as an unreadable name.
        spans[span::CLASS][0] = memory.read_value(name_member).unwrap_or(u64::MAX);
        spans[5] = [name_member, 8];
    }
    for index in [span::NAME, span::CLASS, span::FILE] {
        let [string, length] = &mut spans[index];
        let mut digest = if index == span::CLASS { head.class } else { *string };
        if *string != 0 {
            if let Some(contents) = digest_string(*string, length, memory)? {
                digest = if unread & 1 << index == 0 { contents } else { digest };
            } else {
                unread |= 1 << index;
            }
        }
        hash = mix(hash, digest);
    }
    Some(hash & !UNREAD_STRINGS | unread)
}

/// Returns a hash of a `zend_string`, and sets `bytes` to its size. Returns `Some(None)` if it cannot
/// be read, and `None` if it is not a string.
#[inline(always)]
fn digest_string(address: u64, bytes: &mut u64, memory: &mut impl Memory) -> Option<Option<u64>> {
    *bytes = STRING_TEXT;
    let Some([header, mut hash, length]) = memory.read_value::<[u64; 3]>(address) else {
        return Some(None);
    };
    if header >> 32 & 0xf != STRING_TYPE {
        return None;
    }
    *bytes = STRING_TEXT.saturating_add(length);
    // PHP hashes every name except the made-up file name of `eval`, whose end is what differs.
    if hash == 0 {
        let tail: [u64; 3] = memory.read_value(address.wrapping_add(length))?;
        hash = tail.into_iter().fold(0, mix);
    }
    Some(Some(hash ^ length.rotate_left(40)))
}
