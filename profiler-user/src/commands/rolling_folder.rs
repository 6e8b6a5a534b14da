//! A folder of files that are named by their start times. The oldest are removed to keep the folder
//! within its limits on size and age.
//! The folder is held open, and no link in it is followed.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bpfprof_linux::os::files::{open_path_nofollow, proc_fd_path, reopen_regular};
use bpfprof_linux::os::user::User;
use jiff::Timestamp;
use rustix::fs::{AtFlags, unlinkat};

use super::output::folder;

pub const PROFILE_ENDING: &str = ".pb.gz";
pub const REQUEST_ENDING: &str = ".push";
pub const TIME_FORMAT: &str = "%Y%m%dT%H%M%S%.3fZ";
/// We never write a file that is larger than this, so none is read.
const MAX_FILE_BYTES: u64 = 1 << 30;

#[derive(Clone)]
pub struct TimedFile {
    pub start: Timestamp,
    pub name: String,
    bytes: u64,
}

/// Lists our files, oldest first. Links and files with other names are not ours, and are skipped.
pub fn list(folder: &Path, ending: &str) -> io::Result<Vec<TimedFile>> {
    let timed = |entry: std::fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        let time = jiff::civil::DateTime::strptime("%Y%m%dT%H%M%S%.fZ", name.strip_suffix(ending)?)
            .ok()?;
        let bytes = entry.metadata().ok().filter(|metadata| metadata.is_file())?.len();
        Some(TimedFile { start: jiff::tz::Offset::UTC.to_timestamp(time).ok()?, name, bytes })
    };
    let mut files = Vec::from_iter(folder.read_dir()?.flatten().filter_map(timed));
    files.sort_by_key(|timed| timed.start);
    Ok(files)
}

pub struct RollingFolder {
    /// The folder is locked for as long as this is open.
    folder: OwnedFd,
    ending: &'static str,
    max_bytes: u64,
    max_age: Duration,
    pub files: VecDeque<TimedFile>,
}

impl RollingFolder {
    pub fn open_for_profiles(path: &Path, max_bytes: u64, max_age: Duration) -> Result<Self> {
        // The user who ran sudo will own the profiles, and so should own a new folder too.
        let path_fd = folder::make_path(path, User::from_sudo().as_ref());
        Self::open(path_fd, (path, "--output-dir"), PROFILE_ENDING, max_bytes, max_age)
    }

    /// The spool is the folder `name` within `parent`.
    pub fn open_spool(parent: &Path, name: &str, max_bytes: u64) -> Result<Self> {
        let path_fd =
            folder::make_path(parent, None).and_then(|parent| folder::make_entry(&parent, name));
        Self::open(
            path_fd,
            (&parent.join(name), "--spool-dir"),
            REQUEST_ENDING,
            max_bytes,
            Duration::MAX,
        )
    }

    /// `path` and the `option` that gave it are for messages.
    fn open(
        path_fd: Result<OwnedFd>,
        (path, option): (&Path, &str),
        ending: &'static str,
        max_bytes: u64,
        max_age: Duration,
    ) -> Result<Self> {
        let fix = format!("give {option} another folder");
        let open = |path_fd: OwnedFd| {
            let folder = File::open(proc_fd_path(&path_fd))?;
            ensure!(folder.try_lock().is_ok(), "another agent is using it");
            match folder::try_writing(&path_fd) {
                // Sending or dropping what is there makes room.
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
                    ) => {}
                tried => tried?,
            }
            let files = list(proc_fd_path(&path_fd).as_ref(), ending)?.into();
            Ok(Self { folder: folder.into(), ending, max_bytes, max_age, files })
        };
        path_fd
            .and_then(open)
            .map_err(|error| anyhow::anyhow!("cannot use {}: {error:#}\n  {fix}", path.display()))
    }

    pub fn add(&mut self, start_unix_nanoseconds: i64, bytes: &[u8]) -> Result<()> {
        let start = Timestamp::from_nanosecond(start_unix_nanoseconds.into())?;
        let name = format!("{}{}", start.strftime(TIME_FORMAT), self.ending);
        folder::store(&self.folder, &name, bytes)
            .with_context(|| format!("cannot write {name}"))?;
        self.files.push_back(TimedFile { start, name, bytes: bytes.len() as u64 });
        Ok(())
    }

    /// Rewrites the oldest file, which has this name unless it has been trimmed meanwhile.
    pub fn replace_oldest(&mut self, name: &str, bytes: &[u8]) -> io::Result<()> {
        if let Some(oldest) = self.files.front_mut().filter(|timed| timed.name == name) {
            folder::store(&self.folder, name, bytes)?;
            oldest.bytes = bytes.len() as u64;
        }
        Ok(())
    }

    pub fn read(&self, timed: &TimedFile) -> io::Result<Vec<u8>> {
        let file = reopen_regular(open_path_nofollow(&self.folder, &timed.name)?.as_fd())?;
        let (mut bytes, size) = (Vec::new(), file.metadata()?.len());
        if size > MAX_FILE_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        file.take(size).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().fold(0, |sum, timed| sum.saturating_add(timed.bytes))
    }

    /// Removes the files that are past the limits, and returns how many there were. The newest file
    /// stays, whatever its size.
    pub fn trim(&mut self) -> u64 {
        let (mut bytes, mut removed) = (self.bytes(), 0);
        let is_old = |timed: &TimedFile| {
            Timestamp::now().duration_since(timed.start).as_secs_f64() > self.max_age.as_secs_f64()
        };
        while self.files.len() > 1
            && let Some(timed) =
                self.files.pop_front_if(|oldest| bytes > self.max_bytes || is_old(oldest))
        {
            // Someone else may have removed the file already.
            let _ = unlinkat(&self.folder, &timed.name, AtFlags::empty());
            (bytes, removed) = (bytes.saturating_sub(timed.bytes), removed + 1);
        }
        removed
    }

    /// Removes the oldest file, which has this name unless it has been trimmed meanwhile.
    pub fn remove(&mut self, name: &str) {
        let _ = unlinkat(&self.folder, name, AtFlags::empty());
        self.files.pop_front_if(|timed| timed.name == name);
    }
}
