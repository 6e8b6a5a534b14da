//! Decodes the bounds in a method's debug info, which lead from offsets in its machine code to offsets in its IL.

use profiler_ebpf::abi::Span;
use profiler_ebpf::unwind::Memory;

use crate::script::{member, table_bytes};

/// An offset in the IL is stored with this added. Below it are the numbers for an epilogue, a prologue and no offset.
const IL_BIAS: u32 = 3;
const PROLOGUE: u32 = 1;
const HAS_PATCHPOINTS: u8 = 1;
const HAS_RICH_INFO: u8 = 2;
/// From this version on, the entries are packed bits.
const PACKED_VERSION: u16 = 10;

/// An offset in the machine code, and the one in the IL if the code has any.
pub type Bound = (u32, Option<u32>);

/// A run of numbers of three bits a nibble, highest first. The low nibble of a byte comes first.
struct Nibbles<'a> {
    bytes: &'a [u8],
    taken: usize,
}

impl Nibbles<'_> {
    fn number(&mut self) -> Option<u32> {
        let mut value = 0u32;
        loop {
            let nibble = self.bytes.get(self.taken / 2)? >> (self.taken % 2 * 4);
            self.taken += 1;
            value = value.checked_mul(8)? | u32::from(nibble & 7);
            if nibble & 8 == 0 {
                return Some(value);
            }
        }
    }

    fn bytes_taken(&self) -> usize {
        self.taken.div_ceil(2)
    }
}

/// Skips what the JIT puts before the part of its debug info that ReadyToRun code has too.
pub fn after_jit_header(info: u64, version: u16, memory: &mut dyn Memory) -> Option<u64> {
    let (flags, mut next): (u8, _) = (member(memory, info, 0u64)?, info.wrapping_add(1));
    if flags & HAS_PATCHPOINTS != 0 {
        // A `PatchpointInfo` ends with a number for each local variable.
        let (count_offset, fixed_bytes) = if version >= 10 { (16u64, 40) } else { (8, 32) };
        next = next
            .wrapping_add(fixed_bytes + 4 * u64::from(member::<u32>(memory, next, count_offset)?));
    }
    if flags & HAS_RICH_INFO != 0 {
        next = next.wrapping_add(4 + u64::from(member::<u32>(memory, next, 0u64)?));
    }
    Some(next)
}

/// `info` starts with the sizes of the bounds and of the variables.
pub fn read(info: u64, version: u16, memory: &mut dyn Memory) -> Option<Vec<Bound>> {
    let mut header = Nibbles { bytes: &member::<[u8; 12]>(memory, info, 0u64)?, taken: 0 };
    let [bytes, _] = [header.number()?, header.number()?];
    let start = info.wrapping_add(header.bytes_taken() as u64);
    decode(&table_bytes(Span::new(start, bytes.into()), memory)?, version >= PACKED_VERSION)
}

/// Each entry has the distance from the last one in the machine code, the offset in the IL, and flags.
fn decode(bytes: &[u8], is_packed: bool) -> Option<Vec<Bound>> {
    let mut nibbles = Nibbles { bytes, taken: 0 };
    let count = nibbles.number()? as usize;
    let entries: Option<Vec<[u32; 2]>> = if is_packed {
        let [native_bits, il_bits] =
            [nibbles.number()?, nibbles.number()?].map(|bits| bits as usize % 32 + 1);
        let packed = &bytes[nibbles.bytes_taken()..];
        let bits = |first: usize, count: usize| {
            let bit = |index: usize| Some(u32::from(packed.get(index / 8)? >> (index % 8) & 1));
            (first..first + count).rev().try_fold(0, |value, index| Some(value << 1 | bit(index)?))
        };
        // An entry starts with two bits of flags.
        let starts = (0..count).map(|index| index * (2 + native_bits + il_bits) + 2);
        starts
            .map(|first| Some([bits(first, native_bits)?, bits(first + native_bits, il_bits)?]))
            .collect()
    } else {
        let mut entry = || Some([nibbles.number()?, nibbles.number()?, nibbles.number()?]);
        (0..count).map(|_| entry().map(|[step, il, _]| [step, il])).collect()
    };
    let bound = |native: &mut u32, [step, il]: [u32; 2]| {
        *native = native.saturating_add(step);
        Some((*native, if il == PROLOGUE { Some(0) } else { il.checked_sub(IL_BIAS) }))
    };
    Some(entries?.into_iter().scan(0, bound).collect())
}

#[test]
fn both_formats_give_the_same_bounds() {
    let expected = Some(vec![(0, Some(0)), (9, Some(2)), (12, None)]);
    assert_eq!(decode(&[0x03, 0x21, 0x19, 0x25, 0x03, 0x02], false), expected);
    // These entries have four bits for the distance and three for the offset.
    let packed: u32 = 1 << 6 | (9 << 2 | 5 << 6) << 9 | (3 << 2) << 18;
    assert_eq!(decode(&[&[0x33, 0x02], &packed.to_le_bytes()[..]].concat(), true), expected);
    assert_eq!([false, true].map(|is_packed| decode(&[0x7f, 0x11], is_packed)), [None, None]);
}
