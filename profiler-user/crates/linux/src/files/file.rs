//! One version of one mapped file.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use bpfprof_pipeline::{FileId, MappedFile, RuntimeLabel};
use bpfprof_profile::Unnamed;
use bpfprof_runtimes::RuntimeId;
use bpfprof_runtimes::inspect::Inspection;
use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::Statx;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::os::files::{RootDir, open_path, reopen_regular, stat_regular};
use crate::os::{capabilities, limits};

#[derive(Debug)]
pub struct HeldFile {
    pub id: FileId,
    pub(super) runtime: Option<RuntimeId>,
    /// Once the unwinder has looked into the file, the runtime that it found, if any.
    pub inspection: OnceLock<Option<Inspection>>,
    /// Whether the last inspection found that the runtime's frames cannot be walked.
    pub is_unsupported: AtomicBool,
    /// The path as the process that mapped the file saw it, within `root`.
    pub path: PathBuf,
    pub root: Option<Arc<RootDir>>,
    pub version: FileVersion,
    /// The error is the reason why the file could not be found.
    pub(super) handle: Result<Handle, Unnamed>,
}

impl MappedFile for HeldFile {
    fn id(&self) -> FileId {
        self.id
    }

    fn path(&self) -> &Path {
        &self.path
    }

    fn runtime(&self) -> Option<RuntimeId> {
        self.runtime
    }

    fn runtime_label(&self) -> Option<RuntimeLabel> {
        match self.inspection.get() {
            Some(Some(found)) => Some(RuntimeLabel {
                runtime: found.runtime,
                version: Some(found.version.as_str().into()),
                is_unsupported: self.is_unsupported.load(Ordering::Relaxed),
            }),
            Some(None) => self.runtime.filter(|named| named.walker().is_none()).map(Into::into),
            None => self.runtime.map(Into::into),
        }
    }
}

/// The parts of a file's status that change when it is rewritten in place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FileVersion {
    inode: u64,
    size: u64,
    modified: (i64, u32),
}

impl FileVersion {
    /// Whether the file may only have been touched, so that a process that still runs it has the
    /// same code.
    pub fn is_same_size(self, other: Self) -> bool {
        (self.inode, self.size) == (other.inode, other.size)
    }

    pub fn of(fd: impl AsFd) -> Option<Self> {
        stat_regular(fd).as_ref().map(Self::from_status)
    }

    fn from_status(status: &Statx) -> Self {
        let modified = (status.stx_mtime.tv_sec, status.stx_mtime.tv_nsec);
        Self { inode: status.stx_ino, size: status.stx_size, modified }
    }
}

/// What keeps a file readable after it has been deleted.
#[derive(Debug)]
pub enum Handle {
    Descriptor(OwnedFd),
    /// A mapping of our own, which is used when descriptors run short. It is never read.
    Mapped(MmapRaw),
}

/// Maps the first page of the file that `fd` points at.
pub fn map_first_page(fd: &OwnedFd) -> io::Result<MmapRaw> {
    MmapOptions::new().len(1).map_raw_read_only(&reopen_regular(fd.as_fd())?)
}

/// The addresses at which a task has mapped a file.
#[derive(Clone, Copy, Debug)]
pub struct MappingSite {
    pub tid: u32,
    pub start: u64,
    pub end: u64,
}

impl MappingSite {
    fn link(self) -> String {
        format!("/proc/{}/map_files/{:x}-{:x}", self.tid, self.start, self.end)
    }

    /// Returns an `O_PATH` descriptor of the file that is mapped at exactly this range, whatever its
    /// path now leads to.
    pub fn path_fd(self) -> rustix::io::Result<OwnedFd> {
        open_path(self.link())
    }

    /// Whether a file is still mapped at exactly this range.
    pub fn exists(self) -> bool {
        std::fs::read_link(self.link()).is_ok()
    }
}

impl HeldFile {
    /// Stands for a file that could not be found. Its frames are unsymbolized for `reason`.
    pub fn missing(id: FileId, path: PathBuf, reason: Unnamed) -> Self {
        let runtime = RuntimeId::of_file(&path);
        let (inspection, is_unsupported, version) = Default::default();
        Self {
            id,
            runtime,
            inspection,
            is_unsupported,
            path,
            root: None,
            version,
            handle: Err(reason),
        }
    }

    /// Holds a file that no known mapping has led to, and that the pipeline never sees.
    pub fn opened(file: std::fs::File, path: PathBuf) -> Option<Self> {
        let (version, missing) =
            (FileVersion::of(&file)?, Self::missing(FileId(u64::MAX), path, Unnamed::FileGone));
        Some(Self { version, handle: Ok(Handle::Descriptor(file.into())), ..missing })
    }

    /// Gives such a file an id, so that the pipeline may see it, and the root in which its debug files are.
    pub fn known_as(self, id: FileId, root: Arc<RootDir>) -> Self {
        Self { id, root: Some(root), ..self }
    }

    pub fn is_missing(&self) -> bool {
        self.handle.is_err()
    }

    /// Whether the file is known to hold no runtime whose frames the BPF program walks.
    pub fn holds_no_runtime(&self) -> bool {
        self.is_missing() || matches!(self.inspection.get(), Some(None))
    }

    /// Whether the file holds a runtime whose frames are walked, or has not been looked into yet.
    pub fn may_be_walked(&self) -> bool {
        !self.holds_no_runtime() && !self.is_unsupported.load(Ordering::Relaxed)
    }

    /// Returns a new `O_PATH` descriptor of the file. The error is counted in the summary.
    pub fn path_fd(&self) -> Result<OwnedFd, Unnamed> {
        match self.handle.as_ref().map_err(|reason| *reason)? {
            Handle::Descriptor(fd) => fd.try_clone().map_err(limits::reason_for_open_error),
            Handle::Mapped(memory) => {
                let (start, _raised) = (memory.as_ptr() as u64, capabilities::raise());
                let end = start + rustix::param::page_size() as u64;
                let by_path = || self.root.as_ref()?.open_path(&self.path).ok();
                // Following `map_files` takes a privilege, even in one's own process.
                match (MappingSite { tid: std::process::id(), start, end }).path_fd() {
                    Ok(fd) => Ok(fd),
                    Err(error @ Errno::MFILE) => Err(limits::reason_for_open_error(error)),
                    Err(_) => by_path()
                        .filter(|fd| FileVersion::of(fd) == Some(self.version))
                        .ok_or(Unnamed::FileGone),
                }
            }
        }
    }

    /// Opens the file for reading, which can block for as long as its file system does.
    pub fn open(&self) -> Result<std::fs::File, Unnamed> {
        let _raised = capabilities::raise();
        reopen_regular(self.path_fd()?.as_fd()).map_err(limits::reason_for_open_error)
    }

    /// Returns `None` if the file can no longer be reached, and callers treat that as a change.
    pub fn status(&self) -> Option<Statx> {
        match &self.handle {
            Ok(Handle::Descriptor(fd)) => stat_regular(fd),
            _ => stat_regular(self.path_fd().ok()?),
        }
    }

    pub(super) fn is_unchanged(&self) -> bool {
        self.status().as_ref().map(FileVersion::from_status) == Some(self.version)
    }

    /// Whether we hold the file and it has no links left. Our copy of the vDSO, which never had any,
    /// does not count.
    pub(super) fn is_deleted(&self) -> bool {
        self.handle.is_ok()
            && self.path.is_absolute()
            && self.status().is_none_or(|status| status.stx_nlink == 0)
    }
}
