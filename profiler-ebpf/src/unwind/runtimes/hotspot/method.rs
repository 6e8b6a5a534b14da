//! Reads a `Method`: what tells it from any other, and where its names and its lines are.

use bytemuck::{Pod, Zeroable};

use super::super::Block;
use super::super::reading::{mix, read};
use super::Offsets;
use crate::abi::{MAX_SPAN_BYTES, Span, Spans};
use crate::unwind::Memory;

/// The index of each of a method's [`Spans`].
pub mod span {
    pub const CLASS: usize = 0;
    pub const NAME: usize = 1;
    pub const SIGNATURE: usize = 2;
    pub const SOURCE_FILE: usize = 3;
    /// The table of lines, which marks its own end, and whatever follows that.
    pub const LINES: usize = 4;
}

/// The bit of a `ConstMethod`'s flags that says that a table of lines follows its bytecodes.
const HAS_LINES: u64 = 1;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Identity {
    pub address: u64,
    pub check: u64,
    /// The address and the number of its bytecodes.
    pub code: u64,
    pub code_bytes: u64,
}

/// The lowest bit of a check value is set if the names were not in memory, and so have no part in it. That is usual
/// for a class from the JDK's shared archive, whose pages are mapped only when they are first read.
const NAMES_UNREAD: u64 = 1;

/// What a `ConstMethod` says.
struct Body {
    /// Its check value is still that of a method whose names are unread.
    identity: Identity,
    pool: u64,
    name_index: u16,
    signature_index: u16,
    lines: Span,
}

#[inline(always)]
fn body(at: &Offsets, address: u64, block: &mut Block, memory: &mut impl Memory) -> Option<Body> {
    let const_method: u64 = read(memory, address, at.const_method).ok()?;
    block.load(memory, const_method, at.const_method_bytes).ok()?;
    let (name_index, signature_index) =
        (block.at(at.name_index) as u16, block.at(at.signature_index) as u16);
    let code_bytes = u64::from(block.at(at.code_size) as u16);
    let bytes = 8 * u64::from(block.at(at.const_method_words) as u32);
    let code = const_method.wrapping_add(at.const_method_bytes.into());
    let rest = bytes.saturating_sub(u64::from(at.const_method_bytes) + code_bytes);
    let has_lines = block.at(at.method_flags) & HAS_LINES;
    let lines =
        Span::new(code.wrapping_add(code_bytes), has_lines * rest.min(MAX_SPAN_BYTES as u64));
    let sizes = bytes << 32 | code_bytes << 16 | u64::from(signature_index);
    let check = mix(mix(address, const_method), sizes) | NAMES_UNREAD;
    let identity = Identity { address, check, code, code_bytes };
    Some(Body { identity, pool: block.word(at.constants), name_index, signature_index, lines })
}

/// Returns the check value with the names, the method's class, and the spans of the class's name and its own. A class
/// that is loaded after another was unloaded often gets all the same addresses, so only the names tell the two apart.
#[inline(always)]
fn names(
    at: &Offsets,
    body: &Body,
    block: &mut Block,
    memory: &mut impl Memory,
) -> Option<(u64, u64, [Span; 2])> {
    let class: u64 = read(memory, body.pool, at.pool_holder).ok()?;
    let class_name = symbol(at, read(memory, class, at.class_name).ok()?, memory)?;
    let name = pool_text(at, body.pool, body.name_index, memory)?;
    let check = mix(body.identity.check, block.hash_end(memory, class_name).ok()?);
    let check = mix(check, block.hash_end(memory, name).ok()?);
    Some((check & !NAMES_UNREAD, class, [class_name, name]))
}

#[inline(always)]
pub(super) fn identify(
    at: &Offsets,
    address: u64,
    block: &mut Block,
    memory: &mut impl Memory,
) -> Option<Identity> {
    let body = body(at, address, block, memory)?;
    let check = names(at, &body, block, memory).map_or(body.identity.check, |(check, ..)| check);
    Some(Identity { check, ..body.identity })
}

/// Fills in the spans of the method at `address`, and returns its check values with and without its names.
#[inline(always)]
pub fn locate(
    at: &Offsets,
    address: u64,
    block: &mut Block,
    spans: &mut Spans,
    memory: &mut impl Memory,
) -> Option<[u64; 2]> {
    let body = body(at, address, block, memory)?;
    let (check, class, [class_name, name]) = names(at, &body, block, memory)?;
    (spans[span::CLASS], spans[span::NAME], spans[span::LINES]) = (class_name, name, body.lines);
    spans[span::SIGNATURE] = pool_text(at, body.pool, body.signature_index, memory)?;
    let source_index = match at.source_in_class {
        0 => read(memory, body.pool, at.source_in_pool),
        member => read(memory, class, member),
    };
    // The methods that link a method handle have no lines, and a pool that is too short for their class's index.
    if let (index @ 1.., 1..) = (source_index.ok()?, body.lines.bytes) {
        spans[span::SOURCE_FILE] = pool_text(at, body.pool, index, memory)?;
    }
    Some([check, body.identity.check])
}

#[inline(always)]
fn pool_text(at: &Offsets, pool: u64, index: u16, memory: &mut impl Memory) -> Option<Span> {
    let entry = u64::from(at.pool_bytes) + 8 * u64::from(index);
    symbol(at, read(memory, pool, entry).ok()?, memory)
}

#[inline(always)]
fn symbol(at: &Offsets, address: u64, memory: &mut impl Memory) -> Option<Span> {
    let length: u16 = read(memory, address, at.symbol_length).ok()?;
    Some(Span::new(address.wrapping_add(at.symbol_body.into()), length.into()))
}
