//! The executable memory of one process at one moment.

use std::sync::Arc;

use super::regions::Regions;
use super::{File, FileId, Runtime};

/// A process is read again, to drop what it has unmapped, once its regions have doubled and then
/// grown by this many.
const GROWTH_BEFORE_RESCAN: usize = 1024;
/// Four times what the kernel allows by default. Only a process that cannot be read gets there.
const MAX_REGIONS: usize = 262_144;
const MAX_DUMPS: usize = 8;

#[derive(Clone, Debug)]
pub struct Region {
    pub start: u64,
    pub end: u64,
    pub file_offset: u64,
    /// `None` for anonymous memory.
    pub file: Option<Arc<File>>,
    /// How many mappings had been applied when this one was.
    pub serial: u64,
}

/// An instruction, in terms that are the same in every process that maps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Code {
    pub file: Option<FileId>,
    pub file_offset: u64,
}

#[derive(Clone, Debug, Default)]
pub struct AddressSpace {
    /// The file name of the program.
    pub executable: Option<Arc<str>>,
    /// Two that have the same one have the same regions.
    pub version: u64,
    /// They never overlap.
    regions: Regions,
    /// How many there were when the process was last read.
    regions_at_scan: usize,
    /// With the first address of the runtime's own code.
    runtime: Option<(Runtime, u64)>,
    /// The last files that it mapped whose names are like a jitdump file's.
    dumps: Vec<Arc<File>>,
}

impl AddressSpace {
    /// The new region replaces whatever it covers. Nothing reports an unmapping, but no name
    /// depends on that: code runs at that address again only once it has been mapped again.
    pub fn map(&mut self, new: Region) {
        let Some(last) = new.end.checked_sub(1).filter(|last| *last >= new.start) else { return };
        while self.regions.last_from(last).is_some_and(|old| old.end > new.start)
            && let Some(old) = self.regions.remove_last_from(last)
        {
            if old.end > new.end {
                let file_offset = old.file_offset.wrapping_add(new.end - old.start);
                self.regions.insert(Region { start: new.end, file_offset, ..old.clone() });
            }
            if old.start < new.start {
                self.regions.insert(Region { end: new.start, ..old });
            }
        }
        if let Some(dump) = new.file.as_ref().filter(|file| is_named_as_dump(file)) {
            self.dumps.insert(0, dump.clone());
            self.dumps.truncate(MAX_DUMPS);
        }
        let covers_runtime = self.runtime.is_some_and(|(_, at)| (new.start..new.end).contains(&at));
        self.runtime = self.runtime.into_iter().chain(new.runtime()).min();
        self.regions.insert(new);
        if covers_runtime {
            self.runtime = self.regions().filter_map(Region::runtime).min();
        }
        if self.regions.len() > MAX_REGIONS {
            self.drop_older_half();
        }
    }

    /// Anonymous memory goes before files do. What ran there is unknown from now on.
    fn drop_older_half(&mut self) {
        let mut regions = Vec::from_iter(self.regions().cloned());
        regions.sort_by_key(|region| (region.file.is_some(), region.serial));
        (self.regions, self.runtime) = Default::default();
        regions.into_iter().skip(MAX_REGIONS / 2).for_each(|region| self.map(region));
    }

    pub fn regions(&self) -> impl Iterator<Item = &Region> {
        self.regions.iter()
    }

    pub fn region_count(&self) -> usize {
        self.regions.len()
    }

    /// Whether so many regions have come since the last scan that most may be gone again.
    pub fn needs_rescan(&self) -> bool {
        self.regions.len() > 2 * self.regions_at_scan + GROWTH_BEFORE_RESCAN
    }

    /// With the region of the runtime's own code.
    pub fn runtime(&self) -> Option<(Runtime, &Region)> {
        let (runtime, address) = self.runtime?;
        Some((runtime, self.region_at(address)?))
    }

    pub fn jit_dump(&self, name: &str) -> Option<&Arc<File>> {
        self.dumps.iter().find(|file| file.path.ends_with(name))
    }

