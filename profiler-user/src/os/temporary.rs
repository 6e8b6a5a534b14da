//! A file that is being written. It has no name, so nothing is left of it if we are killed. On a file
//! system that cannot do that, it has a random one.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat, openat, renameat, unlinkat};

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
        // It gets its name through /proc, which `report` does not otherwise need.
        let unnamed = open(".", OFlags::TMPFILE)
            .ok()
            .filter(|_| std::path::Path::new("/proc/self/fd").exists());
        let has_name = unnamed.is_none();
        let file =
            unnamed.map_or_else(|| open(&random_name, OFlags::CREATE | OFlags::EXCL), Ok)?.into();
        Ok(Self { file, folder, random_name, has_name })
    }

    /// Takes the place of whatever has the name.
    pub fn publish(mut self, name: &OsStr) -> io::Result<()> {
        if !self.has_name {
            let own = format!("/proc/self/fd/{}", self.file.as_raw_fd());
            let link = |name: &OsStr| linkat(CWD, &own, self.folder, name, AtFlags::SYMLINK_FOLLOW);
            if link(name).is_ok() {
                return Ok(());
            }
            link(self.random_name.as_ref())?;
            self.has_name = true;
        }
        Ok(renameat(self.folder, &self.random_name, self.folder, name)?)
    }
}

impl Drop for TemporaryFile<'_> {
    fn drop(&mut self) {
        if self.has_name {
            let _ = unlinkat(self.folder, &self.random_name, AtFlags::empty());
        }
    }
}
