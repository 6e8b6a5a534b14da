//! Reads the arrays and the strings of V8's heap.

use bytemuck::Pod;
use profiler_ebpf::abi::{RuntimeInstance, Span};
use profiler_ebpf::unwind::Memory;
use profiler_ebpf::unwind::runtimes::v8::objects::{self, ARRAY_START};
use profiler_ebpf::unwind::runtimes::v8::{Layout, Offsets};

use crate::SourceCache;
use crate::blocks::CachedBlocks;
use crate::script::table_bytes;

/// A longer name or path is cut short.
const MAX_TEXT_CHARACTERS: u32 = 4096;
/// A string that has been joined from more parts than this is not read.
const MAX_PARTS: usize = 4096;
const CHUNK_CHARACTERS: u32 = 64 << 10;

/// The bits of a string's instance type.
mod string_type {
    pub const END: u16 = 128;
    pub const REPRESENTATION: u16 = 7;
    pub const SEQUENTIAL: u16 = 0;
    pub const CONS: u16 = 1;
    pub const EXTERNAL: u16 = 2;
    pub const SLICED: u16 = 3;
    pub const THIN: u16 = 5;
    pub const ONE_BYTE: u16 = 8;
    pub const UNCACHED: u16 = 16;
}

pub struct Heap<'a> {
    pub instance: &'a RuntimeInstance,
    pub at: &'a Offsets,
    pub memory: CachedBlocks<'a>,
    pub cache: &'a mut SourceCache,
}

/// Returns the value of a small integer.
pub fn smi(word: u64) -> u32 {
    (word >> 32) as u32
}

impl<'a> Heap<'a> {
    pub fn new(
        instance: &'a RuntimeInstance,
        memory: CachedBlocks<'a>,
        cache: &'a mut SourceCache,
    ) -> Self {
        Self { instance, at: &instance.layout::<Layout>().at, memory, cache }
    }

    pub fn member<T: Pod>(&mut self, object: u64, offset: u16) -> Option<T> {
        objects::member(&mut self.memory, object, offset)
    }

    pub fn element(&mut self, array: u64, index: u16) -> Option<u64> {
        objects::element(&mut self.memory, array, index)
    }

    pub fn is(&mut self, object: u64, instance_type: u16) -> bool {
        type_of(&mut self.memory, object) == Some(instance_type)
    }

    /// Returns the bytes of an array, which start at an offset. Its length is a small integer or a plain one.
    pub fn bytes_from(&mut self, array: u64, offset: u16) -> Option<Vec<u8>> {
        let [plain, small]: [u32; 2] = self.member(array, 8)?;
        let length = if plain == 0 { small } else { plain };
        table_bytes(
            Span::new((array - 1).wrapping_add(offset.into()), length.into()),
            &mut self.memory,
        )
    }

    pub fn bytes(&mut self, array: u64) -> Option<Vec<u8>> {
        self.bytes_from(array, ARRAY_START)
    }

    /// Returns an empty text for anything but a string, and `None` for an object that the collector is moving.
    pub fn text(&mut self, string: u64) -> Option<String> {
        if !objects::is_pointer(string) || type_of(&mut self.memory, string)? >= string_type::END {
            return Some(String::new());
        }
        let mut text = Vec::new();
        for_each_chunk(&mut self.memory, string, MAX_TEXT_CHARACTERS, |chunk| text.extend(chunk))?;
        Some(String::from_utf16_lossy(&text))
    }
}

pub fn type_of(memory: &mut impl Memory, object: u64) -> Option<u16> {
    let map = objects::member(memory, object, 0)?;
    objects::type_in_map(memory, map)
}

/// Gives `take` the first `limit` characters of a string, in order.
pub fn for_each_chunk(
    memory: &mut impl Memory,
    string: u64,
    limit: u32,
    mut take: impl FnMut(&[u16]),
) -> Option<()> {
    let length = |memory: &mut _, string| objects::member::<u32>(memory, string, 12);
    let mut parts = vec![(string, 0..length(memory, string)?.min(limit))];
    for _ in 0..MAX_PARTS {
        let Some((part, range)) = parts.pop() else { return Some(()) };
        let kind = type_of(memory, part).filter(|kind| *kind < string_type::END)?;
        let word = |memory: &mut _, index: u16| objects::element(memory, part, index);
        let start = match kind & string_type::REPRESENTATION {
            _ if range.is_empty() => continue,
            string_type::SEQUENTIAL => (part - 1).wrapping_add(ARRAY_START.into()),
            string_type::EXTERNAL if kind & string_type::UNCACHED == 0 => word(memory, 1)?,
            string_type::EXTERNAL => {
                // Each of Node's classes of resources has the address of its text just before the length.
                let (resource, wanted) = (word(memory, 0)?, u64::from(length(memory, part)?));
                let words: [u64; 5] = memory.read_value(resource)?;
                words.windows(2).find(|pair| pair[1] == wanted)?[0]
            }
            string_type::CONS => {
                let (first, second) = (word(memory, 0)?, word(memory, 1)?);
                let middle = length(memory, first)?;
                parts.push((
                    second,
                    range.start.saturating_sub(middle)..range.end.saturating_sub(middle),
                ));
                parts.push((first, range.start..range.end.min(middle)));
                continue;
            }
            representation @ (string_type::SLICED | string_type::THIN) => {
                let offset =
                    if representation == string_type::THIN { 0 } else { smi(word(memory, 1)?) };
                parts.push((
                    word(memory, 0)?,
                    range.start.checked_add(offset)?..range.end.checked_add(offset)?,
                ));
                continue;
            }
            _ => return None,
        };
        for first in range.clone().step_by(CHUNK_CHARACTERS as usize) {
            let mut chunk = vec![0u16; (range.end - first).min(CHUNK_CHARACTERS) as usize];
            if kind & string_type::ONE_BYTE == 0 {
                memory.read(
                    start.wrapping_add(2 * u64::from(first)),
                    bytemuck::cast_slice_mut(&mut chunk),
                )?;
            } else {
                let mut bytes = vec![0; chunk.len()];
                memory.read(start.wrapping_add(first.into()), &mut bytes)?;
                chunk.iter_mut().zip(bytes).for_each(|(character, byte)| *character = byte.into());
            }
            take(&chunk);
        }
    }
    None
}
