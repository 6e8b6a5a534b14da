//! Each process's address space over time, and the files behind it, which are held open so that
//! they outlive their processes and their paths. Reads procfs, and imports `capture` and `target`.

mod file;
mod files;
mod identity;
mod maps;
mod roots;
mod runtime;
mod space;

use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};

pub use file::{File, Stamp, open_regular};
pub use files::Files;
pub use roots::{Root, locate};
pub use runtime::Runtime;
pub use space::{AddressSpace, Code, Region};

use crate::profile::Id;
use crate::target::procfs;

/// Something that happened to address spaces. These must be applied in the order of their times.
#[derive(Debug)]
pub enum Change {
    /// What procfs showed.
    Snapshot {
        pid: u32,
        space: AddressSpace,
    },
    /// `name` is the file's, and the first after an exec is the executable's.
    Mapped {
        pid: u32,
        region: Region,
        name: Rc<str>,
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
            | Self::Mapped { pid, .. }
            | Self::Exec { pid }
            | Self::Fork { pid, .. }
            | Self::Gone { pid } => Some(pid),
            Self::Blind | Self::Sighted => None,
        }
    }

    /// Reads a process's mappings now, and opens their files.
    pub fn snapshot(pid: u32, files: &mut Files) -> Option<Self> {
        let (tid, mappings) = maps::read(pid)?;
        files.enter_root_of(tid);
        let mut space = AddressSpace::default();
        space.executable = procfs::executable_name(tid).map(Rc::from);
        mappings.iter().for_each(|mapping| space.map(files.region(tid, mapping, None)));
        Some(Self::Snapshot { pid, space })
    }
}

#[derive(Default)]
pub struct Processes {
    /// A child shares its parent's until one of them changes.
    spaces: FxHashMap<u32, Rc<AddressSpace>>,
    /// The first file that these map is their executable.
    just_executed: FxHashSet<u32>,
    blind: bool,
    serial: u32,
}

impl Processes {
    pub fn space(&self, pid: u32) -> Option<&Rc<AddressSpace>> {
        self.spaces.get(&pid)
    }

    /// May repeat.
    pub fn files(&self) -> impl Iterator<Item = Id<File>> {
        self.spaces.values().flat_map(|space| space.regions().filter_map(|region| region.file))
    }

    /// A number that is later than every region's serial so far, and than its own last value.
    pub fn next_serial(&mut self) -> u32 {
        self.serial = self.serial.wrapping_add(1).max(1);
        self.serial
    }

    pub fn apply(&mut self, change: Change) {
        self.next_serial();
        let was_exec = change.pid().is_some_and(|pid| self.just_executed.remove(&pid));
        match change {
            Change::Blind => *self = Self { blind: true, serial: self.serial, ..Self::default() },
            Change::Sighted => self.blind = false,
            _ if self.blind => {}
            Change::Snapshot { pid, mut space } => {
                space.renumber(self.serial, self.spaces.get(&pid).map(|before| &**before));
                self.spaces.insert(pid, Rc::new(space));
            }
            Change::Mapped { pid, region, name } => {
                let space = Rc::make_mut(self.spaces.entry(pid).or_default());
                space.version = self.serial;
                if was_exec {
                    space.executable = Some(name);
                }
                space.map(Region { serial: self.serial, ..region });
            }
            Change::Exec { pid } => {
                self.spaces.remove(&pid);
                self.just_executed.insert(pid);
            }
            Change::Gone { pid } => drop(self.spaces.remove(&pid)),
            Change::Fork { pid, parent } => match self.spaces.get(&parent).cloned() {
                Some(space) => drop(self.spaces.insert(pid, space)),
                None => drop(self.spaces.remove(&pid)),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::Id;

    fn mapped(pid: u32, file: usize) -> Change {
        let region = Region {
            start: 0x1000,
            end: 0x2000,
            file_offset: 0,
            file: Some(Id::at(file)),
            serial: 0,
        };
        Change::Mapped { pid, region, name: "x".into() }
    }

    /// The file at one address in pids 1 and 2.
    fn after(changes: impl IntoIterator<Item = Change>) -> [Option<usize>; 2] {
        let mut processes = Processes::default();
        changes.into_iter().for_each(|change| processes.apply(change));
        [1, 2].map(|pid| Some(processes.space(pid)?.code_at(0x1800)?.file?.index()))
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
