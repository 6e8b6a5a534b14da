//! Finds the very file behind a mapping, and holds on to it.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::file::{self, File, Handle, Stamp};
use super::identity::{changed_since, has_generation, is_file};
use super::roots::{Root, Roots, locate};
use super::{Region, maps};
use crate::capture::{FileKey, Mapping};
use crate::profile::{Id, Unnamed};

/// A program that is run again and again is then read once.
const KEPT_UNUSED: Duration = Duration::from_secs(20);
const VDSO: &str = "[vdso]";
/// Shared memory, and the files through which .NET and Erlang map their JIT code twice.
const ANONYMOUS: [&str; 3] = ["/dev/zero", "/memfd:doublemapper", "/memfd:vmem"];

pub struct Files {
    /// Each with when it was last known to be mapped.
    all: FxHashMap<Id<File>, (Arc<File>, Instant)>,
    count: usize,
    /// Stands for any that has been let go.
    gone: Arc<File>,
    /// The latest version of each file that was found. Holding it keeps its inode from reuse.
    found: FxHashMap<FileKey, Id<File>>,
    /// The inode generation of each found file, where a record gave it.
    generations: FxHashMap<Id<File>, u32>,
    missing: FxHashMap<(FileKey, Unnamed), Id<File>>,
    roots: Roots,
    /// How many more files may each keep a descriptor.
    spare_descriptors: u64,
}

impl Files {
    pub fn new() -> Self {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let in_use = std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count) as u64;
        let mut roots = Roots::default();
        roots.of(std::process::id());
        let spare_descriptors = limit.saturating_sub(in_use) / 3;
        Self {
            all: <_>::default(),
            count: 0,
            gone: Arc::new(File {
                path: "[unknown]".into(),
                root: None,
                stamp: Stamp::default(),
                handle: Err(Unnamed::FileGone),
            }),
            found: <_>::default(),
            generations: <_>::default(),
            missing: <_>::default(),
            roots,
            spare_descriptors,
        }
    }

    pub fn get(&self, id: Id<File>) -> &Arc<File> {
        self.all.get(&id).map_or(&self.gone, |(file, _)| file)
    }

    /// Lets go of the files that have not been `in_use` for a while, and returns which they were.
    pub fn release(&mut self, in_use: impl Iterator<Item = Id<File>>) -> Vec<Id<File>> {
        in_use.for_each(|id| self.touch(id));
        let unused =
            Vec::from_iter(self.all.extract_if(|_, (_, used)| used.elapsed() > KEPT_UNUSED));
        let descriptors =
            unused.iter().filter(|(_, (file, _))| matches!(file.handle, Ok(Handle::Descriptor(_))));
        self.spare_descriptors += descriptors.count() as u64;
        self.found.retain(|_, id| self.all.contains_key(id));
        self.missing.retain(|_, id| self.all.contains_key(id));
        self.generations.retain(|id, _| self.all.contains_key(id));
        unused.into_iter().map(|(id, _)| id).collect()
    }

    fn touch(&mut self, id: Id<File>) {
        self.all.entry(id).and_modify(|(_, used)| *used = Instant::now());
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
        let file = if file.path == VDSO {
            Some(self.vdso(mapping))
        } else if file.inode == 0 || ANONYMOUS.iter().any(|path| file.path == *path) {
            None
        } else {
            Some(self.hold(tid, mapping, mapped_at))
        };
        file.into_iter().for_each(|id| self.touch(id));
        Region { start, end, file_offset, file, serial: 0 }
    }

    fn hold(&mut self, tid: u32, mapping: &Mapping, mapped_at: Option<u64>) -> Id<File> {
        let key = &mapping.file;
        if let Some(&id) = self.found.get(key)
            && self.is_of_generation(id, mapping.generation)
            && self.get(id).is_unchanged()
        {
            return id;
        }
        let found = self.find(tid, mapping, mapped_at);
        let is_known = found.is_ok() && mapping.generation != 0;
        let id = self.add(key, found);
        self.generations.extend(is_known.then_some((id, mapping.generation)));
        id
    }

    /// A record may be about the file that had the inode before the one that is held.
    fn is_of_generation(&mut self, id: Id<File>, wanted: u32) -> bool {
        if wanted != 0
            && !self.generations.contains_key(&id)
            && self.get(id).locate().is_ok_and(|fd| has_generation(&fd, wanted))
        {
            self.generations.insert(id, wanted);
        }
        wanted == 0 || self.generations.get(&id) == Some(&wanted)
    }

    fn add(
        &mut self,
        key: &FileKey,
        found: Result<(OwnedFd, Option<Arc<Root>>), Unnamed>,
    ) -> Id<File> {
        let id = Id::at(self.count);
        let (handle, root, stamp) = match found {
            Ok((fd, root)) => {
                self.found.insert(key.clone(), id);
                let stamp = Stamp::of(&fd).unwrap_or_default();
                (self.handle(fd), root, stamp)
            }
            Err(reason) => match *self.missing.entry((key.clone(), reason)).or_insert(id) {
                known if known != id => return known,
                _ => (Err(reason), None, Stamp::default()),
            },
        };
        self.all.insert(
            id,
            (Arc::new(File { path: key.path.clone().into(), root, stamp, handle }), Instant::now()),
        );
        self.count += 1;
        id
    }

    fn handle(&mut self, fd: OwnedFd) -> Result<Handle, Unnamed> {
        if self.spare_descriptors == 0 {
            return file::park(&fd).map(Handle::Parked).map_err(|_| Unnamed::FileUnreadable);
        }
        self.spare_descriptors -= 1;
        Ok(Handle::Descriptor(fd))
    }

    fn find(
        &mut self,
        tid: u32,
        mapping: &Mapping,
        mapped_at: Option<u64>,
    ) -> Result<(OwnedFd, Option<Arc<Root>>), Unnamed> {
        let (key, own_root) = (&mapping.file, self.roots.of(tid));
        let mut reason = Unnamed::FileGone;
        let mut check = |located: rustix::io::Result<OwnedFd>| match located {
            // The process may have mapped something else there since, or the path may be another's.
            Ok(fd) => (is_file(&fd, key) && has_generation(&fd, mapping.generation)).then_some(fd),
            Err(Errno::ACCESS | Errno::PERM) => {
                reason = Unnamed::Denied;
                None
            }
            Err(_) => None,
        };
        let executable = || locate(format!("/proc/{tid}/exe"));
        if let Some(fd) = check(file::locate_mapped(tid, mapping.start, mapping.end))
            .or_else(|| check(executable()))
        {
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
    fn vdso(&mut self, mapping: &Mapping) -> Id<File> {
        if mapping.start < 1 << 32 {
            return self.add(&mapping.file, Err(Unnamed::NoSymbols));
        }
        match self.found.get(&mapping.file) {
            Some(id) => *id,
            None => {
                self.add(&mapping.file, own_vdso().map(|fd| (fd, None)).ok_or(Unnamed::NoSymbols))
            }
        }
    }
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
