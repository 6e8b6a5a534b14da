//! One version of one mapped file.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{AtFlags, FileType, Statx, StatxFlags, statx};
use serde::{Deserialize, Serialize};

use super::roots::{Root, locate};
use crate::profile::Unnamed;

#[derive(Debug)]
pub struct File {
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

/// Asks no file server, which might never answer. `None` for all but a regular file.
pub fn status(fd: impl AsFd) -> Option<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let status = statx(fd, "", flags, StatxFlags::BASIC_STATS).ok()?;
    (FileType::from_raw_mode(status.stx_mode.into()) == FileType::RegularFile).then_some(status)
}

impl Stamp {
    /// For a process that still runs the file: if it was only touched, its code is the same.
    pub fn is_same_size(self, other: Self) -> bool {
        (self.inode, self.size) == (other.inode, other.size)
    }

    pub fn of(fd: impl AsFd) -> Option<Self> {
        let status = status(fd)?;
        let modified = (status.stx_mtime.tv_sec, status.stx_mtime.tv_nsec);
        Some(Self { inode: status.stx_ino, size: status.stx_size, modified })
    }
}

/// Opens the file that `located` points at, unless it is a special one.
pub fn open_regular(located: BorrowedFd) -> io::Result<std::fs::File> {
    status(located).ok_or(io::ErrorKind::InvalidInput)?;
    std::fs::File::open(format!("/proc/self/fd/{}", located.as_raw_fd()))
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

/// Points at the file that a process has mapped at exactly this range, whatever its path now holds.
pub fn locate_mapped(
    task: impl std::fmt::Display,
    start: u64,
    end: u64,
) -> rustix::io::Result<OwnedFd> {
    let link = format!("/proc/{task}/map_files/{start:x}-{end:x}");
    locate(link)
}

impl File {
    /// A new descriptor that points at the file.
    pub fn locate(&self) -> Result<OwnedFd, Unnamed> {
        match self.handle.as_ref().map_err(|reason| *reason)? {
            Handle::Descriptor(fd) => fd.try_clone().ok(),
            Handle::Parked(memory) => {
                let start = memory.as_ptr() as u64;
                let by_path = || self.root.as_ref()?.locate(&self.path).ok();
                // Following `map_files` takes a privilege, even in one's own process.
                (locate_mapped("self", start, start + rustix::param::page_size() as u64).ok())
                    .or_else(|| by_path().filter(|fd| Stamp::of(fd) == Some(self.stamp)))
            }
        }
        .ok_or(Unnamed::FileGone)
    }

    pub(super) fn is_unchanged(&self) -> bool {
        let now = match &self.handle {
            Ok(Handle::Descriptor(fd)) => Stamp::of(fd),
            _ => self.locate().ok().and_then(Stamp::of),
        };
        now == Some(self.stamp)
    }
}
