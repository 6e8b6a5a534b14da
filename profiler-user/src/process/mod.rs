//! Each process's address space over time, and the files behind it, which are held open so that
//! they outlive their processes and their paths. Reads procfs, and imports `capture` and `target`.

mod file;
mod files;
mod held;
mod identity;
mod maps;
mod regions;
mod roots;
mod runtime;
mod space;

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

pub use file::{File, FileId, Stamp};
pub use files::Files;
pub use runtime::Runtime;
pub use space::{AddressSpace, Code, Region, Scan};

use crate::target::procfs;

/// Serials outgrow 32 bits at once, so that any code which cuts them short fails in every test.
const FIRST_SERIAL: u64 = u32::MAX as u64 - 64;

/// Something that happened to address spaces. These must be applied in the order of their times.
#[derive(Debug)]
pub enum Change {
    /// What procfs showed.
    Snapshot {
        pid: u32,
        scan: Scan,
    },
    /// What procfs showed of a known process since [`Processes::begin_rescan`].
    Rescanned {
        pid: u32,
        scan: Scan,
    },
    /// `name` is the file's, and the first after an exec is the executable's.
    Mapped {
        pid: u32,
        region: Region,
        name: Arc<str>,
    },
    Exec {
        pid: u32,
    },
    Fork {
        pid: u32,
        parent: u32,
    },
    Gone {
        pid: u32,
    },
    /// Changes were missed, so nothing that is known can be trusted.
    Blind,
    /// Changes are being seen again.
    Sighted,
}

impl Change {
    /// The one process that it is about, if there is one.
    pub fn pid(&self) -> Option<u32> {
        match *self {
            Self::Snapshot { pid, .. }
            | Self::Rescanned { pid, .. }
            | Self::Mapped { pid, .. }
            | Self::Exec { pid }
            | Self::Fork { pid, .. }
            | Self::Gone { pid } => Some(pid),
            Self::Blind | Self::Sighted => None,
        }
    }
}

impl Scan {
    /// Reads a process's mappings now, and opens their files.
    pub fn of(pid: u32, files: &mut Files) -> Option<Self> {
        let (tid, mappings) = maps::read(pid)?;
        files.enter_root_of(tid);
        let regions = mappings.iter().map(|mapping| files.region(tid, mapping, None)).collect();
        Some(Self { executable: procfs::executable_name(tid).map(Arc::from), regions })
    }
}

#[derive(Default)]
pub struct Processes {
    /// A child shares its parent's until one of them changes.
    spaces: FxHashMap<u32, Arc<AddressSpace>>,
    /// The first file that these map is their executable.
    just_executed: FxHashSet<u32>,
    /// The processes that are being read again, each with the serial from when that began.
    rescans: FxHashMap<u32, u64>,
    blind: bool,
    serials_used: u64,
}

impl Processes {
    pub fn space(&self, pid: u32) -> Option<&Arc<AddressSpace>> {
        self.spaces.get(&pid)
    }

    /// Every region of a file, with its file and its process.
    pub fn file_regions(&self) -> impl Iterator<Item = (FileId, u32, &Region)> {
        self.spaces.iter().flat_map(|(pid, space)| {
            space.regions().filter_map(|region| Some((region.file.as_ref()?.id, *pid, region)))
        })
    }

    /// A number that is later than every region's serial so far, and than its own last value.
    pub fn next_serial(&mut self) -> u64 {
        self.serials_used += 1;
        FIRST_SERIAL + self.serials_used
    }

    /// A busy process maps more while it is being read. What it maps from now on is kept beside
    /// what the scan finds.
    pub fn begin_rescan(&mut self, pid: u32) {
        let serial = self.next_serial();
        self.rescans.insert(pid, serial);
    }

