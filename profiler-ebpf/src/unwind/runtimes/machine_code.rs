//! Looks for instructions in generated code by their bytes, since the BPF program has no room for a decoder.

use super::Block;
use crate::barrier;
use crate::unwind::Memory;

/// This much x86-64 code has room to restore every general register, or to move a dozen arguments.
pub(super) const SEARCHED_BYTES: u64 = 8 * SEARCHED_WORDS as u64;
const SEARCHED_WORDS: u16 = 24;
const EACH_BYTE: u64 = u64::MAX / 255;

/// Three bytes of x86-64 code, and the bits that are set in each before it is compared.
#[derive(Clone, Copy)]
pub(super) struct Pattern(pub [u8; 3], pub [u8; 3]);

/// Tests the eight places of a word of the block at once. Returns the top bit of each byte at which a pattern starts.
#[inline(always)]
fn matches<const N: usize>(patterns: [Pattern; N], block: &Block, index: u16) -> u64 {
    const LOW_BITS: u64 = 0x7f * EACH_BYTE;
    let (word, next) = (block.word(8 * index), block.word(8 * index + 8));
    let shifted = [word, word >> 8 | next << 56, word >> 16 | next << 48];
    let mut found = 0;
    for Pattern(wanted, ignored) in patterns {
        let differs = |byte: usize| {
            (shifted[byte] | (u64::from(ignored[byte]) * EACH_BYTE))
                ^ (u64::from(wanted[byte]) * EACH_BYTE)
        };
        let all = differs(0) | differs(1) | differs(2);
        found |= !(((all & LOW_BITS) + LOW_BITS) | all | LOW_BITS);
    }
    found
}

/// Returns the first address in the [`SEARCHED_BYTES`] from `start` at which one of the patterns is.
#[inline(always)]
pub(super) fn find_first<const N: usize>(
    start: u64,
    patterns: [Pattern; N],
    block: &mut Block,
    memory: &mut impl Memory,
) -> Option<u64> {
    block.load(memory, start, SEARCHED_BYTES + 8).ok()?;
    (0..barrier(SEARCHED_WORDS.into()) as u16).find_map(|index| {
        let found = Some(matches(patterns, block, index)).filter(|found| *found != 0)?;
        Some(start.wrapping_add(8 * u64::from(index) + u64::from(found.trailing_zeros() / 8)))
    })
}

/// Returns the last address in the [`SEARCHED_BYTES`] before `end` at which one of the patterns is.
#[inline(always)]
pub(super) fn find_last<const N: usize>(
    end: u64,
    patterns: [Pattern; N],
    block: &mut Block,
    memory: &mut impl Memory,
) -> Option<u64> {
    let start = end.wrapping_sub(SEARCHED_BYTES);
    block.load(memory, start, SEARCHED_BYTES + 8).ok()?;
    (0..barrier(SEARCHED_WORDS.into()) as u16).rev().find_map(|index| {
        let found = Some(matches(patterns, block, index)).filter(|found| *found != 0)?;
        let byte = found.swap_bytes().trailing_zeros() / 8;
        Some(start.wrapping_add(8 * u64::from(index) + 7).wrapping_sub(byte.into()))
    })
}

#[test]
fn a_pattern_is_found_at_every_place_from_either_end() {
    use bytemuck::Zeroable;

    use crate::unwind::tests::BASE;
    let (patterns, block) = ([Pattern([0x48, 0x83, 0xec], [0, 2, 0])], &mut Block::zeroed());
    for place in 3..SEARCHED_BYTES as usize {
        let mut memory = vec![0u64; 32];
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut memory);
        bytes[..3].copy_from_slice(&[0x48, 0x83, 0xec]);
        bytes[place..][..4].copy_from_slice(&[0x48, 0x81, 0xec, 0x49]);
        let expected = Some(BASE + place as u64);
        assert_eq!(find_first(BASE + 1, patterns, block, &mut memory), expected);
        assert_eq!(find_last(BASE + SEARCHED_BYTES, patterns, block, &mut memory), expected);
        assert_eq!(
            find_first(BASE + 1, [Pattern([0x48, 0x83, 0xed], [0, 2, 0])], block, &mut memory),
            None
        );
    }
}
