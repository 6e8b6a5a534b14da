//! A folder in which a runtime may keep its state, and how far that is trusted.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::Statx;

use crate::os::files::{self, locate, locate_as_user, open_regular, path_of, status};

/// The root folder that paths start from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Top {
    /// The host's, as seen from a container in its pid namespace.
    Host,
    Own,
}

/// The least trusted first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trust {
    /// This user can write it. It names only ids, and cgroups in that user's own slice.
    User(u32),
    System,
    /// It was given with `--runtime-root`, and is read with our user's own rights.
    Given,
}

/// For one reading of one root.
pub struct Limits {
    pub file_bytes: u64,
    pub all_bytes: u64,
    pub entries: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Root {
    pub trust: Trust,
    pub top: Top,
    pub folder: PathBuf,
}

impl Top {
    pub fn path(self) -> &'static Path {
        Path::new(if self == Self::Own { "/" } else { "/proc/1/root/" })
    }
}

impl Trust {
    pub fn limits(self) -> Limits {
        match self {
            Self::User(_) => Limits { file_bytes: 2 << 20, all_bytes: 16 << 20, entries: 2000 },
            _ => Limits { file_bytes: 16 << 20, all_bytes: 1 << 30, entries: 50_000 },
        }
    }

    pub fn may_name(self, cgroup: &str) -> bool {
        let Self::User(uid) = self else { return true };
        cgroup.starts_with(&format!("/user.slice/user-{uid}.slice/"))
    }
}

impl Root {
    /// As a person would name it.
    pub fn path(&self) -> PathBuf {
        match self.top {
            Top::Own => self.folder.clone(),
            Top::Host => {
                self.top.path().join(self.folder.strip_prefix("/").unwrap_or(&self.folder))
            }
        }
    }
}

/// Opens files under a top. An absolute link there leads to a path under the same top.
pub struct Tree {
    top: files::Root,
    pub trust: Trust,
}

impl Tree {
    pub fn open(top: Top, trust: Trust) -> Option<Self> {
        Some(Self { top: files::Root(locate(top.path()).ok()?), trust })
    }

    fn locate(&self, path: &Path) -> Option<OwnedFd> {
        if self.trust == Trust::Given {
            locate_as_user(path).ok()
        } else {
            self.top.locate(path).ok()
        }
    }

    /// At most as many as [`Limits::entries`].
    pub fn children(&self, folder: &Path) -> Vec<PathBuf> {
        let entries =
            self.locate(folder).and_then(|located| std::fs::read_dir(path_of(&located)).ok());
        let entries = entries.into_iter().flatten().flatten().take(self.trust.limits().entries);
        entries.map(|entry| folder.join(entry.file_name())).collect()
    }

    /// Points at a regular file within the limit of size. A user's link may lead anywhere, so in a
    /// user's folder only that user's own files count.
    pub fn file(&self, path: &Path) -> Option<(OwnedFd, Statx)> {
        let located = self.locate(path)?;
        let status = status(&located).filter(|it| it.stx_size <= self.trust.limits().file_bytes)?;
        let is_foreign = matches!(self.trust, Trust::User(uid) if uid != status.stx_uid);
        (!is_foreign).then_some((located, status))
    }

    pub fn read(&self, located: &OwnedFd) -> Option<String> {
        let (file, mut bytes): (File, _) = (open_regular(located.as_fd()).ok()?, Vec::new());
        file.take(self.trust.limits().file_bytes).read_to_end(&mut bytes).ok()?;
        Some(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
    }
}
