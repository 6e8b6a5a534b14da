//! The executable memory of one process at one moment.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::File;
use crate::profile::Id;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Region {
    pub start: u64,
    pub end: u64,
    pub file_offset: u64,
    /// `None` for anonymous memory.
    pub file: Option<Id<File>>,
    /// How many mappings had been applied when this one was.
    pub serial: u32,
}

/// An instruction, in terms that are the same in every process that maps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Code {
    pub file: Option<Id<File>>,
    pub file_offset: u64,
}

#[derive(Clone, Debug, Default)]
pub struct AddressSpace {
    /// The file name of the program.
    pub executable: Option<Rc<str>>,
    /// Two that have the same one have the same regions.
    pub version: u32,
    /// By their start. They never overlap.
    regions: BTreeMap<u64, Region>,
}

impl AddressSpace {
    /// The new region replaces whatever it covers. Nothing reports an unmapping, and nothing needs
    /// to: code runs at that address again only once it has been mapped again.
    pub fn map(&mut self, new: Region) {
        while let Some((_, &old)) = self.regions.range(..new.end).next_back() {
            if old.end <= new.start {
                break;
            }
            self.regions.remove(&old.start);
            if old.end > new.end {
                let file_offset = old.file_offset.wrapping_add(new.end - old.start);
                self.regions.insert(new.end, Region { start: new.end, file_offset, ..old });
            }
            if old.start < new.start {
                self.regions.insert(old.start, Region { end: new.start, ..old });
            }
        }
        self.regions.insert(new.start, new);
    }

    pub fn regions(&self) -> impl Iterator<Item = &Region> {
        self.regions.values()
    }

    /// Gives this serial to every region but those that were the same `before`.
    pub(super) fn renumber(&mut self, serial: u32, before: Option<&Self>) {
        self.version = serial;
        for region in self.regions.values_mut() {
            let old = before.and_then(|space| space.region_at(region.start));
            let same = old.filter(|old| {
                old.end >= region.end && old.code_at(region.start) == region.code_at(region.start)
            });
            region.serial = same.map_or(serial, |old| old.serial);
        }
    }

    pub fn region_at(&self, address: u64) -> Option<&Region> {
        self.regions
            .range(..=address)
            .next_back()
            .map(|(_, region)| region)
            .filter(|it| address < it.end)
    }

    #[cfg(test)]
    pub fn code_at(&self, address: u64) -> Option<Code> {
        self.region_at(address).map(|region| region.code_at(address))
    }
}

impl Region {
    /// Whether it may hold a JIT compiler's code. The vsyscall page is the kernel's.
    pub fn is_generated(&self) -> bool {
        self.file.is_none() && (self.start as i64) >= 0
    }

    pub fn code_at(&self, address: u64) -> Code {
        Code { file: self.file, file_offset: self.file_offset.wrapping_add(address - self.start) }
    }
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(crate::profile::example::seeded())]

    #[test]
    fn an_address_means_what_was_last_mapped_there(
        regions in proptest::collection::vec((0..40u64, 1..20u64, 0..100u64), 0..12),
    ) {
        let (mut space, mut expected) = (AddressSpace::default(), [None; 60]);
        for (index, (start, length, file_offset)) in regions.into_iter().enumerate() {
            let file = Some(Id::at(index));
            space.map(Region { start, end: start + length, file_offset, file, serial: 0 });
            for step in 0..length {
                expected[(start + step) as usize] = Some(Code { file, file_offset: file_offset + step });
            }
        }
        proptest::prop_assert_eq!(Vec::from_iter((0..60).map(|at| space.code_at(at))), expected);
    }
}
