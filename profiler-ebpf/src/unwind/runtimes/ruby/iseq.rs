//! Tells Ruby's instruction sequences apart, and finds their names and their tables of lines.

use super::{Layout, Offsets};
use crate::abi::{Span, UnwindError};
use crate::unwind::Memory;
use crate::unwind::runtimes::reading::{BAD, mix, read};
use crate::unwind::runtimes::{Block, LocateContext, Located};

/// The index of each of an instruction sequence's spans.
pub mod span {
    /// The label is a name such as `block in report`, whose base label is `report`.
    pub const LABEL: usize = 0;
    pub const BASE_LABEL: usize = 1;
    pub const FILE: usize = 2;
    pub const LINES: usize = 3;
    /// The table that leads from a position to one of the lines.
    pub const LINE_INDEX: usize = 4;
}

/// The index has the first positions in words of nine each, and the rest in blocks.
pub const IMMEDIATE_POSITIONS: u64 = 54;
pub const BLOCK_POSITIONS: u64 = 512;
pub const BLOCK_BYTES: u64 = 80;

/// These hold for every object on a 64-bit machine, which `layout.c` asserts.
pub const TYPE_MASK: u64 = 0x1f;
pub const STRING_TYPE: u64 = 5;
/// An object's own members follow its flags and its class.
pub const OBJECT_MEMBERS: u64 = 16;

pub(super) struct Body {
    code: u64,
    size: u32,
    path: u64,
    label: u64,
    lines: u64,
}

impl Body {
    /// This leaves the body in `block`.
    #[inline(always)]
    pub(super) fn load(
        offsets: &Offsets,
        iseq: u64,
        block: &mut Block,
        memory: &mut impl Memory,
    ) -> Result<Self, UnwindError> {
        let body = read(memory, iseq, offsets.iseq_body)?;
        block.load(memory, body, offsets.body_bytes)?;
        Ok(Self {
            code: block.word(offsets.body_code),
            size: block.at(offsets.body_size) as u32,
            path: block.word(offsets.body_path),
            label: block.word(offsets.body_label),
            lines: block.word(offsets.body_lines),
        })
    }

    /// Returns one more than the index of a word of the running instruction, or 0 if `pc` is not in
    /// this sequence. YJIT leaves a new frame's `pc` as it finds it.
    #[inline(always)]
    pub(super) fn position(&self, pc: u64) -> u32 {
        let words = pc.wrapping_sub(self.code) / 8;
        if words <= self.size.into() { (words as u32).max(1) } else { 0 }
    }

    /// The path is a string, or an array whose first member is that string.
    #[inline(always)]
    fn file(&self, offsets: &Offsets, memory: &mut impl Memory) -> Result<Span, UnwindError> {
        let mut path = self.path;
        let [flags, _, embedded, _, members]: [u64; 5] = read(memory, path, 0u16)?;
        if flags & TYPE_MASK != STRING_TYPE {
            let is_embedded = flags & u64::from(offsets.array_embed_flag) != 0;
            path = if is_embedded { embedded } else { read(memory, members, 0u16)? };
        }
        text(offsets, path, memory)
    }

    /// A sequence that is freed leaves all its addresses to the next, so this is made from contents.
    #[inline(always)]
    pub(super) fn check(
        &self,
        offsets: &Offsets,
        owner: u64,
        block: &mut Block,
        memory: &mut impl Memory,
    ) -> Result<u64, UnwindError> {
        let label = text(offsets, self.label, memory)?;
        let hash = mix(mix(block.hash_end(memory, label)?, self.code), owner);
        let file = self.file(offsets, memory)?;
        let hash = mix(hash, block.hash_end(memory, file)?);
        let first_line: u32 = read(memory, self.lines, 0u16)?;
        Ok(mix(hash, u64::from(first_line) << 32 | u64::from(self.size)))
    }
}

/// Returns the bytes of the string at `address`, and fails if that is not a string.
#[inline(always)]
pub fn text(
    offsets: &Offsets,
    address: u64,
    memory: &mut impl Memory,
) -> Result<Span, UnwindError> {
    let [flags, _, mut length, mut start]: [u64; 4] = read(memory, address, 0u16)?;
    if flags & TYPE_MASK != STRING_TYPE {
        return Err(BAD);
    } else if flags & u64::from(offsets.string_heap_flag) == 0 {
        start = address.wrapping_add(offsets.embedded_text.into());
        if offsets.embedded_length_shift != 0 {
            length = flags >> (offsets.embedded_length_shift % 64) & 0x1f;
        }
    }
    Ok(Span::new(start, length))
}

#[inline(always)]
pub(super) fn locate(
    context: LocateContext,
    memory: &mut impl Memory,
) -> Result<Located, UnwindError> {
    let LocateContext { instance, frame, block, spans } = context;
    let offsets = &instance.layout::<Layout>().offsets;
    let body = Body::load(offsets, frame.id, block, memory)?;
    let (base_label, lines) =
        (block.word(offsets.body_base_label), block.at(offsets.body_line_count) as u32);
    let bytes = u64::from(lines) * u64::from(offsets.line_bytes);
    let table = Span::new(body.lines, bytes);
    spans[span::LINES] = Span { width: offsets.line_bytes.into(), ..table };
    if lines > 1 {
        let in_blocks = u64::from(body.size).saturating_sub(IMMEDIATE_POSITIONS);
        let bytes = (u64::from(body.size) - in_blocks).div_ceil(9) * 8
            + in_blocks.div_ceil(BLOCK_POSITIONS) * BLOCK_BYTES;
        spans[span::LINE_INDEX] = Span::new(block.word(offsets.body_line_index), bytes);
    }
    // Userspace gives a check value of 0 when it tries a layout on a frame of its own finding.
    if body.check(offsets, frame.owner, block, memory)? != frame.check && frame.check != 0 {
        return Err(BAD);
    }
    spans[span::LABEL] = text(offsets, body.label, memory)?;
    spans[span::BASE_LABEL] = text(offsets, base_label, memory)?;
    spans[span::FILE] = body.file(offsets, memory)?;
    Ok(if frame.owner == 0 { Located::All } else { Located::Part })
}
