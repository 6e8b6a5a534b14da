//! Finds the very file behind a mapping, and holds on to it.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use bpfprof_profile::Unnamed;
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::file::{self, File, FileId, Handle, MappedAt, Stamp};
use super::held::{Held, State};
use super::identity::{changed_since, has_generation, is_file};
use super::roots::Roots;
use super::{Region, maps};
use crate::capture::{FileKey, Mapping};
use crate::os::files::{Root, locate};
use crate::os::limits;

const VDSO: &str = "[vdso]";
/// Shared memory, and the files through which .NET and Erlang map their JIT code twice.
const ANONYMOUS: [&str; 3] = ["/dev/zero", "/memfd:doublemapper", "/memfd:vmem"];
/// With more files than this, none is kept that is not in use.
const MAX_CACHED: usize = 16_384;
/// Half of the mappings that a process may have by default, so that our allocator never lacks one.
const MAX_PARKED: usize = 32_768;
/// For the workers' sockets, and the files that are on their way to them.
const RESERVED_DESCRIPTORS: u64 = 32;

type Found = Result<(OwnedFd, Option<Arc<Root>>), Unnamed>;

pub struct Files {
    all: FxHashMap<FileId, Held>,
    count: u64,
    /// The latest version of each file that was found. Holding it keeps its inode from reuse.
    found: FxHashMap<FileKey, FileId>,
    missing: FxHashMap<(FileKey, Unnamed), FileId>,
    roots: Roots,
    /// How many more files may each keep a descriptor.
    spare_descriptors: u64,
    parked: usize,
}

#[derive(Default)]
pub struct Released {
    pub gone: Vec<FileId>,
    /// Deleted files that could go too, if the address spaces that have them are out of date.
    pub maybe_unmapped: FxHashSet<FileId>,
}

