//! `.debug_info`, the largest part of DWARF. If it is packed, it is unpacked only as far as the
//! units that are asked for.

use std::cell::{OnceCell, RefCell};

use flate2::{Decompress, FlushDecompress};
use gimli::{LittleEndian, Reader};

use crate::image::{Image, Section, empty_section, section_of};

const NAME: &str = ".debug_info";
/// A unit starts with its length, in at most this many bytes.
const LENGTH_BYTES: usize = 12;

pub struct Info {
    unpacking: RefCell<Option<Unpacking>>,
    whole: OnceCell<Section>,
}

struct Unpacking {
    packed: Section,
    inflater: Decompress,
    size: usize,
    bytes: Vec<u8>,
}

impl Info {
    pub fn of(image: &Image) -> Self {
        let unpacking = image
            .deflated(NAME)
            .and_then(|it| Unpacking::new(it, image.unpacked_size(NAME) as usize));
        let whole = OnceCell::new();
        if unpacking.is_none() {
            whole.get_or_init(|| image.section(NAME).unwrap_or_else(empty_section));
        }
        Self { unpacking: RefCell::new(unpacking), whole }
    }

    pub fn whole(&self) -> &Section {
        self.whole.get_or_init(|| {
            let all = |mut it: Unpacking| it.up_to(it.size).is_some().then_some(it.bytes);
            section_of(self.unpacking.take().and_then(all).unwrap_or_default())
        })
    }

    /// The bytes of the unit that starts at `offset`.
    pub fn unit(&self, offset: usize) -> Option<Section> {
        let end = |bytes: &[u8]| {
            let mut unit = gimli::EndianSlice::new(bytes.get(offset..)?, LittleEndian);
            let (length, _) = unit.read_initial_length().ok()?;
            length.checked_add(bytes.len() - unit.len())
        };
        if let Some(unpacking) = &mut *self.unpacking.borrow_mut() {
            let end = end(unpacking.up_to(offset.saturating_add(LENGTH_BYTES))?)?;
            return Some(section_of(unpacking.up_to(end)?.get(offset..end)?.to_vec()));
        }
        let whole = self.whole();
        end(whole.bytes()).filter(|end| *end <= whole.len()).map(|end| whole.range(offset..end))
    }
}

impl Unpacking {
    fn new(packed: Section, size: usize) -> Option<Self> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(size).ok()?;
        Some(Self { packed, inflater: Decompress::new(true), size, bytes })
    }

    /// At least the first `end` bytes, or all that there are. `None` if they cannot be unpacked.
    /// The checksum comes last, so a part is no more checked than DWARF that was never packed.
    fn up_to(&mut self, end: usize) -> Option<&[u8]> {
        let (done, end) = (self.inflater.total_out() as usize, end.min(self.size));
        if done < end {
            self.bytes.resize(end, 0);
            let packed = self.packed.bytes().get(self.inflater.total_in() as usize..)?;
            self.inflater
                .decompress(packed, &mut self.bytes[done..], FlushDecompress::None)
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

    /// Four units, each filled with its number, of which `kept` packed bytes are left.
    fn packed_units(kept: fn(usize) -> usize) -> Info {
        let mut packer = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
        for number in 0..4 {
            packer.write_all(&(UNIT_BYTES as u32 - 4).to_le_bytes()).unwrap();
            packer.write_all(&[number; UNIT_BYTES - 4]).unwrap();
        }
        let mut packed = packer.finish().unwrap();
        packed.truncate(kept(packed.len()));
        let unpacking = Unpacking::new(section_of(packed), 4 * UNIT_BYTES);
        Info { unpacking: RefCell::new(unpacking), whole: OnceCell::new() }
    }

    fn filling(info: &Info, number: usize) -> Option<u8> {
        info.unit(number * UNIT_BYTES).map(|unit| unit.bytes()[UNIT_BYTES - 1])
    }

    #[test]
    fn only_what_comes_before_a_units_end_is_unpacked() {
        let info = packed_units(|all| all);
        assert_eq!([1, 0].map(|number| filling(&info, number)), [Some(1), Some(0)]);
        assert_eq!(info.unpacking.borrow().as_ref().unwrap().bytes.len(), 2 * UNIT_BYTES);
        assert_eq!(info.whole().len(), 4 * UNIT_BYTES);
        assert_eq!([3, 4].map(|number| filling(&info, number)), [Some(3), None]);
    }

    #[test]
    fn a_section_that_is_cut_short_has_only_its_whole_units() {
        let info = packed_units(|all| all / 2);
        assert_eq!([3, 0, 9].map(|number| filling(&info, number)), [None, Some(0), None]);
        assert!(info.whole().is_empty());
    }
}
