//! Writes a file atomically. The file is created with `O_TMPFILE` and has no name until it is
//! complete, so nothing is left behind if bpfprof is killed. On a file system without `O_TMPFILE`,
//! it has a random name until then.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat, openat, renameat, unlinkat};

use super::files::proc_fd_path;

pub struct TemporaryFile<'a> {
    pub file: File,
    folder: &'a OwnedFd,
    random_name: String,
    has_name: bool,
}

impl<'a> TemporaryFile<'a> {
    pub fn create(folder: &'a OwnedFd, mode: u32) -> io::Result<Self> {
        let mut random = [0; 8];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::INSECURE)?;
        let random_name = format!(".bpfprof-{}", hex::encode(random));
        let open = |name: &str, how| {
            openat(folder, name, how | OFlags::WRONLY | OFlags::CLOEXEC, Mode::from_raw_mode(mode))
        };
        // An `O_TMPFILE` file is linked through /proc, which need not be mounted for `report`.
        let (file, has_name) = match open(".", OFlags::TMPFILE) {
            Ok(unnamed) if std::path::Path::new("/proc/self/fd").exists() => (unnamed, false),
            _ => (open(&random_name, OFlags::CREATE | OFlags::EXCL)?, true),
        };
        Ok(Self { file: file.into(), folder, random_name, has_name })
    }

    /// Gives the file its final name, atomically replacing any entry that has that name.
    pub fn publish(mut self, name: &OsStr) -> io::Result<()> {
        if !self.has_name {
            let source = proc_fd_path(&self.file);
            let link =
                |name: &OsStr| linkat(CWD, &source, self.folder, name, AtFlags::SYMLINK_FOLLOW);
            if link(name).is_ok() {
                return Ok(());
            }
            // `linkat` cannot replace an entry, so the file is linked under the random name and
            // then renamed.
            link(self.random_name.as_ref())?;
            self.has_name = true;
        }
        Ok(renameat(self.folder, &self.random_name, self.folder, name)?)
    }
}

impl Drop for TemporaryFile<'_> {
    fn drop(&mut self) {
        if self.has_name {
            // The unlink fails harmlessly if `publish` has already renamed the file.
            let _ = unlinkat(self.folder, &self.random_name, AtFlags::empty());
        }
    }
}
