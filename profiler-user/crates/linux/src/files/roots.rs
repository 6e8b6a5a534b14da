//! The root folders that processes see, so that a path can be followed after its process has gone.

use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;
use rustix::fs::{AtFlags, StatxFlags, statx};

use crate::os::files::{RootDir, open_path};
use crate::procfs;

const MAX_ROOTS: usize = 512;

struct KnownRoot {
    root: Weak<RootDir>,
    /// The root is kept open while this task lives, and after that only while files in it are held.
    kept_for: Option<(u32, Arc<RootDir>)>,
}

/// The key is the mount id and the inode of a root.
#[derive(Default)]
pub struct Roots(FxHashMap<(u64, u64), KnownRoot>);

impl Roots {
    /// Returns `None` if the task has exited or may not be inspected, or there are too many roots.
    /// Its files are then looked for in other ways.
    pub fn of(&mut self, tid: u32) -> Option<Arc<RootDir>> {
        let fd = open_path(format!("/proc/{tid}/root")).ok()?;
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let status = statx(&fd, "", flags, StatxFlags::INO | StatxFlags::MNT_ID).ok()?;
        let key = (status.stx_mnt_id, status.stx_ino);
        if let Some(known) = self.0.get(&key).and_then(|entry| entry.root.upgrade()) {
            return Some(known);
        }
        let root = (self.0.len() < MAX_ROOTS).then(|| Arc::new(RootDir(fd)))?;
        self.0.insert(
            key,
            KnownRoot { root: Arc::downgrade(&root), kept_for: Some((tid, root.clone())) },
        );
        Some(root)
    }

    pub fn all(&self) -> Vec<Arc<RootDir>> {
        self.0.values().filter_map(|entry| entry.root.upgrade()).collect()
    }

    /// Closes the roots of the containers that have exited.
    pub fn evict_exited(&mut self) {
        self.0.retain(|_, entry| {
            entry.kept_for.take_if(|(tid, _)| !procfs::exists(*tid));
            entry.root.strong_count() > 0
        });
    }
}
