//! Reads V8's heap objects, for the step and for userspace. A pointer to an object is one more than its address.

use bytemuck::Pod;

use super::super::Block;
use super::super::reading::mix;
use super::Offsets;
use crate::unwind::Memory;

const MAP_INSTANCE_TYPE: u16 = 12;
const SCRIPT_TYPE: u16 = 48;
const WEBASSEMBLY_SCRIPT: u64 = 3;
pub const SCRIPT_NAME: u16 = 16;
pub const SCRIPT_ID: u16 = 64;
/// The elements of an array follow its map and its length.
pub const ARRAY_START: u16 = 16;

#[inline(always)]
pub fn is_pointer(word: u64) -> bool {
    word % 2 == 1
}

#[inline(always)]
pub fn member<T: Pod>(memory: &mut impl Memory, object: u64, offset: u16) -> Option<T> {
    is_pointer(object).then(|| memory.read_value((object - 1).wrapping_add(offset.into())))?
}

#[inline(always)]
pub fn element(memory: &mut impl Memory, array: u64, index: u16) -> Option<u64> {
    member(memory, array.wrapping_add(8 * u64::from(index)), ARRAY_START)
}

#[inline(always)]
pub fn type_in_map(memory: &mut impl Memory, map: u64) -> Option<u16> {
    member(memory, map, MAP_INSTANCE_TYPE)
}

/// Returns a number that no other function has, even at the same address, or `None` for a function that has no script.
/// `script_map` saves a read if it is the map of a `Script`, and is set to that.
#[inline(always)]
pub fn identity(
    at: &Offsets,
    shared: u64,
    script_map: &mut u64,
    block: &mut Block,
    memory: &mut impl Memory,
) -> Option<u64> {
    block.load(memory, shared.wrapping_sub(1), u64::from(at.shared_literal_id) + 4).ok()?;
    let (script, literal_id) =
        (block.word(at.shared_script), block.at(at.shared_literal_id) as u32);
    block.load(memory, script.wrapping_sub(1), SCRIPT_ID + 8).ok()?;
    // An object that the collector has just copied has its new address for a map. A builtin's `undefined` never moves.
    if block.word(0) != *script_map && is_pointer(block.word(0)) {
        type_in_map(memory, block.word(0)).filter(|found| *found == at.script_type)?;
        *script_map = block.word(0);
    }
    Some(mix(shared, block.word(SCRIPT_ID) | u64::from(literal_id)))
}

/// Whether the function that [`identity`] has just read is one that a WebAssembly module exports. Its frame is a builtin's.
#[inline(always)]
pub(super) fn is_of_webassembly(block: &Block) -> bool {
    block.word(SCRIPT_TYPE) == WEBASSEMBLY_SCRIPT << 32
}

/// Whether the script that [`identity`] has just read has a name, which one from `eval` or `new Function` has not.
#[inline(always)]
pub(super) fn is_of_named_script(block: &Block, memory: &mut impl Memory) -> bool {
    const FIRST_NONSTRING_TYPE: u16 = 128;
    let map = member(memory, block.word(SCRIPT_NAME), 0);
    map.and_then(|map| type_in_map(memory, map)).is_some_and(|found| found < FIRST_NONSTRING_TYPE)
}

/// The check value of a [`super::FrameKind::Function`] frame.
#[inline(always)]
pub fn function_check(identity: u64, bytecode: u64) -> u64 {
    mix(identity, bytecode)
}

/// A piece of code in the heap.
#[derive(Clone, Copy, PartialEq)]
pub struct Code {
    /// The `Code` object.
    pub object: u64,
    /// What [`header_hash`] gives.
    pub hash: u64,
    pub kind: u16,
    pub bytes: u32,
    /// The deoptimization data, or for baseline code the bytecode.
    pub data: u64,
    /// What the data of a regular expression has in order to lead to this code.
    reference: u64,
}

/// Loads the start of a stream, and returns a hash of it.
#[inline(always)]
pub(super) fn header_hash(stream: u64, block: &mut Block, memory: &mut impl Memory) -> Option<u64> {
    block.load(memory, stream, 32u64).ok()?;
    Some(mix(mix(mix(stream, block.word(8)), block.word(16)), block.word(24)))
}

impl Code {
    #[inline(always)]
    pub fn read(
        at: &Offsets,
        stream: u64,
        block: &mut Block,
        memory: &mut impl Memory,
    ) -> Option<Self> {
        let hash = header_hash(stream, block, memory)?;
        let object = if at.stream_code == 0 { stream | 1 } else { block.word(at.stream_code) };
        block.load(memory, object.wrapping_sub(1), 64u64).ok()?;
        Some(Self {
            object,
            hash,
            kind: block.at(at.code_flags) as u16 % 16,
            bytes: block.at(at.code_size) as u32,
            data: block.word(at.code_data),
            reference: if at.code_wrapper == 0 { object } else { block.word(at.code_wrapper) },
        })
    }

    /// Returns the `SharedFunctionInfo` of optimized code.
    #[inline(always)]
    pub fn shared(&self, at: &Offsets, memory: &mut impl Memory) -> Option<u64> {
        let found = element(memory, self.data, at.deopt_shared)?;
        if at.shared_in_wrapper == 0 {
            Some(found)
        } else {
            member(memory, found, at.shared_in_wrapper)
        }
    }

    /// Whether `data` is that of the regular expression which this code is for, with either width of characters.
    #[inline(always)]
    pub fn is_of_regexp(&self, at: &Offsets, data: u64, memory: &mut impl Memory) -> bool {
        member(memory, data, at.regexp_code).is_some_and(|[narrow, wide]: [u64; 2]| {
            narrow == self.reference || wide == self.reference
        })
    }

    /// The check value of a frame in this code. `owner` is the identity of its function, or its regular expression's data.
    #[inline(always)]
    pub fn check(&self, owner: u64) -> u64 {
        mix(self.hash, owner)
    }
}
