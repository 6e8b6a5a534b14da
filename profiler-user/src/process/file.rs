//! One version of one mapped file.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use bpfprof_profile::Unnamed;
use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::Statx;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::Runtime;
use crate::os::files::{Root, locate, open_regular, status};
use crate::os::{capabilities, limits};

/// No two files of a recording have the same one, however long it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId(pub u64);

#[derive(Debug)]
pub struct File {
    pub id: FileId,
    /// The managed runtime whose code this is.
    pub runtime: Option<Runtime>,
    /// As its process saw it.
    pub path: PathBuf,
    pub root: Option<Arc<Root>>,
    pub stamp: Stamp,
    pub(super) handle: Result<Handle, Unnamed>,
}

/// Changes when a file is rewritten in place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    inode: u64,
    size: u64,
    modified: (i64, u32),
}

impl Stamp {
    /// For a process that still runs the file: if it was only touched, its code is the same.
    pub fn is_same_size(self, other: Self) -> bool {
        (self.inode, self.size) == (other.inode, other.size)
    }

    pub fn of(fd: impl AsFd) -> Option<Self> {
        status(fd).as_ref().map(Self::from_status)
    }

    fn from_status(status: &Statx) -> Self {
        let modified = (status.stx_mtime.tv_sec, status.stx_mtime.tv_nsec);
        Self { inode: status.stx_ino, size: status.stx_size, modified }
    }
}

/// What keeps a file from vanishing.
#[derive(Debug)]
pub enum Handle {
    Descriptor(OwnedFd),
    /// A mapping of our own, which takes no descriptor. It is never read.
    Parked(MmapRaw),
}

/// Maps the first page of the file that `fd` points at.
pub fn park(fd: &OwnedFd) -> io::Result<MmapRaw> {
    MmapOptions::new().len(1).map_raw_read_only(&open_regular(fd.as_fd())?)
}

/// A place where a task has mapped a file.
#[derive(Clone, Copy, Debug)]
pub struct MappedAt {
    pub tid: u32,
    pub start: u64,
    pub end: u64,
}

impl MappedAt {
    fn link(self) -> String {
        format!("/proc/{}/map_files/{:x}-{:x}", self.tid, self.start, self.end)
    }

    /// Points at the file that is mapped at exactly this range, whatever its path now holds.
    pub fn locate(self) -> rustix::io::Result<OwnedFd> {
        locate(self.link())
    }

    /// Whether a file is still mapped at exactly this range.
    pub fn exists(self) -> bool {
        std::fs::read_link(self.link()).is_ok()
    }
}

impl File {
    /// One that could not be found, or that a test needs only the identity of.
    pub fn missing(id: FileId, path: PathBuf, reason: Unnamed) -> Self {
        let runtime = Runtime::of_path(&path);
        Self { id, runtime, path, root: None, stamp: Stamp::default(), handle: Err(reason) }
    }

    /// A new descriptor that points at the file.
    pub fn locate(&self) -> Result<OwnedFd, Unnamed> {
        match self.handle.as_ref().map_err(|reason| *reason)? {
            Handle::Descriptor(fd) => fd.try_clone().map_err(limits::reason_for),
            Handle::Parked(memory) => {
                let (start, _sampler) = (memory.as_ptr() as u64, capabilities::raise());
                let end = start + rustix::param::page_size() as u64;
                let by_path = || self.root.as_ref()?.locate(&self.path).ok();
                // Following `map_files` takes a privilege, even in one's own process.
                match (MappedAt { tid: std::process::id(), start, end }).locate() {
                    Ok(fd) => Ok(fd),
                    Err(error @ Errno::MFILE) => Err(limits::reason_for(error)),
                    Err(_) => by_path()
                        .filter(|fd| Stamp::of(fd) == Some(self.stamp))
                        .ok_or(Unnamed::FileGone),
                }
            }
        }
    }

    /// Opens it for reading, which can block for as long as its file system does.
    pub fn open(&self) -> Result<std::fs::File, Unnamed> {
        let _sampler = capabilities::raise();
        open_regular(self.locate()?.as_fd()).map_err(limits::reason_for)
    }

    pub fn status(&self) -> Option<Statx> {
        match &self.handle {
            Ok(Handle::Descriptor(fd)) => status(fd),
            _ => status(self.locate().ok()?),
        }
    }

    pub(super) fn is_unchanged(&self) -> bool {
        self.status().as_ref().map(Stamp::from_status) == Some(self.stamp)
    }

    /// Whether we hold it, and it has no name left. Our copy of the vDSO never had one.
    pub(super) fn is_deleted(&self) -> bool {
        self.handle.is_ok()
            && self.path.is_absolute()
            && self.status().is_none_or(|status| status.stx_nlink == 0)
    }
}
