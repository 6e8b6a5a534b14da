//! The cache of debug files that we share with elfutils' client.

use std::fs::File;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;

use crate::os::TemporaryFile;
use crate::os::files::open_path_as_user;

const FILE_NAME: &str = "debuginfo";
/// A file that no server had is not requested again for this long, as with elfutils' client.
pub const MISS_EXPIRY: Duration = Duration::from_secs(600);

pub struct DebuginfodCache(pub PathBuf);

impl DebuginfodCache {
    pub fn from_environment() -> Option<Self> {
        let folder =
            |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let caches =
            folder("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        folder("DEBUGINFOD_CACHE_PATH")
            .or_else(|| Some(caches?.join("debuginfod_client")))
            .map(Self)
    }

    /// Whether the servers recently lacked the file. The cache records that as an empty file, and a
    /// miss whose age is unknown counts as old.
    pub fn has_recent_miss(&self, build_id: &str) -> bool {
        self.0.join(build_id).join(FILE_NAME).metadata().is_ok_and(|file| {
            let age = file.modified().ok().and_then(|time| time.elapsed().ok());
            file.len() == 0 && age.is_some_and(|age| age < MISS_EXPIRY)
        })
    }

    /// Stores a file atomically.
    pub fn store(&self, build_id: &str, fill: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
        let (_owner, folder) = (AsOwner::of(&self.0), self.0.join(build_id));
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let folder = open_path_as_user(folder)?;
        let mut temporary = TemporaryFile::create(&folder, 0o666)?;
        fill(&mut temporary.file)?;
        Ok(temporary.publish(FILE_NAME.as_ref())?)
    }
}

/// While this guard lives, the thread accesses files as the cache's owner. Under `sudo -E` that is
/// a user, who must own what is added, and whose links must not be followed with root's rights.
struct AsOwner;

impl AsOwner {
    /// Returns `None` if root owns the whole path. Parts of the path that do not exist yet are
    /// skipped.
    fn of(cache: &Path) -> Option<Self> {
        let owner = cache
            .ancestors()
            .find_map(|folder| folder.symlink_metadata().ok().filter(|folder| folder.uid() != 0))?;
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
