//! A folder of files that are named by their times, from which the oldest go to keep it in bounds.
//! The folder is held open, and no link in it is followed.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use rustix::fs::{AtFlags, unlinkat};

use super::output::folder;
use crate::os::files::{locate_entry, open_regular, path_of};
use crate::target::User;

pub const PROFILE: &str = ".pb.gz";
const REQUEST: &str = ".push";
pub const NAME: &str = "%Y%m%dT%H%M%S%.3fZ";
/// A larger file is none of ours.
const MAX_FILE_BYTES: u64 = 1 << 30;

#[derive(Clone)]
pub struct Item {
    pub start: Timestamp,
    pub name: String,
    bytes: u64,
}

/// The oldest first. Files with other names, and links, are not ours.
pub fn list(folder: &Path, ending: &str) -> io::Result<Vec<Item>> {
    let item = |entry: std::fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        let time = jiff::civil::DateTime::strptime("%Y%m%dT%H%M%S%.fZ", name.strip_suffix(ending)?)
            .ok()?;
        let bytes = entry.metadata().ok().filter(|it| it.is_file())?.len();
        Some(Item { start: jiff::tz::Offset::UTC.to_timestamp(time).ok()?, name, bytes })
    };
    let mut items = Vec::from_iter(folder.read_dir()?.flatten().filter_map(item));
    items.sort_by_key(|item| item.start);
    Ok(items)
}

pub struct Shelf {
    /// It is locked for as long as it is open.
    folder: OwnedFd,
    ending: &'static str,
    max_bytes: u64,
    max_age: Duration,
    pub items: VecDeque<Item>,
}

impl Shelf {
    pub fn open_for_profiles(path: &Path, max_bytes: u64, max_age: Duration) -> Result<Self> {
        // Its files will be theirs.
        let located = folder::make_path(path, User::behind_sudo().as_ref());
        Self::open(located, (path, "--output-dir"), PROFILE, max_bytes, max_age)
    }

    /// The spool is the folder `name` within `parent`.
    pub fn open_spool(parent: &Path, name: &str, max_bytes: u64) -> Result<Self> {
        let located = folder::make_path(parent, None).and_then(|it| folder::make_entry(&it, name));
        Self::open(located, (&parent.join(name), "--spool-dir"), REQUEST, max_bytes, Duration::MAX)
    }

    /// `path` and the `option` that gave it are for messages.
    fn open(
        located: Result<OwnedFd>,
        (path, option): (&Path, &str),
        ending: &'static str,
        max_bytes: u64,
        max_age: Duration,
    ) -> Result<Self> {
        let fix = format!("give {option} another folder");
        let open = |located: OwnedFd| {
            let folder = File::open(path_of(&located))?;
            ensure!(folder.try_lock().is_ok(), "another agent is using it");
            match folder::try_writing(&located) {
                // Sending or dropping what is there makes room.
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
                    ) => {}
                tried => tried?,
            }
            let items = list(path_of(&located).as_ref(), ending)?.into();
            Ok(Self { folder: folder.into(), ending, max_bytes, max_age, items })
        };
        located
            .and_then(open)
            .map_err(|error| anyhow::anyhow!("cannot use {}: {error:#}\n  {fix}", path.display()))
    }

    pub fn add(&mut self, start_unix_nanoseconds: i64, bytes: &[u8]) -> Result<()> {
        let start = Timestamp::from_nanosecond(start_unix_nanoseconds.into())?;
        let name = format!("{}{}", start.strftime(NAME), self.ending);
        folder::store(&self.folder, &name, bytes)
            .with_context(|| format!("cannot write {name}"))?;
        self.items.push_back(Item { start, name, bytes: bytes.len() as u64 });
        Ok(())
    }

    pub fn read(&self, item: &Item) -> io::Result<Vec<u8>> {
        let file = open_regular(locate_entry(&self.folder, &item.name)?.as_fd())?;
        let (mut bytes, size) = (Vec::new(), file.metadata()?.len());
        if size > MAX_FILE_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        file.take(size).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub fn bytes(&self) -> u64 {
        self.items.iter().fold(0, |sum, item| sum.saturating_add(item.bytes))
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
            let _ = unlinkat(&self.folder, &item.name, AtFlags::empty());
            (bytes, removed) = (bytes.saturating_sub(item.bytes), removed + 1);
        }
        removed
    }

    /// The oldest, unless it has been trimmed meanwhile.
    pub fn remove(&mut self, name: &str) {
        let _ = unlinkat(&self.folder, name, AtFlags::empty());
        self.items.pop_front_if(|item| item.name == name);
    }
}
