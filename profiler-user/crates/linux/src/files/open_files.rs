//! The table of held files, and the search for the file behind a new mapping.

use std::ffi::OsStr;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use bpfprof_pipeline::{FileId, FileKey, Mapping};
use bpfprof_profile::Unnamed;
use bpfprof_runtimes::RuntimeId;
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::Region;
use super::file::{self, FileVersion, Handle, HeldFile, MappingSite};
use super::identity::{changed_since, has_generation, is_file};
use super::retention::{CacheEntry, Retention};
use super::roots::Roots;
use crate::os::files::{RootDir, open_path};
use crate::os::limits;
use crate::procfs::maps;

pub const VDSO: &str = "[vdso]";
/// The path that the kernel shows for shared anonymous memory.
const SHARED_MEMORY: &str = "/dev/zero";
/// When more files than this are held, each is closed as soon as it is unused.
const MAX_CACHED: usize = 16_384;
/// At most this many files are held by a mapping. It is half of the mappings that a process may have
/// by default, so that our allocator never lacks one.
const MAX_MAPPED: usize = 32_768;
/// This many descriptors are kept free for the workers' sockets and for the files sent to them.
const RESERVED_DESCRIPTORS: u64 = 32;

type Found = Result<(OwnedFd, Option<Arc<RootDir>>), Unnamed>;

pub struct OpenFiles {
    all: FxHashMap<FileId, CacheEntry>,
    count: u64,
    /// The latest version of each file that was found. Holding it keeps its inode from reuse.
    found: FxHashMap<FileKey, FileId>,
    missing: FxHashMap<(FileKey, Unnamed), FileId>,
    roots: Roots,
    /// How many more files may each keep a descriptor.
    spare_descriptors: u64,
    held_by_mapping: usize,
}

#[derive(Default)]
pub struct Released {
    pub closed: Vec<FileId>,
    /// The deleted files that could be closed too, if the address spaces that have them turn out to
    /// be out of date.
    pub maybe_unmapped: FxHashSet<FileId>,
}

