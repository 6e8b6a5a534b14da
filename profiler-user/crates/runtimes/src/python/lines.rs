//! Decodes the three formats in which CPython has stored the lines of a code object.

use crate::script::push_line;

/// Returns the table of a [`crate::ScriptFunction`]. A position is one more than the index of an
/// instruction, and a frame that has not begun is in `first_line`. `format` is the first minor version
/// that had it.
pub fn decode(format: u16, table: &[u8], first_line: u32) -> Vec<[u32; 2]> {
    let (mut lines, mut line) = (vec![[0, first_line]], first_line);
    // Each instruction has two bytes.
    let position = |bytes: u32| bytes / 2 + 1;
    let mut bytes = 0u32;
    match format {
        ..10 => table.as_chunks().0.iter().for_each(|&[length, change]| {
            bytes = bytes.saturating_add(length.into());
            line = line.wrapping_add_signed(change.cast_signed().into());
            push_line(&mut lines, position(bytes), line);
        }),
        10 => table.as_chunks().0.iter().for_each(|&[length, change]| {
            // An instruction that has no line, such as the jump back in a loop, keeps the last one.
            let change = Some(change.cast_signed()).filter(|change| *change != i8::MIN);
            line = line.wrapping_add_signed(change.unwrap_or(0).into());
            push_line(&mut lines, position(bytes), line);
            bytes = bytes.saturating_add(length.into());
        }),
        // Only the first byte of an entry has its top bit set.
        _ => table.chunk_by(|_, next| next & 0x80 == 0).for_each(|entry| {
            line = line.wrapping_add_signed(match entry[0] >> 3 & 0xf {
                kind @ 10..=12 => i32::from(kind - 10),
                13 | 14 => signed_number(&entry[1..]),
                _ => 0,
            });
            push_line(&mut lines, position(bytes), line);
            bytes = bytes.saturating_add(2 * (u32::from(entry[0] & 7) + 1));
        }),
    }
    lines
}

/// Each byte has six bits, the lowest first, and one that says whether more follow. The lowest bit of
/// the whole is the sign.
fn signed_number(bytes: &[u8]) -> i32 {
    let length = bytes.iter().position(|byte| byte & 0x40 == 0).map_or(0, |last| last + 1);
    let number =
        bytes[..length].iter().rfold(0u32, |high, byte| high << 6 | u32::from(byte & 0x3f));
    if number & 1 == 0 { (number >> 1) as i32 } else { -((number >> 1) as i32) }
}

#[cfg(test)]
mod tests {
    use super::decode;

    #[test]
    fn each_format_gives_the_lines_of_its_instructions() {
        // Two instructions in line 11, three in line 211, and then line 9.
        let expected = [[0, 10], [1, 11], [3, 211], [6, 9]];
        assert_eq!(decode(8, &[0, 1, 4, 127, 0, 73, 6, 0x80, 0, 0xb6], 10), expected);
        assert_eq!(decode(10, &[4, 1, 0, 127, 4, 73, 2, 0x80, 0, 0x81, 2, 0xb5], 10), expected);
        let entries = [&[0xd9, 0, 4][..], &[0xe9, 0x50, 6], &[0xf8], &[0xf0, 0x55, 6, 0, 1, 1]];
        assert_eq!(decode(11, &entries.concat(), 10), expected);
    }

    proptest::proptest! {
        #![proptest_config(bpfprof_profile::example::seeded())]
        #[test]
        fn any_table_gives_positions_in_order(format in 8..12_u16, table: Vec<u8>, first_line: u32) {
            let lines = decode(format, &table, first_line);
            assert!(lines.is_sorted_by(|[start, _], [next, _]| start < next));
        }
    }
}
