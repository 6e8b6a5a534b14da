//! Decodes HotSpot's compressed streams, in which a number takes from one to five bytes, and its tables of lines.

use crate::script::push_line;

pub struct Numbers<'a> {
    pub bytes: &'a [u8],
    /// From JDK 20 no byte of a number is zero, so each stands for one less.
    pub skips_zero_bytes: bool,
}

impl Numbers<'_> {
    fn byte(&mut self) -> Option<u8> {
        self.bytes.split_off_first().copied()
    }

    pub fn unsigned(&mut self) -> Option<u32> {
        let mut sum = 0u32;
        for index in 0..5 {
            let byte = self.byte()?;
            let digit = byte.checked_sub(self.skips_zero_bytes.into())?;
            sum = sum.wrapping_add(u32::from(digit) << (6 * index));
            if byte < 192 {
                break;
            }
        }
        Some(sum)
    }

    fn signed(&mut self) -> Option<i32> {
        self.unsigned().map(|zigzag| (zigzag >> 1) as i32 ^ -((zigzag & 1) as i32))
    }

    /// Returns how much the next entry of a table of lines adds to the index of the bytecode and to the line.
    /// That is `Some(None)` at the table's end.
    fn line_entry(&mut self) -> Option<Option<[i32; 2]>> {
        Some(match self.byte()? {
            0 => None,
            0xff => Some([self.signed()?, self.signed()?]),
            both => Some([i32::from(both >> 3), i32::from(both & 7)]),
        })
    }

    /// Returns each position at which the line changes, where a position is one more than a bytecode's index. If
    /// the table is cut short, the line is unknown after its last whole entry.
    pub fn lines(mut self) -> Vec<[u32; 2]> {
        let (mut entries, mut last) = (Vec::new(), [1u32, 0]);
        loop {
            match self.line_entry() {
                Some(Some(added)) => {
                    last = [0, 1].map(|at| last[at].wrapping_add_signed(added[at]))
                }
                Some(None) => break,
                None => {
                    entries.push([last[0].wrapping_add(1), 0]);
                    break;
                }
            }
            entries.push(last);
        }
        // A loop's condition may come after its body in the code, and before it in the table.
        entries.sort_by_key(|[position, _]| *position);
        let mut lines = Vec::new();
        entries.into_iter().for_each(|[position, line]| push_line(&mut lines, position, line));
        lines
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn encode(mut number: u32, skipped: u32) -> Vec<u8> {
        let (mut bytes, small) = (Vec::new(), 192 - skipped);
        while number >= small && bytes.len() < 4 {
            bytes.push((192 + (number - small) % 64) as u8);
            number = (number - small) / 64;
        }
        [bytes, vec![(number + skipped) as u8]].concat()
    }

    #[test]
    fn a_table_of_lines_has_short_entries_and_long_ones() {
        let bytes = [0xff, 0, 20, 4 << 3 | 1, 0xff, 3, 1, 0, 77];
        let lines = |bytes| Numbers { bytes, skips_zero_bytes: false }.lines();
        assert_eq!(lines(&bytes), [[1, 10], [5, 11]]);
        assert_eq!(lines(&bytes[..5]), [[1, 10], [5, 11], [6, 0]]);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_number_is_read_as_it_was_written(number: u32, shift in 0..32, skips_zero_bytes: bool) {
            let bytes = encode(number >> shift, skips_zero_bytes.into());
            let mut numbers = Numbers { bytes: &bytes, skips_zero_bytes };
            prop_assert_eq!((numbers.unsigned(), numbers.bytes.len()), (Some(number >> shift), 0));
        }

        #[test]
        fn any_bytes_give_lines_in_order(bytes: Vec<u8>, skips_zero_bytes: bool) {
            let lines = Numbers { bytes: &bytes, skips_zero_bytes }.lines();
            prop_assert!(lines.is_sorted_by(|[one, _], [next, _]| one < next));
        }
    }
}
