//! Finds a Go binary's `pclntab`, and the parts of `moduledata` that are needed to read it. If they
//! are missing or damaged, the file is symbolized like any other.

use std::ops::Range;

use object::{Object, ObjectSection};

use super::RawFrame;
use super::pclntab::Pclntab;
use crate::image::{Image, SharedBytes};

/// These are indices of words in the runtime's `moduledata`, whose first word points at the table.
const TEXT_WORD: usize = 22;
const FUNCTION_DATA_WORDS: Range<usize> = 38..48;

pub struct GoTables {
    bytes: SharedBytes,
    table: Range<usize>,
    text_start: u64,
    function_data: Option<Range<usize>>,
}

fn file_range(section: &object::Section) -> Option<Range<usize>> {
    let start = section.file_range()?.0 as usize;
    Some(start..start + section.data().ok()?.len())
}

impl GoTables {
    pub fn open(image: &Image) -> Option<Self> {
        let elf = image.elf()?;
        let (table, address) = find_table(&elf)?;
        let parsed = Pclntab::parse(&image.bytes[table.clone()])?;
        let from_address = |address: u64| {
            let section = elf.sections().find(|section| {
                address.wrapping_sub(section.address()) < section.size() && section.address() != 0
            })?;
            let range = file_range(&section)?;
            Some(range.start + (address - section.address()) as usize..range.end)
        };
        let module = module_data(&elf, address).unwrap_or_default();
        let mut candidates =
            FUNCTION_DATA_WORDS.filter_map(|index| from_address(*module.get(index)?));
        let function_data = candidates.find(|range| {
            image.bytes.get(range.clone()).is_some_and(|data| parsed.is_function_data(data))
        });
        let text_start = module.get(TEXT_WORD).copied().unwrap_or(parsed.text_start);
        (text_start != 0).then(|| Self {
            bytes: image.bytes.clone(),
            table,
            text_start,
            function_data,
        })
    }

    pub fn table(&self) -> Option<Pclntab<'_>> {
        let mut table = Pclntab::parse(&self.bytes[self.table.clone()])?;
        table.text_start = self.text_start;
        Some(table)
    }

    pub fn has_inlined_calls(&self) -> bool {
        self.function_data.is_some()
    }

    pub(super) fn find(&self, address: u64) -> Option<Vec<RawFrame>> {
        let (table, data) =
            (self.table()?, self.function_data.clone().map(|range| &self.bytes[range]));
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let calls = table.find(address, data)?.into_iter();
        Some(
            calls
                .map(|call| RawFrame {
                    function: text(call.function),
                    file: text(call.file),
                    line: call.line,
                    start_line: call.start_line,
                })
                .collect(),
        )
    }
}

/// Returns the table's range in the file, and its linked address.
fn find_table(elf: &object::File) -> Option<(Range<usize>, u64)> {
    if let Some(section) =
        [".gopclntab", ".data.rel.ro.gopclntab"].iter().find_map(|name| elf.section_by_name(name))
    {
        return Some((file_range(&section)?, section.address()));
    }
    // An external linker merges the table into a larger section, which has to be searched.
    elf.section_by_name(".go.buildinfo")?;
    let section = elf.section_by_name(".data.rel.ro")?;
    let (range, data) = (file_range(&section)?, section.data().ok()?);
    let at = (0..data.len()).step_by(8).find(|at| Pclntab::parse(&data[*at..]).is_some())?;
    Some((range.start + at..range.end, section.address().checked_add(at as u64)?))
}

fn module_data(elf: &object::File, table_address: u64) -> Option<Vec<u64>> {
    [".go.module", ".noptrdata"].iter().filter(|_| elf.is_64()).find_map(|name| {
        let words = elf.section_by_name(name)?.data().ok()?.as_chunks::<8>().0;
        let start = words.iter().position(|word| *word == table_address.to_le_bytes())?;
        Some(
            words[start..]
                .iter()
                .take(FUNCTION_DATA_WORDS.end)
                .map(|word| u64::from_le_bytes(*word))
                .collect(),
        )
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::pclntab::GoFrame;
    use super::*;

    /// Builds a table for `main.run` at 0x1000, of 16 bytes and 16 of padding, with `main.add` inlined at bytes 4 to 8.
    fn example() -> (Vec<u8>, Vec<u8>) {
        let words =
            |words: &[u32]| Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
        let values = [
            0, /* files at 1 */ 2, 16, 0, /* lines at 4 */ 22, 4, 20, 4, 19, 8, 0,
            /* inlined at 11 */ 0, 4, 2, 4, 1, 8, 0,
        ];
        let record = [0, 1, 0, 0, 0, 1, 4, 3, 0, 10, 4 << 24, 0, 0, 11, !0, !0, !0, 0];
        let parts = [
            b"\0main.run\0main.add\0".to_vec(),
            words(&[0]),
            b"run.go\0".to_vec(),
            values.to_vec(),
            words(&[&[0, 16, 32, 0], &record[..]].concat()),
        ];
        let mut table = words(&[0xffff_fff1, 0x0801_0000, 1, 0, 1, 0, 0x1000, 0]);
        let mut offset = 72;
        for part in &parts {
            table.extend(u64::to_le_bytes(offset));
            offset += part.len() as u64;
        }
        ([table, parts.concat()].concat(), words(&[0, 10, 0, 19]))
    }

    #[test]
    fn an_inlined_call_has_its_own_line_and_its_callers() {
        let (bytes, data) = example();
        let table = Pclntab::parse(&bytes).unwrap();
        let call = |function: &'static str, line, start_line| GoFrame {
            start_line,
            function: function.as_bytes(),
            file: b"run.go",
            line,
        };
        assert!(table.is_function_data(&data) && !table.is_function_data(&[0; 16]));
        assert_eq!(table.find(0x1002, Some(&data)).unwrap(), [call("main.run", 10, 10)]);
        assert_eq!(
            table.find(0x1005, Some(&data)).unwrap(),
            [call("main.add", 20, 19), call("main.run", 10, 10)]
        );
        assert_eq!(table.find(0x1005, None).unwrap()[0].line, 0);
        assert!(
            [0xfff, 0x1010, 0x1020]
                .iter()
                .all(|outside| table.find(*outside, Some(&data)).is_none())
        );
    }

    proptest! {
        #![proptest_config(bpfprof_profile::example::seeded())]

        #[test]
        fn a_damaged_table_gives_a_bounded_answer(
            changes in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..6),
            data in prop::collection::vec(0..12u8, 16),
        ) {
            let mut bytes = example().0;
            changes.into_iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = byte);
            if let Some(table) = Pclntab::parse(&bytes) {
                prop_assert!((0x1000..0x1020).filter_map(|at| table.find(at, Some(&data))).all(|calls| calls.len() <= 257));
            }
        }
    }
}
