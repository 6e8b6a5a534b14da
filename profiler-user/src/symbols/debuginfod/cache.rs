//! The cache of debug files that we share with elfutils' client.

use std::fs::File;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;

use crate::os::TemporaryFile;
use crate::os::files::locate_as_user;

const FILE_NAME: &str = "debuginfo";
/// A file that no server had is not asked for again this soon, as with elfutils' client.
pub const MISS_LASTS: Duration = Duration::from_secs(600);

pub struct Cache(pub PathBuf);

impl Cache {
    pub fn from_environment() -> Option<Self> {
        let folder = |name| std::env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
        let caches =
            folder("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        folder("DEBUGINFOD_CACHE_PATH")
            .or_else(|| Some(caches?.join("debuginfod_client")))
            .map(Self)
    }

    /// A miss is an empty file.
    pub fn has_recent_miss(&self, build_id: &str) -> bool {
        self.0.join(build_id).join(FILE_NAME).metadata().is_ok_and(|file| {
            let age = file.modified().ok().and_then(|time| time.elapsed().ok());
            file.len() == 0 && age.is_some_and(|age| age < MISS_LASTS)
        })
    }

    /// Makes the file whole, or not at all.
    pub fn store(&self, build_id: &str, fill: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
        let (_owner, folder) = (AsOwner::of(&self.0), self.0.join(build_id));
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let folder = locate_as_user(folder)?;
        let mut temporary = TemporaryFile::create(&folder, 0o666)?;
        fill(&mut temporary.file)?;
        Ok(temporary.publish(FILE_NAME.as_ref())?)
    }
}

/// Under `sudo -E` the cache is a user's. While this lives, the thread uses files as that user, so
/// that they own what is added, and no link of theirs is followed with root's rights.
struct AsOwner;

impl AsOwner {
    fn of(cache: &Path) -> Option<Self> {
        let owner = cache
            .ancestors()
            .find_map(|it| it.symlink_metadata().ok().filter(|it| it.uid() != 0))?;
        rustix::process::geteuid()
            .is_root()
            .then(|| Self::set(owner.uid(), owner.gid()))
            .map(|()| Self)
    }

    fn set(uid: u32, gid: u32) {
        // SAFETY: these calls take plain numbers, and change only the calling thread.
        unsafe { (libc::setfsgid(gid), libc::setfsuid(uid)) };
    }
}

impl Drop for AsOwner {
    fn drop(&mut self) {
        Self::set(0, rustix::process::getegid().as_raw());
    }
}
