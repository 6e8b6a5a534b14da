//! One place to write to. We may be root in a folder where others can plant links.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, Stat, fstat, openat, readlinkat, renameat, statat,
};

use super::folder::{self, MAX_LINKS, is_ours};
use super::interruptible::Stream;
use crate::os::TemporaryFile;

pub struct Destination {
    path: PathBuf,
    kind: Kind,
}

enum Kind {
    Stdout,
    /// A device or a pipe: written to, never replaced.
    Stream(File),
    File(Entry),
}

/// A name in a folder that is held open, so that no later change to the path can redirect it.
struct Entry {
    folder: OwnedFd,
    name: OsString,
}

#[derive(PartialEq)]
pub enum Identity {
    Stdout,
    Existing { device: u64, inode: u64 },
    New { device: u64, folder: u64, name: OsString },
}

impl Identity {
    pub fn of_file(path: &Path) -> Option<Self> {
        path.metadata().ok().map(|file| Self::Existing { device: file.dev(), inode: file.ino() })
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.path == Path::new("-") {
            f.write_str("standard output")
        } else {
            self.path.display().fmt(f)
        }
    }
}

impl Destination {
    pub fn check(path: &Path) -> Result<Self> {
        let is_stdout = ["-", "/dev/stdout"].iter().any(|name| path == Path::new(name));
        let kind = if is_stdout { Ok(Kind::Stdout) } else { Kind::find(path) };
        let kind = kind.map_err(|error| {
            anyhow!("cannot write {}: {error}\n  name a file in a folder that exists and that you may write to", path.display())
        })?;
        Ok(Self { path: path.into(), kind })
    }

    pub fn is_stdout(&self) -> bool {
        matches!(self.kind, Kind::Stdout)
    }

    /// Whether it is a pipe, a terminal or the like, whose reader can hold us up.
    pub fn is_stream(&self) -> bool {
        !matches!(self.kind, Kind::File(_))
    }

    /// `None` for what may take any number of outputs.
    pub fn identity(&self) -> Option<Identity> {
        match &self.kind {
            Kind::Stdout => Some(Identity::Stdout),
            Kind::Stream(_) => None,
            Kind::File(entry) => Some(match (entry.status(), fstat(&entry.folder).ok()?) {
                (Some(file), _) => Identity::Existing { device: file.st_dev, inode: file.st_ino },
                (None, it) => {
                    Identity::New { device: it.st_dev, folder: it.st_ino, name: entry.name.clone() }
                }
            }),
        }
    }

    /// Writes a stored profile, which only its owner may read.
    pub fn store(&self, profile: &[u8]) -> Result<String> {
        self.stage(true, |out| Ok(out.write_all(profile)?))?.replace()
    }

    /// Has `write` fill it. A file gets its name only afterwards.
    pub fn stage(
        &self,
        is_private: bool,
        write: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<Staged<'_>> {
        let streamed = match &self.kind {
            Kind::Stdout => write(&mut Stream::new(io::stdout().as_fd())),
            Kind::Stream(file) => write(&mut Stream::new(file.as_fd())),
            Kind::File(entry) => {
                let mut draft = folder::new_file(&entry.folder, is_private)?;
                write(&mut draft.file)?;
                return Ok(Staged { path: &self.path, draft: Some((entry, draft)) });
            }
        };
        // A reader such as `head` has had enough.
        let is_closed = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
        match streamed {
            Err(error) if !error.downcast_ref().is_some_and(is_closed) => Err(error),
            _ => Ok(Staged { path: &self.path, draft: None }),
        }
    }
}

impl Kind {
    fn find(path: &Path) -> Result<Self> {
        let mut entry = Entry::open(rustix::fs::CWD, path)?;
        for _ in 0..MAX_LINKS {
            let Some(status) = entry.status() else { return entry.into_file() };
            let kind = FileType::from_raw_mode(status.st_mode);
            // Links under /proc stand for open descriptors, as `>(command)` makes.
            let is_descriptor =
                rustix::fs::fstatfs(&entry.folder)?.f_type == rustix::fs::PROC_SUPER_MAGIC;
            if !is_descriptor && folder::is_shared(&entry.folder)? {
                ensure!(
                    kind != FileType::Symlink,
                    "it is a link, in a folder that others can write to"
                );
                ensure!(
                    is_ours(&status),
                    "it is someone else's, in a folder that others can write to"
                );
            }
            ensure!(kind != FileType::Directory, "it is a folder");
            match kind {
                FileType::RegularFile => return entry.into_file(),
                FileType::Symlink if !is_descriptor => {
                    let target = readlinkat(&entry.folder, &entry.name, Vec::new())?.into_bytes();
                    let target: OsString = std::os::unix::ffi::OsStringExt::from_vec(target);
                    entry = Entry::open(&entry.folder, Path::new(&target))?;
                }
                _ => {
                    let follow = if is_descriptor { OFlags::APPEND } else { OFlags::NOFOLLOW };
                    let flags = OFlags::WRONLY | OFlags::CLOEXEC | OFlags::NOCTTY | follow;
                    return Ok(Self::Stream(
                        openat(&entry.folder, &entry.name, flags, Mode::empty())?.into(),
                    ));
                }
            }
        }
        Err(rustix::io::Errno::LOOP.into())
    }
}

impl Entry {
    fn open(base: impl AsFd, path: &Path) -> Result<Self> {
        let name =
            path.file_name().filter(|_| !path.as_os_str().as_encoded_bytes().ends_with(b"/"));
        let name = name.context("it is a folder")?.to_owned();
        ensure!(name.len() <= 255, io::Error::from(rustix::io::Errno::NAMETOOLONG));
        let folder =
            path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(Self { folder: openat(base, folder, flags, Mode::empty())?, name })
    }

    fn status(&self) -> Option<Stat> {
        statat(&self.folder, &self.name, AtFlags::SYMLINK_NOFOLLOW).ok()
    }

    fn into_file(self) -> Result<Kind> {
        folder::try_writing(&self.folder)?;
        Ok(Kind::File(self))
    }
}

/// Output that has been written in full. Each way to finish it returns the name that it got.
pub struct Staged<'a> {
    path: &'a Path,
    draft: Option<(&'a Entry, TemporaryFile<'a>)>,
}

impl Staged<'_> {
    pub fn replace(self) -> Result<String> {
        if let Some((entry, draft)) = self.draft {
            draft.publish(&entry.name)?;
        }
        Ok(self.path.display().to_string())
    }

    pub fn replace_keeping_old(self) -> Result<String> {
        if let Some((entry, _)) = self.draft.as_ref().filter(|it| it.0.status().is_some()) {
            let mut old = entry.name.clone();
            old.push(".old");
            renameat(&entry.folder, &entry.name, &entry.folder, old)?;
        }
        self.replace()
    }

    /// Leaves a file that has the name already, and takes `new-NAME` instead.
    pub fn place_beside(mut self) -> Result<String> {
        let Some((entry, draft)) = self.draft.take_if(|it| it.0.status().is_some()) else {
            return self.replace();
        };
        let beside = format!("new-{}", entry.name.display());
        draft.publish(beside.as_ref())?;
        Ok(beside)
    }
}
