//! What the steps of all runtimes use to read structs whose offsets are known only at run time.

use bytemuck::{Pod, Zeroable};

use crate::abi::{Cursor, Span, UnwindError};
use crate::unwind::Memory;
use crate::{barrier, mask_if_at_most, opaque_zero};

pub(super) const BAD: UnwindError = UnwindError::BadRuntimeFrame;
pub const MAX_BLOCK_BYTES: usize = 512;
/// A C string's hash covers this many words of it.
const C_STRING_WORDS: usize = 32;
/// A text's hash covers this many words of it.
const HASHED_WORDS: usize = 6;
pub(super) const HASHED_BYTES: u64 = 8 * HASHED_WORDS as u64;
/// A table of more than four million entries is not searched.
const MAX_SEARCH_LEVELS: usize = 23;
/// No page is smaller, so a read that stays within such a part of memory fails wholly or not at all.
pub(super) const PAGE_BYTES: u64 = 4096;

/// Declares a struct of small numbers, each of which has the name of a column in a runtime's
/// `layouts.txt`, if it has one. The `layout.c` beside that file defines them. The unused ones make the size a whole
/// number of words.
macro_rules! layout {
    ($(#[$doc:meta])* pub struct $name:ident { $($field:ident),+ $(,)? } and $padding:literal unused) => {
        $(#[$doc])*
        #[repr(C)]
        #[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
        pub struct $name {
            $(pub $field: u16,)+
            pub padding: [u16; $padding],
        }

        impl $name {
            pub fn from_names(mut value_of: impl FnMut(&str) -> Option<u16>) -> Option<Self> {
                Some(Self { $($field: value_of(stringify!($field))?,)+ padding: Default::default() })
            }
        }
    };
}
pub(super) use layout;

/// Lays a runtime's own struct over the start of a cursor.
#[inline(always)]
pub(super) fn cursor<T: Pod>(words: &mut Cursor) -> &mut T {
    &mut bytemuck::cast_slice_mut(&mut words[..size_of::<T>() / 8])[0]
}

/// Reads the member at `offset` of the struct at `base`.
#[inline(always)]
pub(super) fn read<T: Pod>(
    memory: &mut impl Memory,
    base: u64,
    offset: impl Into<u64>,
) -> Result<T, UnwindError> {
    memory.read_value(base.wrapping_add(offset.into())).ok_or(BAD)
}

/// Searches a sorted table of `count` entries, each `stride` bytes long and starting with a `Key`. Returns the
/// address of the last entry whose key is at most `wanted`, or else that of the first.
#[inline(always)]
pub(super) fn search<Key: Pod + Into<u64>>(
    memory: &mut impl Memory,
    [mut entry, mut count, stride]: [u64; 3],
    wanted: u64,
) -> Option<u64> {
    for _ in 0..barrier(MAX_SEARCH_LEVELS) {
        let half = count / 2;
        if half == 0 {
            return Some(entry);
        }
        let key: Key = memory.read_value(entry.wrapping_add(half.wrapping_mul(stride)))?;
        let taken = half & mask_if_at_most(key.into(), wanted) as u64;
        (entry, count) = (entry.wrapping_add(taken.wrapping_mul(stride)), count - half);
    }
    None
}

#[inline(always)]
pub(super) fn mix(hash: u64, word: u64) -> u64 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    // The first value may be a bare address. Unless it is spread too, a neighbour's address can cancel a nearby word.
    (hash.wrapping_mul(ODD).rotate_left(29) ^ word).wrapping_mul(ODD)
}

#[inline(always)]
pub(super) fn bytes_to_page_end(address: u64) -> u64 {
    PAGE_BYTES - address % PAGE_BYTES
}

/// A copy of the start of one struct, so that one read serves many members. The verifier of an old
/// kernel allows a variable offset into a map, where this is, and not into the stack.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Block([u64; MAX_BLOCK_BYTES / 8]);

impl Block {
    #[inline(always)]
    pub(super) fn load(
        &mut self,
        memory: &mut impl Memory,
        address: u64,
        bytes: impl Into<u64>,
    ) -> Result<(), UnwindError> {
        let into = bytemuck::bytes_of_mut(self).get_mut(..barrier(bytes.into() as usize));
        into.and_then(|into| memory.read(address, into)).ok_or(BAD)
    }

    /// Returns the member at an offset that is a multiple of eight.
    #[inline(always)]
    pub fn word(&self, offset: u16) -> u64 {
        self.0[usize::from(offset) / 8 % self.0.len()]
    }

    /// Returns a smaller member in the low bits, to which the caller cuts it.
    #[inline(always)]
    pub fn at(&self, offset: u16) -> u64 {
        self.word(offset) >> (offset % 8 * 8)
    }

    /// Returns a hash of the first few of `bytes` that start at an offset, a multiple of eight.
    #[inline(always)]
    pub(super) fn hash(&self, offset: u16, bytes: u64) -> u64 {
        let (mut hash, mut bits_left) = (bytes, 8 * bytes.min(HASHED_BYTES));
        for index in 0..HASHED_WORDS as u16 {
            let word = self.word(offset.wrapping_add(8 * index));
            if bits_left < 64 {
                return mix(hash, word & ((1 << bits_left) - 1));
            }
            (hash, bits_left) = (mix(hash, word), bits_left - 64);
        }
        hash
    }

    /// Returns a hash of the length and the end of a text, which is where paths differ.
    #[inline(always)]
    pub(super) fn hash_end(
        &mut self,
        memory: &mut impl Memory,
        text: Span,
    ) -> Result<u64, UnwindError> {
        let length = u64::from(text.bytes);
        let bytes = length.min(HASHED_BYTES);
        self.0[..HASHED_WORDS].fill(opaque_zero());
        self.load(memory, text.start.wrapping_add(length - bytes), bytes)?;
        Ok(self.0[..HASHED_WORDS].iter().copied().fold(length, mix))
    }

    /// Returns a hash of a C string, as far as [`C_STRING_WORDS`] and its first page go.
    #[inline(always)]
    pub(super) fn hash_c_string(
        &mut self,
        memory: &mut impl Memory,
        address: u64,
    ) -> Result<u64, UnwindError> {
        const ONES: u64 = u64::MAX / 255;
        self.0[..C_STRING_WORDS].fill(opaque_zero());
        self.load(memory, address, bytes_to_page_end(address).min(8 * C_STRING_WORDS as u64))?;
        let mut hash = 0;
        for word in self.0.iter().take(barrier(C_STRING_WORDS)) {
            // The lowest of these bits is the top one of the first zero byte.
            let zeros = word.wrapping_sub(ONES) & !word & ONES << 7;
            hash = mix(hash, word & (zeros & zeros.wrapping_neg()).wrapping_sub(1));
            if zeros != 0 {
                break;
            }
        }
        Ok(hash)
    }
}

#[test]
fn a_hash_covers_its_text_and_nothing_after_it() {
    use crate::unwind::tests::BASE;
    let hashes = |text: &[u8], length: u64| {
        let (mut memory, mut block) = (vec![0u64; 64], Block::zeroed());
        bytemuck::cast_slice_mut(&mut memory)[..text.len()].copy_from_slice(text);
        let of_end = block.hash_end(&mut memory, Span::new(BASE, length)).unwrap();
        let of_c_string = block.hash_c_string(&mut memory, BASE).unwrap();
        [of_end, of_c_string, block.hash(0, length)]
    };
    for length in 1..=HASHED_BYTES as usize {
        let text = [vec![b'a'; length], b"\0after".to_vec()].concat();
        for changed in (0..text.len()).filter(|index| *index != length) {
            let mut other = text.clone();
            other[changed] = 0xc3;
            let [before, after] = [&text, &other].map(|text| hashes(text, length as u64));
            let differs = [0, 1, 2].map(|kind| before[kind] != after[kind]);
            assert_eq!(differs, [changed < length; 3], "byte {changed} of {length}");
        }
    }
}

#[test]
fn neighbouring_objects_with_nearby_numbers_never_share_a_hash() {
    for shift in [0, 3, 32] {
        let addresses = (0..512).map(|index| 0x1e5c_3a40_0001 + 8 * index);
        let hashes =
            addresses.flat_map(|address| (0..512).map(move |number| mix(address, number << shift)));
        assert_eq!(std::collections::HashSet::<u64>::from_iter(hashes).len(), 512 * 512);
    }
}
