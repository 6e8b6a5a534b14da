//! One file or stream to write an output to. bpfprof may be root in a folder where other users can
//! plant links.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use anyhow::{Context, Result, anyhow, ensure};
use bpfprof_linux::os::TemporaryFile;
use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, Stat, fstat, openat, readlinkat, renameat, statat,
};

use super::folder::{self, MAX_LINKS, is_ours};
use super::interruptible::Stream;

pub struct Destination {
    path: PathBuf,
    kind: DestinationKind,
}

enum DestinationKind {
    Stdout,
    /// A device or a pipe, which is written to and never replaced.
    Stream(File),
    File(FolderEntry),
}

/// A name in a folder that is held open, so that no later change to the path can redirect it.
struct FolderEntry {
    folder: OwnedFd,
    name: OsString,
}

#[derive(PartialEq)]
pub enum FileIdentity {
    Stdout,
    Existing { device: u64, inode: u64 },
    New { device: u64, folder: u64, name: OsString },
}

impl FileIdentity {
    /// Returns `None` if there is no such file, which then cannot clash with an output.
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
        let kind =
            if is_stdout { Ok(DestinationKind::Stdout) } else { DestinationKind::find(path) };
        let kind = kind.map_err(|error| {
            anyhow!("cannot write {}: {error}\n  name a file in a folder that exists and that you may write to", path.display())
        })?;
        Ok(Self { path: path.into(), kind })
    }

    pub fn is_stdout(&self) -> bool {
        matches!(self.kind, DestinationKind::Stdout)
    }

    /// Whether this is a pipe, a terminal or the like, whose reader can block our writes.
    pub fn is_stream(&self) -> bool {
        !matches!(self.kind, DestinationKind::File(_))
    }

    /// Identifies the file, so that two outputs to one file can be refused. It is `None` for a
    /// stream, which may take any number of outputs.
    pub fn identity(&self) -> Option<FileIdentity> {
        match &self.kind {
            DestinationKind::Stdout => Some(FileIdentity::Stdout),
            DestinationKind::Stream(_) => None,
            DestinationKind::File(entry) => {
                Some(match (entry.status(), fstat(&entry.folder).ok()?) {
                    (Some(file), _) => {
                        FileIdentity::Existing { device: file.st_dev, inode: file.st_ino }
                    }
                    (None, it) => FileIdentity::New {
                        device: it.st_dev,
                        folder: it.st_ino,
                        name: entry.name.clone(),
                    },
                })
            }
        }
    }

    pub fn keep_as_old(&self) -> io::Result<()> {
        match &self.kind {
            DestinationKind::File(entry) => entry.keep_as_old(),
            DestinationKind::Stdout | DestinationKind::Stream(_) => Ok(()),
        }
    }

    /// Writes a stored profile, which only its owner may read.
    pub fn store(&self, profile: &[u8]) -> Result<String> {
        self.stage(true, |out| Ok(out.write_all(profile)?))?.replace()
    }

    /// Lets `write` produce the output. A file is written under a temporary name until the result
    /// is committed.
    pub fn stage(
        &self,
        is_private: bool,
        write: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<StagedOutput<'_>> {
        let streamed = match &self.kind {
            DestinationKind::Stdout => write(&mut Stream::new(io::stdout().as_fd())),
            DestinationKind::Stream(file) => write(&mut Stream::new(file.as_fd())),
            DestinationKind::File(entry) => {
                let mut temporary = folder::new_file(&entry.folder, is_private)?;
                write(&mut temporary.file)?;
                return Ok(StagedOutput { path: &self.path, temporary: Some((entry, temporary)) });
            }
        };
        // A reader such as `head` may close the pipe early, which is not an error.
        let is_closed = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
        match streamed {
            Err(error) if !error.downcast_ref().is_some_and(is_closed) => Err(error),
            _ => Ok(StagedOutput { path: &self.path, temporary: None }),
        }
    }
}

impl DestinationKind {
    fn find(path: &Path) -> Result<Self> {
        let mut entry = FolderEntry::open(rustix::fs::CWD, path)?;
        for _ in 0..MAX_LINKS {
            let Some(status) = entry.status() else { return entry.into_file() };
            let kind = FileType::from_raw_mode(status.st_mode);
            // Links under /proc stand for open descriptors, such as those that the shell's
            // `>(command)` makes.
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
                    entry = FolderEntry::open(&entry.folder, Path::new(&target))?;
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

impl FolderEntry {
    fn open(base: impl AsFd, path: &Path) -> Result<Self> {
        let name =
            path.file_name().filter(|_| !path.as_os_str().as_encoded_bytes().ends_with(b"/"));
        let name = name.context("it is a folder")?.to_owned();
        ensure!(name.len() <= 255, io::Error::from(rustix::io::Errno::NAMETOOLONG));
        let folder =
            path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(Self { folder: openat(base, folder, flags, Mode::empty())?, name })
    }

    /// Returns `None` if nothing has this name yet.
    fn status(&self) -> Option<Stat> {
        statat(&self.folder, &self.name, AtFlags::SYMLINK_NOFOLLOW).ok()
    }

    /// Renames the file to `NAME.old`, if there is one.
    fn keep_as_old(&self) -> io::Result<()> {
        if self.status().is_some() {
            let mut old = self.name.clone();
            old.push(".old");
            renameat(&self.folder, &self.name, &self.folder, old)?;
        }
        Ok(())
    }

    fn into_file(self) -> Result<DestinationKind> {
        folder::try_writing(&self.folder)?;
        Ok(DestinationKind::File(self))
    }
}

/// An output that has been written in full. Each method that commits it returns the name that the
/// file got.
pub struct StagedOutput<'a> {
    path: &'a Path,
    temporary: Option<(&'a FolderEntry, TemporaryFile<'a>)>,
}

impl StagedOutput<'_> {
    pub fn replace(self) -> Result<String> {
        if let Some((entry, temporary)) = self.temporary {
            temporary.publish(&entry.name)?;
        }
        Ok(self.path.display().to_string())
    }

    pub fn replace_keeping_old(self) -> Result<String> {
        if let Some((entry, _)) = &self.temporary {
            entry.keep_as_old()?;
        }
        self.replace()
    }

    /// Commits the output without replacing anything. If the name is taken, the output becomes
    /// `new-NAME`.
    pub fn commit_without_replacing(mut self) -> Result<String> {
        let Some((entry, temporary)) =
            self.temporary.take_if(|pending| pending.0.status().is_some())
        else {
            return self.replace();
        };
        let beside = format!("new-{}", entry.name.display());
        temporary.publish(beside.as_ref())?;
        Ok(beside)
    }
}
