//! Decodes the lines of one of Ruby's instruction sequences. It has a table of entries, and an index
//! that gives for each position how many entries start there or earlier.

use profiler_ebpf::unwind::runtimes::ruby::iseq::{BLOCK_BYTES, IMMEDIATE_POSITIONS};

use crate::script::push_line;

/// Each word at the start of the index has nine counts of seven bits.
const COUNTS_PER_WORD: u64 = 9;
/// A block has two words of sums, and then one bit for each position at which an entry starts.
const SUM_WORDS: usize = 2;

/// Returns the table of a [`crate::ScriptFunction`], or `None` if the index does not fit the entries.
pub fn decode(entries: &[u8], entry_bytes: usize, index: &[u8]) -> Option<Vec<[u32; 2]>> {
    let line_of = |count: u64| {
        let entry = entries.get(usize::try_from(count.checked_sub(1)?).ok()? * entry_bytes..)?;
        Some(i32::from_le_bytes(*entry.first_chunk()?).max(0) as u32)
    };
    let words: Vec<u64> = bytemuck::pod_collect_to_vec(index);
    let (first, blocks) =
        words.split_at(words.len().min((IMMEDIATE_POSITIONS / COUNTS_PER_WORD) as usize));
    let counts =
        first.iter().flat_map(|word| (0..COUNTS_PER_WORD).map(move |at| word >> (7 * at) & 0x7f));
    let bit_words =
        blocks.chunks(BLOCK_BYTES as usize / 8).flat_map(|block| block.iter().skip(SUM_WORDS));
    let bits = bit_words.flat_map(|word| (0..64).map(move |at| word >> at & 1));

    let (mut lines, mut count) = (vec![[1, line_of(1)?]], 1);
    let mut counts = Vec::from_iter(counts);
    let mut sum = counts.last().copied().unwrap_or(0);
    counts.extend(bits.map(|bit| {
        sum += bit;
        sum
    }));
    for (position, next) in (1..).zip(counts) {
        if next > count {
            count = next;
            push_line(&mut lines, position, line_of(count)?);
        }
    }
    (count as usize * entry_bytes == entries.len()).then_some(lines)
}

#[test]
fn each_position_has_the_line_of_the_last_entry_that_starts_there_or_earlier() {
    for positions in [1, 9, 54, 55, 566, 567, 1500] {
        let starts = Vec::from_iter((0..positions).filter(|at| at * at % 11 < 4));
        let count_at = |position| starts.partition_point(|start| *start <= position);
        let mut index = vec![0u64; 6 + (positions.max(54) - 54_usize).div_ceil(512) * 10];
        (0..54).for_each(|at| index[at / 9] |= (count_at(at) as u64) << (at % 9 * 7));
        for at in starts.iter().filter_map(|start| start.checked_sub(54)) {
            index[6 + at / 512 * 10 + 2 + at % 512 / 64] |= 1 << (at % 64);
        }
        let entries = Vec::from_iter((1..=starts.len() as u32).map(|count| [count + 100, 0]));
        let (entries, index) = (bytemuck::cast_slice(&entries), bytemuck::cast_slice(&index));
        let expected = (101..).zip(&starts).map(|(line, start)| [*start as u32 + 1, line]);
        assert_eq!(decode(entries, 8, index), Some(expected.collect()));
        assert_eq!(decode(&[entries, &[0; 8]].concat(), 8, index), None);
    }
}
