//! A folder of files that are named by their times, from which the oldest go to keep it in bounds.

use std::collections::VecDeque;
use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;

use super::output::Destination;
use crate::target::User;

pub const PROFILE: &str = ".pb.gz";
pub const NAME: &str = "%Y%m%dT%H%M%S%.3fZ";

#[derive(Clone)]
pub struct Item {
    pub start: Timestamp,
    pub path: PathBuf,
    bytes: u64,
}

/// The oldest first. Files with other names are not ours.
pub fn list(folder: &Path, ending: &str) -> std::io::Result<Vec<Item>> {
    let item = |entry: std::fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        let time = jiff::civil::DateTime::strptime("%Y%m%dT%H%M%S%.fZ", name.strip_suffix(ending)?)
            .ok()?;
        let bytes = entry.metadata().ok().filter(|it| it.is_file())?.len();
        Some(Item {
            start: jiff::tz::Offset::UTC.to_timestamp(time).ok()?,
            path: entry.path(),
            bytes,
        })
    };
    let mut items = Vec::from_iter(folder.read_dir()?.flatten().filter_map(item));
    items.sort_by_key(|item| item.start);
    Ok(items)
}

pub struct Shelf {
    folder: PathBuf,
    ending: &'static str,
    max_bytes: u64,
    max_age: Duration,
    pub items: VecDeque<Item>,
    _lock: File,
}

impl Shelf {
    /// `option` is the one that names the folder.
    pub fn open(
        folder: &Path,
        option: &str,
        ending: &'static str,
        max_bytes: u64,
        max_age: Duration,
    ) -> Result<Self> {
        let cannot = || format!("cannot use {}; give {option} another folder", folder.display());
        if !folder.exists() {
            DirBuilder::new().recursive(true).mode(0o700).create(folder).with_context(cannot)?;
            // Its files will be theirs.
            if let Some(user) = User::behind_sudo().filter(|_| ending == PROFILE) {
                std::os::unix::fs::lchown(folder, Some(user.uid), Some(user.gid))
                    .with_context(cannot)?;
            }
        }
        let items = list(folder, ending).with_context(cannot)?.into();
        let lock = File::open(folder).with_context(cannot)?;
        ensure!(
            lock.try_lock().is_ok(),
            "another agent is using {}\n  give {option} another folder",
            folder.display()
        );
        Destination::check(&folder.join(format!("trial{ending}")))?;
        Ok(Self { folder: folder.into(), ending, max_bytes, max_age, items, _lock: lock })
    }

    pub fn add(&mut self, start_unix_nanoseconds: i64, bytes: &[u8]) -> Result<()> {
        let start = Timestamp::from_nanosecond(start_unix_nanoseconds.into())?;
        let path = self.folder.join(format!("{}{}", start.strftime(NAME), self.ending));
        Destination::check(&path)?.store(bytes)?;
        self.items.push_back(Item { start, path, bytes: bytes.len() as u64 });
        Ok(())
    }

    pub fn bytes(&self) -> u64 {
        self.items.iter().map(|item| item.bytes).sum()
    }

    /// Returns how many files had to go. The newest stays, whatever its size.
    pub fn trim(&mut self) -> u64 {
        let (mut bytes, mut removed) = (self.bytes(), 0);
        let is_old = |item: &Item| {
            Timestamp::now().duration_since(item.start).as_secs_f64() > self.max_age.as_secs_f64()
        };
        while self.items.len() > 1
            && let Some(item) = self.items.pop_front_if(|it| bytes > self.max_bytes || is_old(it))
        {
            let _ = std::fs::remove_file(&item.path);
            (bytes, removed) = (bytes - item.bytes, removed + 1);
        }
        removed
    }

    /// The oldest, unless it has been trimmed meanwhile.
    pub fn remove(&mut self, path: &Path) {
        let _ = std::fs::remove_file(path);
        self.items.pop_front_if(|item| item.path == path);
    }
}
