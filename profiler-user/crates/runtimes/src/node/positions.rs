//! Decodes V8's tables of source positions, and those that lead from baseline code to bytecode.

use profiler_ebpf::unwind::runtimes::v8::Offsets;

/// The first two bytecodes are prefixes, which make the operands of the next one wider.
const PREFIXES: u8 = 2;

/// A `SourcePosition`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Position(pub u64);

impl Position {
    /// The offset in the script. A position in V8's own source has none.
    pub fn offset(self) -> Option<u32> {
        (self.0 as u32 >> 1 & 0x3fff_ffff).checked_sub(1).filter(|_| self.0.is_multiple_of(2))
    }

    /// The index of the inlined call that the position is in.
    pub fn inlining(self) -> Option<u16> {
        ((self.0 >> 31) as u16).checked_sub(1)
    }
}

/// Returns the numbers of seven bits a byte, lowest first.
fn numbers(bytes: &[u8]) -> impl Iterator<Item = u64> {
    let number = |bytes: &[u8]| {
        bytes.iter().rev().fold(0u64, |value, byte| value << 7 | u64::from(byte & 0x7f))
    };
    bytes.split_inclusive(|byte| *byte < 0x80).map(number)
}

/// Returns each offset in the code from which on it has another position. An entry has the differences from the last
/// one. That of the offset has a flag in its lowest bit, and from Node 26 another above it.
pub fn decode(bytes: &[u8], at: &Offsets) -> impl Iterator<Item = (u32, Position)> {
    let (mut numbers, flag_bits) = (numbers(bytes), 1 + at.has_breakable_positions.min(1));
    // The first entry counts from the function's entry, which is before its first bytecode.
    let (mut offset, mut position) = (-1i64, 0u64);
    std::iter::from_fn(move || {
        let (step, change) = (numbers.next()?, numbers.next()?);
        offset = offset.saturating_add((step >> flag_bits) as i64);
        position = position.wrapping_add(change >> 1 ^ (change % 2).wrapping_neg());
        Some((offset.clamp(0, u32::MAX.into()) as u32, Position(position)))
    })
}

/// Returns the offset in baseline code at which each bytecode starts, with that bytecode's own. `table` has the size of
/// the prologue and of each bytecode's code, and `sizes` that of each bytecode at each of the three widths.
pub fn baseline_starts(
    table: &[u8],
    bytecode: &[u8],
    sizes: &[u8],
) -> impl Iterator<Item = [u32; 2]> {
    let (mut start, mut offset) = (0u32, 0);
    numbers(table).map_while(move |last_bytes| {
        start = start.checked_add(last_bytes.try_into().ok()?)?;
        let (own, first) = (offset, *bytecode.get(offset)?);
        let width = if first < PREFIXES { usize::from(first) + 1 } else { 0 };
        offset += width.min(1);
        offset += usize::from(
            *sizes.get(width * (sizes.len() / 3) + usize::from(*bytecode.get(offset)?))?,
        );
        Some([start, own as u32])
    })
}

#[test]
fn an_entry_adds_to_the_last_one() {
    // The offsets step by 0, 1 and 64, and the positions by 20, by -4 and into the first inlined call.
    let bytes = [1, 40, 2, 7, 0x81, 1, 0x80, 0x80, 0x80, 0x80, 0x10];
    let at = Offsets::default();
    let found = decode(&bytes, &at);
    let found = Vec::from_iter(
        found.map(|(offset, position)| (offset, position.offset(), position.inlining())),
    );
    assert_eq!(found, [(0, Some(9), None), (0, Some(7), None), (64, Some(7), Some(0))]);
}

#[test]
fn a_prefix_is_part_of_the_bytecode_that_it_widens() {
    let (sizes, bytecode) = ([1, 1, 2, 1, 1, 3, 1, 1, 5], [2, 9, 0, 2, 9, 9, 2, 9]);
    let starts = Vec::from_iter(baseline_starts(&[20, 5, 0x80, 1, 7], &bytecode, &sizes));
    assert_eq!(starts, [[20, 0], [25, 2], [153, 6]]);
}
