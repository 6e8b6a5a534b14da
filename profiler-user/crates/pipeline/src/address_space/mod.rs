//! Each process's executable mappings over time. Changes are applied in the order of their times, so
//! that a sample's addresses are resolved against the mappings of its own moment.

mod region;
mod region_list;
mod space;

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

pub use region::{FileAddress, Region};
pub use space::AddressSpace;

use crate::{FileId, MappedFile, ServiceName};

/// Sequence numbers outgrow 32 bits at once, so that any code which truncates them fails in every test.
const FIRST_SEQUENCE: u64 = u32::MAX as u64 - 64;

/// An [`crate::Event`] about address spaces, whose files have been opened.
#[derive(Debug)]
pub enum ProcessChange<F> {
    /// `file_name` becomes the executable's name if this is the first mapping after an exec.
    Mmap {
        pid: u32,
        region: Region<F>,
        file_name: Arc<str>,
    },
    Scan {
        pid: u32,
        executable: Option<Arc<str>>,
        regions: Vec<Region<F>>,
    },
    RescanBegan {
        pid: u32,
    },
    RescanEnded {
        pid: u32,
        executable: Option<Arc<str>>,
        regions: Vec<Region<F>>,
    },
    Exec {
        pid: u32,
    },
    Fork {
        pid: u32,
        parent: u32,
    },
    Exit {
        pid: u32,
    },
    RecordsLost,
    RecordsResumed,
}

impl<F> ProcessChange<F> {
    /// The process that the change is about, or `None` if it is about all of them.
    pub fn pid(&self) -> Option<u32> {
        match *self {
            Self::Mmap { pid, .. }
            | Self::Scan { pid, .. }
            | Self::RescanBegan { pid }
            | Self::RescanEnded { pid, .. }
            | Self::Exec { pid }
            | Self::Fork { pid, .. }
            | Self::Exit { pid } => Some(pid),
            Self::RecordsLost | Self::RecordsResumed => None,
        }
    }
}

/// The address spaces of all known processes.
pub struct Processes<F> {
    /// A child shares its parent's address space until one of them changes it.
    spaces: FxHashMap<u32, Arc<AddressSpace<F>>>,
    /// The processes that have mapped nothing since their exec.
    just_executed: FxHashSet<u32>,
    /// The processes that are being rescanned, each with the sequence number at which that began.
    rescans: FxHashMap<u32, u64>,
    service_names: FxHashMap<u32, ServiceName>,
    are_records_lost: bool,
    last_sequence: u64,
}

impl<F> Default for Processes<F> {
    fn default() -> Self {
        let (spaces, just_executed, rescans, service_names) = Default::default();
        let last_sequence = FIRST_SEQUENCE;
        Self {
            spaces,
            just_executed,
            rescans,
            service_names,
            are_records_lost: false,
            last_sequence,
        }
    }
}

impl<F: MappedFile + Clone> Processes<F> {
    pub fn space(&self, pid: u32) -> Option<&Arc<AddressSpace<F>>> {
        self.spaces.get(&pid)
    }

    pub fn pids(&self) -> impl Iterator<Item = u32> {
        self.spaces.keys().copied()
    }

    /// Returns every region that maps a file, with the file's id and the process's pid.
    pub fn file_regions(&self) -> impl Iterator<Item = (FileId, u32, &Region<F>)> {
        self.spaces.iter().flat_map(|(pid, space)| {
            space.regions().filter_map(|region| Some((region.file.as_ref()?.id(), *pid, region)))
        })
    }

    /// `read` is called at a known process's first sample.
    pub(crate) fn service_name(
        &mut self,
        pid: u32,
        read: impl FnOnce() -> Option<ServiceName>,
    ) -> Option<ServiceName> {
        if let Some(known) = self.service_names.get(&pid) {
            return Some(known.clone());
        }
        let name = self.spaces.contains_key(&pid).then(read)??;
        self.service_names.insert(pid, name.clone());
        Some(name)
    }

    /// Returns a sequence number that is higher than any returned or given to a region before.
    pub(crate) fn next_sequence(&mut self) -> u64 {
        self.last_sequence += 1;
        self.last_sequence
    }

    pub(crate) fn apply(&mut self, change: ProcessChange<F>) {
        let sequence = self.next_sequence();
        match change {
            ProcessChange::RecordsLost => {
                *self = Self { are_records_lost: true, last_sequence: sequence, ..Self::default() }
            }
            ProcessChange::RecordsResumed => self.are_records_lost = false,
            ProcessChange::RescanBegan { pid } => drop(self.rescans.insert(pid, sequence)),
            _ if self.are_records_lost => self.rescans.clear(),
            ProcessChange::Scan { pid, executable, regions } => {
                let before = self.remove(pid);
                let space = AddressSpace::scanned(executable, regions, sequence, before.as_deref());
                self.spaces.insert(pid, Arc::new(space));
            }
            ProcessChange::RescanEnded { pid, executable, regions } => {
                let Some(began) = self.rescans.remove(&pid) else { return };
                let before = self.remove(pid);
                let mut space =
                    AddressSpace::scanned(executable, regions, sequence, before.as_deref());
                // A busy process maps more while it is being read, which the scan may have missed.
                let known = before.iter().flat_map(|space| space.regions());
                for region in known.filter(|region| region.sequence > began) {
                    space.map(region.clone());
                }
                self.spaces.insert(pid, Arc::new(space));
            }
            ProcessChange::Mmap { pid, region, file_name } => {
                let space = Arc::make_mut(self.spaces.entry(pid).or_default());
                space.version = sequence;
                if self.just_executed.remove(&pid) {
                    space.executable = Some(file_name);
                }
                space.map(Region { sequence, ..region });
            }
            ProcessChange::Exec { pid } => {
                self.remove(pid);
                self.service_names.remove(&pid);
                self.just_executed.insert(pid);
            }
            ProcessChange::Exit { pid } => {
                self.remove(pid);
                self.service_names.remove(&pid);
            }
            ProcessChange::Fork { pid, parent } => {
                self.remove(pid);
                self.service_names.remove(&pid);
                let inherited = self.service_names.get(&parent).filter(|name| name.get().is_some());
                self.service_names.extend(inherited.cloned().map(|name| (pid, name)));
                self.spaces.extend(self.spaces.get(&parent).cloned().map(|space| (pid, space)));
            }
        }
    }

    fn remove(&mut self, pid: u32) -> Option<Arc<AddressSpace<F>>> {
        self.just_executed.remove(&pid);
        self.rescans.remove(&pid);
        self.spaces.remove(&pid)
    }
}

#[cfg(test)]
mod tests;