impl Files {
    pub fn new() -> Self {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let in_use = std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count) as u64;
        let mut roots = Roots::default();
        roots.of(std::process::id());
        let spare_descriptors = limit.saturating_sub(in_use + RESERVED_DESCRIPTORS) / 3;
        let (all, found, missing) = Default::default();
        Self { all, count: 0, found, missing, roots, spare_descriptors, parked: 0 }
    }

    /// Lets go of the files that nothing uses: at once if they are deleted, and otherwise after a
    /// while, unless they are `in_profile`.
    pub fn release(&mut self, in_profile: impl Fn(FileId) -> bool) -> Released {
        let (now, mut released) = (Instant::now(), Released::default());
        let is_crowded = self.all.len() > MAX_CACHED;
        let goes = |id: &FileId, held: &mut Held| match held.check(now) {
            State::Needed => false,
            State::MaybeUnmapped => {
                released.maybe_unmapped.insert(*id);
                false
            }
            State::Cached => is_crowded,
            State::Expired => is_crowded || !in_profile(*id),
            State::Deleted => true,
        };
        for (id, held) in self.all.extract_if(goes) {
            match held.file.handle {
                Ok(Handle::Descriptor(_)) => self.spare_descriptors += 1,
                Ok(Handle::Parked(_)) => self.parked -= 1,
                Err(_) => {}
            }
            released.gone.push(id);
        }
        if !released.gone.is_empty() {
            self.found.retain(|_, id| self.all.contains_key(id));
            self.missing.retain(|_, id| self.all.contains_key(id));
        }
        released
    }

    pub fn is_deleted(&self, id: FileId) -> bool {
        self.all.get(&id).is_some_and(|held| held.is_deleted)
    }

    /// Whether a task really has a file where its address space says so.
    pub fn confirm_mapped(&mut self, id: FileId, tid: u32, region: &Region) -> bool {
        let mapped_at = MappedAt { tid, start: region.start, end: region.end };
        let held = self.all.get_mut(&id).filter(|_| mapped_at.exists());
        held.map(|held| held.mapped_at = mapped_at).is_some()
    }

    /// Remembers where a process's paths start, for the sake of short-lived ones that share it.
    pub fn enter_root_of(&mut self, tid: u32) -> Option<Arc<Root>> {
        self.roots.of(tid)
    }

    pub fn sweep(&mut self) {
        self.roots.sweep();
    }

    /// `mapped_at` is the time of the mapping's record, if it had one.
    pub fn region(&mut self, tid: u32, mapping: &Mapping, mapped_at: Option<u64>) -> Region {
        let &Mapping { start, end, file_offset, ref file, .. } = mapping;
        let place = MappedAt { tid, start, end };
        let id = if file.path == VDSO {
            Some(self.vdso(mapping, place))
        } else if file.inode == 0 || ANONYMOUS.iter().any(|path| file.path == *path) {
            None
        } else {
            Some(self.hold(place, mapping, mapped_at))
        };
        let file = id.and_then(|id| self.all.get_mut(&id)).map(|held| held.use_at(place));
        Region { start, end, file_offset, file, serial: 0 }
    }

    fn hold(&mut self, place: MappedAt, mapping: &Mapping, mapped_at: Option<u64>) -> FileId {
        if let Some(held) = self.found.get(&mapping.file).and_then(|id| self.all.get_mut(id))
            && is_of_generation(held, mapping.generation)
            && held.file.is_unchanged()
        {
            return held.file.id;
        }
        let found = self.find(place, mapping, mapped_at);
        self.add(mapping, found, place, mapped_at.is_some())
    }

    fn add(&mut self, mapping: &Mapping, found: Found, place: MappedAt, is_new: bool) -> FileId {
        let (id, key) = (FileId(self.count), &mapping.file);
        let with_handle = found.and_then(|(fd, root)| {
            let stamp = Stamp::of(&fd).unwrap_or_default();
            Ok((self.handle(fd)?, root, stamp))
        });
        let missing = |reason| File::missing(id, key.path.clone().into(), reason);
        let file = match with_handle {
            Ok((handle, root, stamp)) => {
                self.found.insert(key.clone(), id);
                File { handle: Ok(handle), root, stamp, ..missing(Unnamed::FileGone) }
            }
            Err(reason) => match *self.missing.entry((key.clone(), reason)).or_insert(id) {
                known if known != id => return known,
                _ => missing(reason),
            },
        };
        let mut held = Held::new(file, place, is_new);
        held.generation = Some(mapping.generation).filter(|generation| *generation != 0);
        self.all.insert(id, held);
        self.count += 1;
        id
    }

    fn handle(&mut self, fd: OwnedFd) -> Result<Handle, Unnamed> {
        if self.spare_descriptors > 0 {
            self.spare_descriptors -= 1;
            return Ok(Handle::Descriptor(fd));
        } else if self.parked >= MAX_PARKED {
            return Err(Unnamed::OpenFileLimit);
        }
        let memory = file::park(&fd).map_err(limits::reason_for)?;
        self.parked += 1;
        Ok(Handle::Parked(memory))
    }

    fn find(&mut self, place: MappedAt, mapping: &Mapping, mapped_at: Option<u64>) -> Found {
        let (key, own_root) = (&mapping.file, self.roots.of(place.tid));
        let mut reason = Unnamed::FileGone;
        let mut check = |located: rustix::io::Result<OwnedFd>| match located {
            // The process may have mapped something else there since, or the path may be another's.
            Ok(fd) => (is_file(&fd, key) && has_generation(&fd, mapping.generation)).then_some(fd),
            Err(Errno::ACCESS | Errno::PERM) => {
                reason = Unnamed::Denied;
                None
            }
            Err(error @ (Errno::MFILE | Errno::NFILE)) => {
                reason = limits::reason_for(error);
                None
            }
            Err(_) => None,
        };
        let executable = || locate(format!("/proc/{}/exe", place.tid));
        if let Some(fd) = check(place.locate()).or_else(|| check(executable())) {
            return Ok((fd, own_root));
        }
        for root in own_root.into_iter().chain(self.roots.all()) {
            if let Some(fd) = check(root.locate(Path::new(&key.path))) {
                // Nothing has held this inode since it was mapped, so it may be a new file's by now.
                let changed = mapped_at.is_some_and(|time| changed_since(&fd, time));
                return if changed { Err(Unnamed::FileChanged) } else { Ok((fd, Some(root))) };
            }
        }
        Err(reason)
    }

    /// Every 64-bit process has the same vDSO, so our own copy serves.
    fn vdso(&mut self, mapping: &Mapping, place: MappedAt) -> FileId {
        let is_64_bit = mapping.start >= 1 << 32;
        if let Some(id) = self.found.get(&mapping.file).filter(|_| is_64_bit) {
            return *id;
        }
        let copy = is_64_bit.then(own_vdso).flatten();
        self.add(mapping, copy.map(|fd| (fd, None)).ok_or(Unnamed::NoSymbols), place, false)
    }
}

/// A record may be about the file that had the inode before the one that is held.
fn is_of_generation(held: &mut Held, wanted: u32) -> bool {
    if wanted != 0
        && held.generation.is_none()
        && held.file.locate().is_ok_and(|fd| has_generation(&fd, wanted))
    {
        held.generation = Some(wanted);
    }
    wanted == 0 || held.generation == Some(wanted)
}

fn own_vdso() -> Option<OwnedFd> {
    let (_, mappings) = maps::read(std::process::id())?;
    let vdso = mappings.iter().find(|mapping| mapping.file.path == VDSO)?;
    // SAFETY: the kernel keeps the vDSO mapped and readable for the life of the process.
    let image = unsafe {
        std::slice::from_raw_parts(vdso.start as *const u8, (vdso.end - vdso.start) as usize)
    };
    let mut copy = std::fs::File::from(memfd_create("vdso", MemfdFlags::CLOEXEC).ok()?);
    copy.write_all(image).ok()?;
    Some(copy.into())
}