    pub fn apply(&mut self, change: Change) {
        let serial = self.next_serial();
        match change {
            Change::Blind => {
                *self = Self { blind: true, serials_used: self.serials_used, ..Self::default() }
            }
            Change::Sighted => self.blind = false,
            _ if self.blind => self.rescans.clear(),
            Change::Snapshot { pid, scan } => {
                let before = self.forget(pid);
                let space = AddressSpace::from_scan(scan, serial, before.as_deref());
                self.spaces.insert(pid, Arc::new(space));
            }
            Change::Rescanned { pid, scan } => {
                let Some(began) = self.rescans.remove(&pid) else { return };
                let before = self.forget(pid);
                let mut space = AddressSpace::from_scan(scan, serial, before.as_deref());
                let known = before.iter().flat_map(|space| space.regions());
                known.filter(|it| it.serial > began).for_each(|newer| space.map(newer.clone()));
                self.spaces.insert(pid, Arc::new(space));
            }
            Change::Mapped { pid, region, name } => {
                let space = Arc::make_mut(self.spaces.entry(pid).or_default());
                space.version = serial;
                if self.just_executed.remove(&pid) {
                    space.executable = Some(name);
                }
                space.map(Region { serial, ..region });
            }
            Change::Exec { pid } => {
                self.forget(pid);
                self.just_executed.insert(pid);
            }
            Change::Gone { pid } => drop(self.forget(pid)),
            Change::Fork { pid, parent } => {
                self.forget(pid);
                self.spaces.extend(self.spaces.get(&parent).cloned().map(|space| (pid, space)));
            }
        }
    }

    fn forget(&mut self, pid: u32) -> Option<Arc<AddressSpace>> {
        self.just_executed.remove(&pid);
        self.rescans.remove(&pid);
        self.spaces.remove(&pid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mapped(pid: u32, file: u64) -> Change {
        Change::Mapped { pid, region: Region::of_file(0x1000..0x2000, file, ""), name: "x".into() }
    }

    #[test]
    fn a_rescan_drops_what_is_gone_and_keeps_what_came_meanwhile() {
        let with_meanwhile = |meanwhile: Change| {
            let mut processes = Processes::default();
            let region = Region::of_file(0x5000..0x6000, 5, "");
            processes.apply(Change::Mapped { pid: 1, region, name: "".into() });
            processes.begin_rescan(1);
            processes.apply(meanwhile);
            let regions = vec![Region::of_file(0x1000..0x3000, 6, "")];
            processes.apply(Change::Rescanned { pid: 1, scan: Scan { executable: None, regions } });
            [0x1000, 0x2000, 0x5000].map(|at| Some(processes.space(1)?.code_at(at)?.file?.0))
        };
        assert_eq!(with_meanwhile(mapped(1, 7)), [Some(7), Some(6), None]);
        assert_eq!(with_meanwhile(Change::Exec { pid: 1 }), [None; 3]);
    }

    /// The file at one address in pids 1 and 2.
    fn after(changes: impl IntoIterator<Item = Change>) -> [Option<u64>; 2] {
        let mut processes = Processes::default();
        changes.into_iter().for_each(|change| processes.apply(change));
        [1, 2].map(|pid| Some(processes.space(pid)?.code_at(0x1800)?.file?.0))
    }

    #[test]
    fn only_the_first_mapping_after_an_exec_is_the_executable() {
        let mut processes = Processes::default();
        [mapped(1, 0), Change::Exec { pid: 2 }, mapped(2, 0)]
            .into_iter()
            .for_each(|it| processes.apply(it));
        assert_eq!(
            [1, 2].map(|pid| processes.space(pid).unwrap().executable.as_deref()),
            [None, Some("x")]
        );
    }

    #[test]
    fn a_child_starts_with_its_parents_mappings_and_goes_its_own_way() {
        let fork = || Change::Fork { pid: 2, parent: 1 };
        assert_eq!(after([mapped(1, 7), fork()]), [Some(7), Some(7)]);
        assert_eq!(after([mapped(1, 7), fork(), mapped(1, 8)]), [Some(8), Some(7)]);
        assert_eq!(after([mapped(1, 7), fork(), Change::Exec { pid: 2 }]), [Some(7), None]);
    }

    #[test]
    fn a_reused_pid_keeps_nothing() {
        assert_eq!(after([mapped(2, 7), Change::Fork { pid: 2, parent: 9 }]), [None, None]);
    }

    #[test]
    fn nothing_is_believed_while_records_are_being_lost() {
        let changes = [mapped(1, 7), Change::Blind, mapped(1, 8), Change::Sighted, mapped(2, 9)];
        assert_eq!(after(changes), [None, Some(9)]);
    }
}
