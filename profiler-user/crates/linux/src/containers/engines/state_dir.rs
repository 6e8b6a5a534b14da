//! A folder in which a container engine may keep its state, and safe ways to read files from one.

use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::Statx;

use super::errors::{StateError, StateErrorCounts};
use crate::os::files::{
    RootDir, open_path, open_path_as_user, proc_fd_path, reopen_regular, stat_regular,
};

/// The root directory that a state folder's path is resolved in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FsRoot {
    /// The host's root, reached through pid 1. This differs from ours when bpfprof runs in a
    /// container that shares the host's pid namespace.
    Host,
    /// The root of bpfprof's own process.
    Own,
}

/// How far a state folder's contents are trusted. The variants go from least to most trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trust {
    /// The user with this uid can write to the folder. It may give names to container ids, but may
    /// claim only the cgroups in that user's own systemd slice.
    User(u32),
    /// The folder belongs to an engine that root runs.
    System,
    /// The folder was given to `--runtime-root`. It is read with the invoking user's own rights.
    CommandLine,
}

/// The limits on one scan of one state folder.
pub struct ScanLimits {
    pub file_bytes: u64,
    pub total_bytes: u64,
    pub dir_entries: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StateDir {
    pub trust: Trust,
    pub fs_root: FsRoot,
    pub path: PathBuf,
}

impl FsRoot {
    pub fn path(self) -> &'static Path {
        Path::new(if self == Self::Own { "/" } else { "/proc/1/root/" })
    }
}

impl Trust {
    pub fn limits(self) -> ScanLimits {
        match self {
            Self::User(_) => {
                ScanLimits { file_bytes: 2 << 20, total_bytes: 16 << 20, dir_entries: 2000 }
            }
            _ => ScanLimits { file_bytes: 16 << 20, total_bytes: 1 << 30, dir_entries: 50_000 },
        }
    }

    /// Whether a state file with this trust may say that `cgroup` belongs to one of its containers.
    pub fn may_claim_cgroup(self, cgroup: &str) -> bool {
        let Self::User(uid) = self else { return true };
        cgroup.starts_with(&format!("/user.slice/user-{uid}.slice/"))
    }
}

impl StateDir {
    /// Returns the folder's path as seen from our own root, for messages.
    pub fn display_path(&self) -> PathBuf {
        match self.fs_root {
            FsRoot::Own => self.path.clone(),
            FsRoot::Host => {
                self.fs_root.path().join(self.path.strip_prefix("/").unwrap_or(&self.path))
            }
        }
    }
}

/// Reads files under an [`FsRoot`], within the limits of a [`Trust`], and counts each failure in
/// `errors`. An absolute symlink is resolved in that same root.
pub struct StateReader<'a> {
    root: RootDir,
    pub trust: Trust,
    pub errors: &'a StateErrorCounts,
}

impl<'a> StateReader<'a> {
    pub fn open(fs_root: FsRoot, trust: Trust, errors: &'a StateErrorCounts) -> Option<Self> {
        Some(Self { root: RootDir(errors.check(open_path(fs_root.path()))?), trust, errors })
    }

    fn open_path(&self, path: &Path) -> Option<OwnedFd> {
        self.errors.check(match self.trust {
            Trust::CommandLine => open_path_as_user(path),
            _ => self.root.open_path(path),
        })
    }

    /// Returns the paths of a folder's entries, up to [`ScanLimits::dir_entries`] of them.
    pub fn list_dir(&self, folder: &Path) -> Vec<PathBuf> {
        let entries = (self.open_path(folder))
            .and_then(|path_fd| self.errors.check(std::fs::read_dir(proc_fd_path(&path_fd))));
        let entries = entries.into_iter().flatten().filter_map(|entry| self.errors.check(entry));
        let entries = entries.take(self.trust.limits().dir_entries);
        entries.map(|entry| folder.join(entry.file_name())).collect()
    }

    /// Returns an `O_PATH` descriptor for a regular file that is within the size limit. A user can
    /// plant a symlink to any file, so in a user's folder the file must also belong to that user.
    pub fn find_file(&self, path: &Path) -> Option<(OwnedFd, Statx)> {
        let path_fd = self.open_path(path)?;
        let error = match (stat_regular(&path_fd), self.trust) {
            (None, _) => StateError::Unreadable,
            (Some(stat), trust) if stat.stx_size > trust.limits().file_bytes => {
                StateError::TooLarge
            }
            (Some(stat), Trust::User(uid)) if stat.stx_uid != uid => StateError::WrongOwner,
            (Some(stat), _) => return Some((path_fd, stat)),
        };
        self.errors.count(error);
        None
    }

    /// Reads a file that [`Self::find_file`] returned. Invalid UTF-8 is replaced.
    pub fn read_text(&self, path_fd: &OwnedFd) -> Option<String> {
        let file = self.errors.check(reopen_regular(path_fd.as_fd()))?;
        let mut bytes = Vec::new();
        self.errors.check(file.take(self.trust.limits().file_bytes).read_to_end(&mut bytes))?;
        Some(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
    }
}