    /// What a scan found. Regions get `serial`, unless they were the same `before`.
    pub(super) fn from_scan(scan: Scan, serial: u64, before: Option<&Self>) -> Self {
        let Scan { executable, regions } = scan;
        let mut space =
            Self { executable, version: serial, regions_at_scan: regions.len(), ..Self::default() };
        for region in regions {
            let old = before.and_then(|space| space.region_at(region.start));
            let same = old.filter(|old| {
                old.end >= region.end && old.code_at(region.start) == region.code_at(region.start)
            });
            space.map(Region { serial: same.map_or(serial, |old| old.serial), ..region });
        }
        space
    }

    pub fn region_at(&self, address: u64) -> Option<&Region> {
        self.regions.last_from(address).filter(|region| address < region.end)
    }

    #[cfg(test)]
    pub fn code_at(&self, address: u64) -> Option<Code> {
        self.region_at(address).map(|region| region.code_at(address))
    }
}

/// What procfs showed of a process.
#[derive(Debug, Default)]
pub struct Scan {
    pub executable: Option<Arc<str>>,
    pub regions: Vec<Region>,
}

fn is_named_as_dump(file: &File) -> bool {
    file.path.extension().is_some_and(|extension| extension == "dump")
}

impl Region {
    /// Whether it may hold a JIT compiler's code. The vsyscall page is the kernel's.
    pub fn is_generated(&self) -> bool {
        self.file.is_none() && (self.start as i64) >= 0
    }

    pub fn code_at(&self, address: u64) -> Code {
        let file_offset = self.file_offset.wrapping_add(address - self.start);
        Code { file: self.file.as_ref().map(|file| file.id), file_offset }
    }

    fn runtime(&self) -> Option<(Runtime, u64)> {
        Some((self.file.as_ref()?.runtime?, self.start))
    }

    #[cfg(test)]
    pub fn of_file(addresses: std::ops::Range<u64>, id: u64, path: &str) -> Self {
        let file = File::missing(FileId(id), path.into(), bpfprof_profile::Unnamed::FileGone);
        let (start, end, file) = (addresses.start, addresses.end, Some(Arc::new(file)));
        Self { start, end, file_offset: 0, file, serial: 0 }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_runtime_counts_until_its_code_is_replaced() {
        let mut space = AddressSpace::default();
        let mut map = |addresses, path| {
            space.map(Region::of_file(addresses, 0, path));
            space.runtime().map(|(runtime, region)| (runtime, region.start))
        };
        assert_eq!(map(10..20, "/bin/python3"), Some((Runtime::Python, 10)));
        assert_eq!(map(30..40, "/lib/libjvm.so"), Some((Runtime::Jvm, 30)));
        assert_eq!(map(25..45, "/lib/other.so"), Some((Runtime::Python, 10)));
    }

    #[test]
    fn past_the_limit_old_anonymous_regions_go_and_files_stay() {
        let mut space = AddressSpace::default();
        space.map(Region::of_file(0..1, 7, "/app"));
        for start in 1..=MAX_REGIONS as u64 {
            space.map(Region { start, end: start + 1, file_offset: 0, file: None, serial: start });
        }
        let kept = [0, 1, MAX_REGIONS as u64].map(|address| space.region_at(address).is_some());
        assert!(kept == [true, false, true] && space.region_count() <= MAX_REGIONS);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, ..bpfprof_profile::example::seeded() })]

        #[test]
        fn an_address_means_what_was_last_mapped_there_and_a_copy_does_not_change(
            regions in prop::collection::vec((0..800u64, prop_oneof![9 => 1..3u64, 1 => 1..40u64], 0..100u64), 0..700),
        ) {
            let (mut space, mut expected) = (AddressSpace::default(), vec![None; 840]);
            let mut copies = Vec::new();
            for (index, (start, length, file_offset)) in (0..).zip(regions) {
                space.map(Region { file_offset, ..Region::of_file(start..start + length, index, "") });
                for step in 0..length {
                    let code = Code { file: Some(FileId(index)), file_offset: file_offset + step };
                    expected[(start + step) as usize] = Some(code);
                }
                copies.extend((index % 100 == 0).then(|| (space.clone(), expected.clone())));
            }
            for (space, expected) in copies.into_iter().chain([(space, expected)]) {
                prop_assert_eq!(Vec::from_iter((0..840).map(|at| space.code_at(at))), expected);
                prop_assert_eq!(space.regions().count(), space.region_count());
            }
        }
    }
}
