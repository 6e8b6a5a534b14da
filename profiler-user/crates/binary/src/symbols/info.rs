//! `.debug_info`, the largest part of DWARF. If it is compressed, it is decompressed only as far as
//! the units that are needed.

use std::cell::{OnceCell, RefCell};

use flate2::{Decompress, FlushDecompress};
use gimli::{LittleEndian, Reader};

use crate::image::{Image, Section, empty_section, section_of};

const NAME: &str = ".debug_info";
/// A unit starts with its length, in at most this many bytes.
const LENGTH_BYTES: usize = 12;

pub struct DebugInfoSection {
    inflate: RefCell<Option<PartialInflate>>,
    whole: OnceCell<Section>,
}

struct PartialInflate {
    compressed: Section,
    inflater: Decompress,
    size: usize,
    bytes: Vec<u8>,
}

impl DebugInfoSection {
    pub fn of(image: &Image) -> Self {
        let inflate = image
            .deflated(NAME)
            .and_then(|stream| PartialInflate::new(stream, image.decompressed_size(NAME) as usize));
        let whole = OnceCell::new();
        if inflate.is_none() {
            whole.get_or_init(|| image.section(NAME).unwrap_or_else(empty_section));
        }
        Self { inflate: RefCell::new(inflate), whole }
    }

    /// Returns the whole section. It is empty if it cannot be decompressed.
    pub fn whole(&self) -> &Section {
        self.whole.get_or_init(|| {
            let all = |mut state: PartialInflate| {
                state.up_to(state.size).is_some().then_some(state.bytes)
            };
            section_of(self.inflate.take().and_then(all).unwrap_or_default())
        })
    }

    /// Returns the bytes of the unit that starts at `offset`, or `None` if it is damaged.
    pub fn unit(&self, offset: usize) -> Option<Section> {
        let end = |bytes: &[u8]| {
            let mut unit = gimli::EndianSlice::new(bytes.get(offset..)?, LittleEndian);
            let (length, _) = unit.read_initial_length().ok()?;
            length.checked_add(bytes.len() - unit.len())
        };
        if let Some(inflate) = &mut *self.inflate.borrow_mut() {
            let end = end(inflate.up_to(offset.saturating_add(LENGTH_BYTES))?)?;
            return Some(section_of(inflate.up_to(end)?.get(offset..end)?.to_vec()));
        }
        let whole = self.whole();
        end(whole.bytes()).filter(|end| *end <= whole.len()).map(|end| whole.range(offset..end))
    }
}

impl PartialInflate {
    /// Returns `None` if there is no memory for the section, which is then counted as damaged.
    fn new(compressed: Section, size: usize) -> Option<Self> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(size).ok()?;
        Some(Self { compressed, inflater: Decompress::new(true), size, bytes })
    }

    /// Returns at least the first `end` bytes of the section, or `None` if they cannot be decompressed.
    /// zlib's checksum comes last, so a part is not verified, just as uncompressed DWARF is not.
    fn up_to(&mut self, end: usize) -> Option<&[u8]> {
        let (done, end) = (self.inflater.total_out() as usize, end.min(self.size));
        if done < end {
            self.bytes.resize(end, 0);
            let compressed = self.compressed.bytes().get(self.inflater.total_in() as usize..)?;
            self.inflater
                .decompress(compressed, &mut self.bytes[done..], FlushDecompress::None)
                .ok()?;
        }
        self.bytes.get(..self.inflater.total_out() as usize).filter(|bytes| bytes.len() >= end)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    const UNIT_BYTES: usize = 50_000;

    /// Compresses four units, each filled with its number, and keeps the first `kept` compressed bytes.
    fn compressed_units(kept: fn(usize) -> usize) -> DebugInfoSection {
        let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
        for number in 0..4 {
            encoder.write_all(&(UNIT_BYTES as u32 - 4).to_le_bytes()).unwrap();
            encoder.write_all(&[number; UNIT_BYTES - 4]).unwrap();
        }
        let mut compressed = encoder.finish().unwrap();
        compressed.truncate(kept(compressed.len()));
        let inflate = PartialInflate::new(section_of(compressed), 4 * UNIT_BYTES);
        DebugInfoSection { inflate: RefCell::new(inflate), whole: OnceCell::new() }
    }

    fn filling(info: &DebugInfoSection, number: usize) -> Option<u8> {
        info.unit(number * UNIT_BYTES).map(|unit| unit.bytes()[UNIT_BYTES - 1])
    }

    #[test]
    fn only_what_comes_before_a_units_end_is_unpacked() {
        let info = compressed_units(|all| all);
        assert_eq!([1, 0].map(|number| filling(&info, number)), [Some(1), Some(0)]);
        assert_eq!(info.inflate.borrow().as_ref().unwrap().bytes.len(), 2 * UNIT_BYTES);
        assert_eq!(info.whole().len(), 4 * UNIT_BYTES);
        assert_eq!([3, 4].map(|number| filling(&info, number)), [Some(3), None]);
    }

    #[test]
    fn a_section_that_is_cut_short_has_only_its_whole_units() {
        let info = compressed_units(|all| all / 2);
        assert_eq!([3, 0, 9].map(|number| filling(&info, number)), [None, Some(0), None]);
        assert!(info.whole().is_empty());
    }
}
