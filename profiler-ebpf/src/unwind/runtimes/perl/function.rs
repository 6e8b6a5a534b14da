//! Tells Perl's subs and files apart, and finds their names. A frame's `owner` is the name of the file
//! of its statement.

use super::Layout;
use crate::abi::{Span, UnwindError};
use crate::unwind::Memory;
use crate::unwind::runtimes::reading::{BAD, bytes_to_page_end, mix, read};
use crate::unwind::runtimes::{Block, LocateContext, Located};

/// The `id` of code outside any sub: the main program, a file that is being loaded, or a string that is
/// being evaluated. Any id but these two is the address of a sub.
pub const TOP_LEVEL: u64 = 0;
pub const SORT_BLOCK: u64 = 1;

/// The index of each of a function's spans.
pub mod span {
    pub const NAME: usize = 0;
    pub const PACKAGE: usize = 1;
    /// The file's name ends at the first zero byte of these two, of which the second is in the next page.
    pub const FILE: usize = 2;
    pub const REST_OF_FILE: usize = 3;
}

const MAX_FILE_BYTES: u64 = 512;

pub(super) struct Sub {
    /// A hash key, or 0 for a sub that has no name of any kind.
    name: u64,
    package: u64,
    file: u64,
    /// Perl numbers the subs as it compiles them.
    sequence: u32,
    pub(super) is_running: bool,
}

impl Sub {
    #[inline(always)]
    pub(super) fn load(
        layout: &Layout,
        address: u64,
        block: &mut Block,
        memory: &mut impl Memory,
    ) -> Result<Self, UnwindError> {
        let [body, count_and_flags]: [u64; 2] = read(memory, address, 0u16)?;
        let kind = u16::from((count_and_flags >> 32) as u8);
        if kind != layout.sub_type && kind != layout.format_type {
            return Err(BAD);
        }
        block.load(memory, body, layout.sub_bytes)?;
        let mut sub = Self {
            name: block.word(layout.sub_glob),
            package: block.word(layout.sub_package),
            file: block.word(layout.sub_file),
            sequence: block.at(layout.sub_sequence) as u32,
            is_running: block.at(layout.sub_depth) as u32 != 0,
        };
        if sub.name != 0 && block.at(layout.sub_flags) >> (layout.named_flag_shift % 32) & 1 == 0 {
            let glob = read(memory, sub.name, 0u16)?;
            block.load(memory, glob, layout.glob_name.max(layout.glob_package) + 8)?;
            (sub.name, sub.package) =
                (block.word(layout.glob_name), block.word(layout.glob_package));
        }
        Ok(sub)
    }
}

#[inline(always)]
pub(super) fn check(
    layout: &Layout,
    id: u64,
    mut file: u64,
    block: &mut Block,
    memory: &mut impl Memory,
) -> Result<u64, UnwindError> {
    let mut hash = id;
    if id > SORT_BLOCK {
        let sub = Sub::load(layout, id, block, memory)?;
        hash = mix(mix(0, sub.package), sub.sequence.into());
        if sub.name != 0 {
            // A key starts with its hash and its length.
            (hash, file) = (mix(hash, read(memory, sub.name, 0u16)?), sub.file);
        }
    }
    Ok(mix(block.hash_c_string(memory, file)?, hash))
}

#[inline(always)]
fn key_text(layout: &Layout, key: u64, memory: &mut impl Memory) -> Result<Span, UnwindError> {
    let [_, length]: [u32; 2] = read(memory, key, 0u16)?;
    Ok(Span::new(key.wrapping_add(layout.key_text.into()), length.into()))
}

#[inline(always)]
fn package_name(layout: &Layout, hash: u64, memory: &mut impl Memory) -> Result<Span, UnwindError> {
    let [body, _, buckets]: [u64; 3] = read(memory, hash, 0u16)?;
    let extra = match layout.hash_extra {
        // Before 5.36, the struct with the name follows the last bucket.
        0 => {
            let last: u64 = read(memory, body, layout.hash_last)?;
            buckets.wrapping_add(last.wrapping_add(1).wrapping_mul(8))
        }
        offset => body.wrapping_add(offset.into()),
    };
    let mut key = read(memory, extra, layout.extra_name)?;
    if read::<u32>(memory, extra, layout.extra_name_count)? != 0 {
        key = read(memory, key, 0u16)?;
    }
    key_text(layout, key, memory)
}

#[inline(always)]
pub(super) fn locate(
    context: LocateContext,
    memory: &mut impl Memory,
) -> Result<Located, UnwindError> {
    let LocateContext { instance, frame, block, spans } = context;
    let (layout, mut file): (&Layout, _) = (instance.layout(), frame.owner);
    if check(layout, frame.id, file, block, memory)? != frame.check {
        return Err(BAD);
    }
    if frame.id > SORT_BLOCK {
        let sub = Sub::load(layout, frame.id, block, memory)?;
        if sub.name != 0 {
            (spans[span::NAME], file) = (key_text(layout, sub.name, memory)?, sub.file);
            // A lexical sub has no package, and neither has one whose package was deleted.
            spans[span::PACKAGE] = package_name(layout, sub.package, memory).unwrap_or_default();
        }
    }
    let in_page = bytes_to_page_end(file).min(MAX_FILE_BYTES);
    spans[span::FILE] = Span::new(file, in_page);
    spans[span::REST_OF_FILE] = Span::new(file.wrapping_add(in_page), MAX_FILE_BYTES - in_page);
    Ok(Located::All)
}