impl OpenFiles {
    pub fn new() -> Self {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let in_use = std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count) as u64;
        let mut roots = Roots::default();
        roots.of(std::process::id());
        let spare_descriptors = limit.saturating_sub(in_use + RESERVED_DESCRIPTORS) / 3;
        let (all, found, missing) = Default::default();
        Self { all, count: 0, found, missing, roots, spare_descriptors, held_by_mapping: 0 }
    }

    /// Closes the files that nothing uses. A file is closed as soon as a check finds it deleted, and any other
    /// after a while, unless the present interval has a location in it.
    pub fn release(&mut self, in_profile: impl Fn(FileId) -> bool) -> Released {
        let (now, mut released) = (Instant::now(), Released::default());
        let is_crowded = self.all.len() > MAX_CACHED;
        let should_close = |id: &FileId, entry: &mut CacheEntry| match entry.check(now) {
            Retention::Needed => false,
            Retention::MaybeUnmapped => {
                released.maybe_unmapped.insert(*id);
                false
            }
            Retention::Cached => is_crowded,
            Retention::Expired => is_crowded || !in_profile(*id),
            Retention::Deleted => true,
        };
        for (id, entry) in self.all.extract_if(should_close) {
            match entry.file.handle {
                Ok(Handle::Descriptor(_)) => self.spare_descriptors += 1,
                Ok(Handle::Mapped(_)) => self.held_by_mapping -= 1,
                Err(_) => {}
            }
            released.closed.push(id);
        }
        if !released.closed.is_empty() {
            self.found.retain(|_, id| self.all.contains_key(id));
            self.missing.retain(|_, id| self.all.contains_key(id));
        }
        released
    }

    pub fn is_deleted(&self, id: FileId) -> bool {
        self.all.get(&id).is_some_and(|entry| entry.is_deleted)
    }

    /// Whether a task really has a file where its address space says so.
    pub fn confirm_mapped(&mut self, id: FileId, tid: u32, region: &Region) -> bool {
        let site = MappingSite { tid, start: region.start, end: region.end };
        let entry = self.all.get_mut(&id).filter(|_| site.exists());
        entry.map(|entry| entry.site = site).is_some()
    }

    /// Returns a process's root folder, and remembers it. The files of a short-lived process can then
    /// be found after it has exited, through another process that shares its root.
    pub fn root_of(&mut self, tid: u32) -> Option<Arc<RootDir>> {
        self.roots.of(tid)
    }

    pub fn evict_roots(&mut self) {
        self.roots.evict_exited();
    }

    /// Implements [`bpfprof_pipeline::Host::open_mapping`].
    pub fn open(
        &mut self,
        tid: u32,
        mapping: &Mapping,
        mapped_at: Option<u64>,
    ) -> Option<Arc<HeldFile>> {
        let (site, path) =
            (MappingSite { tid, start: mapping.start, end: mapping.end }, &mapping.file.path);
        let id = if path == VDSO {
            self.vdso(mapping, site)
        } else if mapping.file.inode == 0 || is_anonymous(path) {
            return None;
        } else {
            self.hold(site, mapping, mapped_at)
        };
        self.all.get_mut(&id).map(|entry| entry.use_at(site))
    }

    fn hold(&mut self, site: MappingSite, mapping: &Mapping, mapped_at: Option<u64>) -> FileId {
        if let Some(entry) = self.found.get(&mapping.file).and_then(|id| self.all.get_mut(id))
            && is_of_generation(entry, mapping.generation)
            && entry.file.is_unchanged()
        {
            return entry.file.id;
        }
        let found = self.find(site, mapping, mapped_at);
        self.add(mapping, found, site, mapped_at.is_some())
    }

    fn add(&mut self, mapping: &Mapping, found: Found, site: MappingSite, is_new: bool) -> FileId {
        let (id, key) = (FileId(self.count), &mapping.file);
        let with_handle = found.and_then(|(fd, root)| {
            let version = FileVersion::of(&fd).unwrap_or_default();
            Ok((self.handle(fd)?, root, version))
        });
        let missing = |reason| HeldFile::missing(id, key.path.clone().into(), reason);
        let file = match with_handle {
            Ok((handle, root, version)) => {
                self.found.insert(key.clone(), id);
                HeldFile { handle: Ok(handle), root, version, ..missing(Unnamed::FileGone) }
            }
            Err(reason) => match *self.missing.entry((key.clone(), reason)).or_insert(id) {
                known if known != id => return known,
                _ => missing(reason),
            },
        };
        let mut entry = CacheEntry::new(file, site, is_new);
        entry.generation = Some(mapping.generation).filter(|generation| *generation != 0);
        self.all.insert(id, entry);
        self.count += 1;
        id
    }

    fn handle(&mut self, fd: OwnedFd) -> Result<Handle, Unnamed> {
        if self.spare_descriptors > 0 {
            self.spare_descriptors -= 1;
            return Ok(Handle::Descriptor(fd));
        } else if self.held_by_mapping >= MAX_MAPPED {
            return Err(Unnamed::OpenFileLimit);
        }
        let memory = file::map_first_page(&fd).map_err(limits::reason_for_open_error)?;
        self.held_by_mapping += 1;
        Ok(Handle::Mapped(memory))
    }

    fn find(&mut self, site: MappingSite, mapping: &Mapping, mapped_at: Option<u64>) -> Found {
        let (key, own_root) = (&mapping.file, self.roots.of(site.tid));
        let mut reason = Unnamed::FileGone;
        let mut check = |located: rustix::io::Result<OwnedFd>| match located {
            // The process may have mapped something else there since, or the path may be another's.
            Ok(fd) => (is_file(&fd, key) && has_generation(&fd, mapping.generation)).then_some(fd),
            Err(Errno::ACCESS | Errno::PERM) => {
                reason = Unnamed::Denied;
                None
            }
            Err(error @ (Errno::MFILE | Errno::NFILE)) => {
                reason = limits::reason_for_open_error(error);
                None
            }
            Err(_) => None,
        };
        let executable = || open_path(format!("/proc/{}/exe", site.tid));
        if let Some(fd) = check(site.path_fd()).or_else(|| check(executable())) {
            return Ok((fd, own_root));
        }
        for root in own_root.into_iter().chain(self.roots.all()) {
            if let Some(fd) = check(root.open_path(Path::new(&key.path))) {
                // Nothing has held this inode since it was mapped, so it may be a new file's by now.
                let changed = mapped_at.is_some_and(|time| changed_since(&fd, time));
                return if changed { Err(Unnamed::FileChanged) } else { Ok((fd, Some(root))) };
            }
        }
        Err(reason)
    }

    /// Every 64-bit process has the same vDSO, so our own copy serves.
    fn vdso(&mut self, mapping: &Mapping, site: MappingSite) -> FileId {
        let is_64_bit = mapping.start >= 1 << 32;
        if let Some(id) = self.found.get(&mapping.file).filter(|_| is_64_bit) {
            return *id;
        }
        let copy = is_64_bit.then(own_vdso).flatten();
        self.add(mapping, copy.map(|fd| (fd, None)).ok_or(Unnamed::NoSymbols), site, false)
    }
}

/// Whether the kernel shows this path for memory that no real file is behind.
pub fn is_anonymous(path: &OsStr) -> bool {
    let is_jit_memory =
        |runtime: RuntimeId| runtime.jit_memory_file().is_some_and(|name| path == name);
    path == SHARED_MEMORY || RuntimeId::all().any(is_jit_memory)
}

/// Whether a held file has the inode generation that a record gives. The record may be about an
/// earlier file with the same inode number.
fn is_of_generation(entry: &mut CacheEntry, wanted: u32) -> bool {
    if wanted != 0
        && entry.generation.is_none()
        && entry.file.path_fd().is_ok_and(|fd| has_generation(&fd, wanted))
    {
        entry.generation = Some(wanted);
    }
    wanted == 0 || entry.generation == Some(wanted)
}

/// Copies our own vDSO into a memory file. If that fails, frames in the vDSO are unsymbolized.
pub fn own_vdso() -> Option<OwnedFd> {
    let mappings = maps::scan(std::process::id())?.0.mappings;
    let vdso = mappings.iter().find(|mapping| mapping.file.path == VDSO)?;
    // SAFETY: the kernel keeps the vDSO mapped and readable for the life of the process.
    let image = unsafe {
        std::slice::from_raw_parts(vdso.start as *const u8, (vdso.end - vdso.start) as usize)
    };
    let mut copy = std::fs::File::from(memfd_create("vdso", MemfdFlags::CLOEXEC).ok()?);
    copy.write_all(image).ok()?;
    Some(copy.into())
}
