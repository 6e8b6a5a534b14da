//! The executable memory of one process at one moment.

use std::cmp::Reverse;
use std::sync::Arc;

use bpfprof_runtimes::RuntimeId;

use super::Region;
use super::region_list::RegionList;
use crate::MappedFile;

/// A process is rescanned, to drop what it has unmapped, once its regions have doubled and then
/// grown by this many.
const GROWTH_BEFORE_RESCAN: usize = 1024;
/// This is four times what the kernel allows by default, so only a process that cannot be rescanned
/// reaches it.
pub(super) const MAX_REGIONS: usize = 262_144;
const MAX_JITDUMPS: usize = 8;

#[derive(Clone, Debug)]
pub struct AddressSpace<F> {
    /// The file name of the process's executable.
    pub executable: Option<Arc<str>>,
    /// Two address spaces with the same version have the same regions.
    pub version: u64,
    /// The sequence number of the last change that took away the mapping of a file.
    file_replaced_at: u64,
    /// The regions never overlap.
    regions: RegionList<F>,
    regions_at_last_scan: usize,
    runtime: Option<RuntimeCode>,
    /// The most recently mapped files whose names end as a jitdump file's does.
    jitdumps: Vec<F>,
}

impl<F> Default for AddressSpace<F> {
    fn default() -> Self {
        let (executable, version, regions, regions_at_last_scan, runtime, jitdumps) =
            Default::default();
        Self {
            executable,
            version,
            file_replaced_at: 0,
            regions,
            regions_at_last_scan,
            runtime,
            jitdumps,
        }
    }
}

impl<F: MappedFile + Clone> AddressSpace<F> {
    /// Builds an address space from a scan. A region that was the same `before` keeps its sequence
    /// number, and the others get `sequence`.
    pub(super) fn scanned(
        executable: Option<Arc<str>>,
        regions: Vec<Region<F>>,
        sequence: u64,
        before: Option<&Self>,
    ) -> Self {
        let regions_at_last_scan = regions.len();
        let mut space =
            Self { executable, version: sequence, regions_at_last_scan, ..Self::default() };
        for region in regions {
            let contents =
                |of: &Region<F>| (of.file.as_ref().map(F::id), of.offset_of(region.start));
            let old = before.and_then(|space| space.region_at(region.start));
            let same =
                old.filter(|old| old.end >= region.end && contents(old) == contents(&region));
            space.map(Region { sequence: same.map_or(sequence, |old| old.sequence), ..region });
        }
        if let Some(before) = before {
            let is_kept = |old: &Region<F>| {
                space.region_at(old.start).is_some_and(|new| new.sequence == old.sequence)
            };
            let has_lost_file = before.regions().any(|old| old.file.is_some() && !is_kept(old));
            space.file_replaced_at = if has_lost_file { sequence } else { before.file_replaced_at };
        }
        space
    }

    /// Adds a region in place of whatever it covers. The kernel does not report `munmap`, but no
    /// symbol depends on that, since code runs at an unmapped address only after a new `mmap`.
    pub(super) fn map(&mut self, new: Region<F>) {
        let Some(last) = new.end.checked_sub(1).filter(|last| *last >= new.start) else { return };
        while self.regions.floor(last).is_some_and(|old| old.end > new.start)
            && let Some(old) = self.regions.remove_floor(last)
        {
            if old.file.is_some() {
                self.file_replaced_at = self.file_replaced_at.max(new.sequence);
            }
            if old.end > new.end {
                let file_offset = old.offset_of(new.end);
                self.regions.insert(Region { start: new.end, file_offset, ..old.clone() });
            }
            if old.start < new.start {
                self.regions.insert(Region { end: new.start, ..old });
            }
        }
        let is_jitdump = |file: &&F| file.path().extension().is_some_and(|ending| ending == "dump");
        if let Some(jitdump) = new.file.as_ref().filter(is_jitdump) {
            self.jitdumps.insert(0, jitdump.clone());
            self.jitdumps.truncate(MAX_JITDUMPS);
        }
        let covers_runtime =
            self.runtime.is_some_and(|code| (new.start..new.end).contains(&code.start));
        self.runtime = self.runtime.into_iter().chain(runtime_in(&new)).min();
        self.regions.insert(new);
        if covers_runtime {
            self.runtime = self.regions().filter_map(runtime_in).min();
        }
        if self.regions.len() > MAX_REGIONS {
            self.drop_older_half();
        }
    }

    /// Drops anonymous regions first, and then files. Code in a dropped region is unknown from now on.
    fn drop_older_half(&mut self) {
        let mut regions = Vec::from_iter(self.regions().cloned());
        regions.sort_by_key(|region| (region.file.is_some(), region.sequence));
        (self.regions, self.runtime) = Default::default();
        regions.into_iter().skip(MAX_REGIONS / 2).for_each(|region| self.map(region));
    }

    pub fn region_at(&self, address: u64) -> Option<&Region<F>> {
        self.regions.floor(address).filter(|region| address < region.end)
    }

    /// Whether a walk by the mappings of sequence number `then` may have used other rules for `region`.
    /// Anonymous memory has only rules that hold for any, or that are checked.
    pub fn has_other_rules_since(&self, region: &Region<F>, then: u64) -> bool {
        region.sequence > then && (region.file.is_some() || self.file_replaced_at > then)
    }

    /// Whether a new region is anonymous memory, on any size of page, that starts within a file's code.
    pub fn would_lose_file_to(&self, new: &Region<F>) -> bool {
        let old = self.region_at(new.start).and_then(|old| old.file.as_ref());
        old.is_some() && new.file.as_ref().is_none_or(|file| file.path().ends_with("anon_hugepage"))
    }

    pub fn may_have_jit_code_at(&self, address: u64) -> bool {
        self.region_at(address).is_some_and(Region::may_hold_jit_code)
    }

    pub fn regions(&self) -> impl Iterator<Item = &Region<F>> {
        self.regions.iter()
    }

    pub fn region_count(&self) -> usize {
        self.regions.len()
    }

    /// Whether so many regions have been added since the last scan that most may be unmapped again.
    pub fn needs_rescan(&self) -> bool {
        self.regions.len() > 2 * self.regions_at_last_scan + GROWTH_BEFORE_RESCAN
    }

    /// Returns the process's runtime, and the region of that runtime's own code.
    pub fn runtime(&self) -> Option<(RuntimeId, &Region<F>)> {
        let RuntimeCode { runtime, start, .. } = self.runtime?;
        Some((runtime, self.region_at(start)?))
    }

    /// Returns the jitdump file of this name. A runtime maps that file so that profilers find it.
    pub fn jitdump(&self, file_name: &str) -> Option<&F> {
        self.jitdumps.iter().find(|file| file.path().ends_with(file_name))
    }
}

/// A region that has a runtime's name. The least of them counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct RuntimeCode {
    runtime: RuntimeId,
    /// A program of that name beside a library of that name only starts the library.
    is_program: bool,
    /// V8 maps a small part of its binary again.
    size: Reverse<u64>,
    start: u64,
}

fn runtime_in<F: MappedFile>(region: &Region<F>) -> Option<RuntimeCode> {
    let file = region.file.as_ref()?;
    let runtime = file.runtime()?;
    let is_program = !file.path().file_name()?.as_encoded_bytes().starts_with(b"lib");
    Some(RuntimeCode {
        runtime,
        is_program,
        size: Reverse(region.end - region.start),
        start: region.start,
    })
}
