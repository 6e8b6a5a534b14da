//! The root folders that processes see, so that a path can be followed after its process has gone.

use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;
use rustix::fs::{AtFlags, StatxFlags, statx};

use crate::os::files::{Root, locate};
use crate::target::procfs;

const MAX_ROOTS: usize = 512;

struct Entry {
    root: Weak<Root>,
    /// Keeps the root while this process lives. After that, only its files do.
    resident: Option<(u32, Arc<Root>)>,
}

/// By mount and inode.
#[derive(Default)]
pub struct Roots(FxHashMap<(u64, u64), Entry>);

impl Roots {
    pub fn of(&mut self, tid: u32) -> Option<Arc<Root>> {
        let fd = locate(format!("/proc/{tid}/root")).ok()?;
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let status = statx(&fd, "", flags, StatxFlags::INO | StatxFlags::MNT_ID).ok()?;
        let key = (status.stx_mnt_id, status.stx_ino);
        if let Some(known) = self.0.get(&key).and_then(|entry| entry.root.upgrade()) {
            return Some(known);
        }
        let root = (self.0.len() < MAX_ROOTS).then(|| Arc::new(Root(fd)))?;
        self.0.insert(
            key,
            Entry { root: Arc::downgrade(&root), resident: Some((tid, root.clone())) },
        );
        Some(root)
    }

    pub fn all(&self) -> Vec<Arc<Root>> {
        self.0.values().filter_map(|entry| entry.root.upgrade()).collect()
    }

    /// Lets go of the roots of containers that have ended.
    pub fn sweep(&mut self) {
        self.0.retain(|_, entry| {
            entry.resident.take_if(|(tid, _)| !procfs::exists(*tid));
            entry.root.strong_count() > 0
        });
    }
}
