//! Tells PHP's functions apart. PHP frees every function at the end of a request, and the next request
//! reuses its memory, so the check value is made from the contents of the names.

use bytemuck::{Pod, Zeroable};

use super::Layout;
use crate::abi::Span;
use crate::unwind::Memory;
use crate::unwind::runtimes::reading::mix;

/// The value of `zend_function.type` for a function that is written in C.
const INTERNAL_FUNCTION: u8 = 1;
/// The offset of `zend_class_entry.name`.
const CLASS_NAME: u64 = 8;
/// The type tag in the header of every `zend_string`.
const STRING_TYPE: u64 = 6;
/// The offset of `zend_string.val`.
const STRING_TEXT: u64 = 24;

/// The index of each text among a function's spans. A text that it lacks is empty.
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

/// Returns the check value of the function at `address`, and its texts. Returns `None` if that is not
/// a function. To check a value again, pass its [`UNREAD_STRINGS`] as `unread`.
#[inline(always)]
pub(super) fn identify(
    layout: &Layout,
    address: u64,
    head: &FunctionHead,
    mut unread: u64,
    memory: &mut impl Memory,
) -> Option<(u64, [Span; 3])> {
    let (mut strings, mut texts, mut hash) = ([head.name, 0, 0], [Span::default(); 3], 0);
    if !head.is_internal() {
        [strings[span::FILE], hash] =
            memory.read_value(address.wrapping_add(layout.file_name.into()))?;
    }
    if head.class != 0 {
        // An unreadable class counts as an unreadable name.
        strings[span::CLASS] =
            memory.read_value(head.class.wrapping_add(CLASS_NAME)).unwrap_or(u64::MAX);
    }
    for index in [span::NAME, span::CLASS, span::FILE] {
        let string = strings[index];
        let mut digest = if index == span::CLASS { head.class } else { string };
        if string != 0 {
            if let Some(contents) = digest_string(string, &mut texts[index], memory)? {
                digest = if unread & 1 << index == 0 { contents } else { digest };
            } else {
                unread |= 1 << index;
            }
        }
        hash = mix(hash, digest);
    }
    Some((hash & !UNREAD_STRINGS | unread, texts))
}

/// Returns a hash of a `zend_string`, and sets `text`. Returns `None` if it is not a string. If it
/// cannot be read, this returns `Some(None)`, and neither can `text` be read.
#[inline(always)]
fn digest_string(address: u64, text: &mut Span, memory: &mut impl Memory) -> Option<Option<u64>> {
    *text = Span::new(0, 1);
    let Some([header, mut hash, length]) = memory.read_value::<[u64; 3]>(address) else {
        return Some(None);
    };
    if header >> 32 & 0xf != STRING_TYPE {
        return None;
    }
    *text = Span::new(address.wrapping_add(STRING_TEXT), length);
    // PHP hashes every name except the made-up file name of `eval`, whose end is what differs.
    if hash == 0 {
        let tail: [u64; 3] = memory.read_value(address.wrapping_add(length))?;
        hash = tail.into_iter().fold(0, mix);
    }
    Some(Some(hash ^ length.rotate_left(40)))
}
