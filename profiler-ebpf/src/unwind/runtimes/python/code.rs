//! Tells CPython's code objects apart. One that is freed leaves its address, and often those of its
//! strings, to the next, so the check value is made from the contents of the names.

use bytemuck::{Pod, Zeroable};

use super::Layout;
use crate::abi::{Span, UnwindError};
use crate::unwind::Memory;
use crate::unwind::runtimes::reading::{BAD, HASHED_BYTES, bytes_to_page_end, mix, read};
use crate::unwind::runtimes::{Block, LocateContext, Located};

/// The index of each of a code object's spans.
pub mod span {
    pub const NAME: usize = 0;
    pub const FILE: usize = 1;
    pub const LINES: usize = 2;
}

/// Before 3.11 a code object does not know its class, which userspace then looks for among the bases
/// of the frame's `owner`. With this bit set, that is not yet a class, but where the frame has its
/// first argument.
pub(super) const FIRST_ARGUMENT: u64 = 1;

/// The last file name that a walk has met, which the next frame often shares.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(super) struct FileMemo {
    address: u64,
    hash: u64,
}

pub(super) struct Code {
    name: u64,
    file: u64,
    lines: u64,
    first_line: u32,
}

impl Code {
    /// This leaves the code object in `block`.
    #[inline(always)]
    pub(super) fn load(
        layout: &Layout,
        address: u64,
        block: &mut Block,
        memory: &mut impl Memory,
    ) -> Result<Self, UnwindError> {
        block.load(memory, address, layout.code_bytes)?;
        Ok(Self {
            name: block.word(layout.code_name),
            file: block.word(layout.code_file),
            lines: block.word(layout.code_lines),
            first_line: block.at(layout.code_first_line) as u32,
        })
    }

    /// Whether this is the code that CPython puts under a call of `__init__`, and hides itself.
    #[inline(always)]
    pub(super) fn is_trampoline(&self) -> bool {
        self.name == self.file
    }

    #[inline(always)]
    pub(super) fn check(
        &self,
        layout: &Layout,
        file: &mut FileMemo,
        block: &mut Block,
        memory: &mut impl Memory,
    ) -> Result<u64, UnwindError> {
        if file.address != self.file {
            let text = text(layout, self.file, block, memory)?;
            *file = FileMemo { address: self.file, hash: block.hash_end(memory, text)? };
        }
        // One read serves for the header and the start of the name, where its class is.
        let in_page = bytes_to_page_end(self.name).max(layout.ascii_text.into());
        let bytes = in_page.min(u64::from(layout.other_text) + HASHED_BYTES);
        block.load(memory, self.name, bytes)?;
        let name = text_in(layout, self.name, block);
        let offset = name.start.wrapping_sub(self.name);
        let hash =
            block.hash(offset as u16, u64::from(name.bytes).min(bytes.saturating_sub(offset)));
        let sizes = u64::from(self.first_line) << 32 | u64::from(name.bytes);
        Ok(mix(mix(mix(hash, file.hash), sizes), self.lines))
    }
}

/// Returns the characters of the string at `address`, whose header is in `block`.
#[inline(always)]
fn text_in(layout: &Layout, address: u64, block: &Block) -> Span {
    let state = block.at(layout.string_state) as u32;
    let is_ascii = state >> (layout.string_ascii_shift % 32) & 1 != 0;
    let offset = if is_ascii { layout.ascii_text } else { layout.other_text };
    let width = state >> (layout.string_kind_shift % 32) & 7;
    // The bit after the kind is clear if the characters are elsewhere, as in a subclass of `str`.
    let is_compact = state >> (layout.string_kind_shift % 32) >> 3 & 1;
    let bytes = (block.word(layout.string_length) as u32).wrapping_mul(width * is_compact);
    Span { start: address.wrapping_add(offset.into()), bytes, width }
}

/// Returns the characters of the string at `address`.
#[inline(always)]
pub fn text(
    layout: &Layout,
    address: u64,
    block: &mut Block,
    memory: &mut impl Memory,
) -> Result<Span, UnwindError> {
    block.load(memory, address, layout.ascii_text)?;
    Ok(text_in(layout, address, block))
}

#[inline(always)]
pub(super) fn locate(
    context: LocateContext,
    memory: &mut impl Memory,
) -> Result<Located, UnwindError> {
    let LocateContext { instance, frame, block, spans } = context;
    let layout: &Layout = instance.layout();
    let code = Code::load(layout, frame.id, block, memory)?;
    if code.check(layout, &mut FileMemo::default(), block, memory)? != frame.check {
        return Err(BAD);
    }
    spans[span::NAME] = text(layout, code.name, block, memory)?;
    spans[span::FILE] = text(layout, code.file, block, memory)?;
    let length = read(memory, code.lines, layout.bytes_length)?;
    spans[span::LINES] = Span::new(code.lines.wrapping_add(layout.bytes_text.into()), length);
    if frame.owner & FIRST_ARGUMENT != 0 {
        frame.owner = class_of(layout, frame.owner & !FIRST_ARGUMENT, memory).unwrap_or(0);
    }
    Ok(if frame.owner == 0 { Located::All } else { Located::Part })
}

/// Returns the class of the object that `argument` points to, or that object if it is a class.
#[inline(always)]
fn class_of(layout: &Layout, argument: u64, memory: &mut impl Memory) -> Result<u64, UnwindError> {
    let object = read(memory, argument, 0u16)?;
    let class = read(memory, object, layout.object_type)?;
    let flags: u64 = read(memory, class, layout.type_flags)?;
    Ok(if flags >> (layout.type_flag_shift % 64) & 1 != 0 { object } else { class })
}
