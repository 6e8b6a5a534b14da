//! Reads what has been added to a perf map or a jitdump file. Runs only in the worker.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::{Mode, OFlags, openat};
use serde::{Deserialize, Serialize};

use super::entry::Entry;
use super::home::Identity;
use super::{dump, perf_map};
use crate::process::open_regular;

const BATCH_BYTES: u64 = 4 << 20;
/// A perf map is read up to here. A jitdump file's code is skipped, so it may be larger.
const MAX_MAP_BYTES: u64 = 256 << 20;
const MAX_DUMP_BYTES: u64 = 4 << 30;
/// Files are stamped by a clock that lags by up to one tick.
const CLOCK_LAG_SECONDS: f64 = 0.01;
const TAIL_BYTES: u64 = 64;

/// How far a file has been read.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Cursor {
    offset: u64,
    /// These two tell whether a map was rewritten: the bytes before the offset, and its size and time.
    tail: Vec<u8>,
    seen: (u64, f64),
    /// A jitdump file's.
    pub id: String,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Batch {
    pub cursor: Cursor,
    pub entries: Vec<Entry>,
    pub has_more: bool,
}

pub fn bytes_at(file: &File, offset: u64, length: u64) -> Option<Vec<u8>> {
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
}

/// A file in the process's `/tmp`, with its size and time. Anyone can write there, so it counts only
/// if it is root's or that process's user's.
fn own_file(tmp: &OwnedFd, name: String, owner: &Identity) -> Option<(File, u64, f64)> {
    let located =
        openat(tmp, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty());
    let file = open_regular(located.ok()?.as_fd()).ok()?;
    let status =
        file.metadata().ok().filter(|it| it.uid() == 0 || owner.uids.contains(&it.uid()))?;
    Some((file, status.len(), status.mtime() as f64 + status.mtime_nsec() as f64 / 1e9))
}

fn is_stale(modified: f64, owner: &Identity) -> bool {
    modified < owner.started() - CLOCK_LAG_SECONDS
}

/// Most runtimes map their jitdump file so that profilers find it. .NET only leaves it in `/tmp`.
pub fn open_dump(tmp: &OwnedFd, mapped: Option<&OwnedFd>, owner: &Identity) -> Option<File> {
    match mapped {
        Some(located) => open_regular(located.as_fd()).ok(),
        None => own_file(tmp, owner.dump_name(), owner)
            .filter(|it| !is_stale(it.2, owner))
            .map(|it| it.0),
    }
}

/// `None` if the process has no map that is its own.
pub fn map(tmp: &OwnedFd, owner: &Identity, cursor: Cursor) -> Option<Batch> {
    let (file, size, modified) = own_file(tmp, owner.map_name(), owner)?;
    let seen = (size.min(MAX_MAP_BYTES), modified);
    let tail = |end: u64| bytes_at(&file, end.saturating_sub(TAIL_BYTES), end.min(TAIL_BYTES));
    let was_rewritten = seen.0 <= cursor.seen.0 && seen != cursor.seen && seen.0 < MAX_MAP_BYTES
        || tail(cursor.offset).as_ref() != Some(&cursor.tail);
    let start = match () {
        // It is left from an earlier process, and only what is added from now on counts.
        () if is_stale(modified, owner) => seen.0,
        () if was_rewritten => 0,
        () => cursor.offset,
    };
    let text = bytes_at(&file, start, seen.0.checked_sub(start)?.min(BATCH_BYTES))?;
    let has_more = start + (text.len() as u64) < seen.0;
    let length = match memchr::memrchr(b'\n', &text) {
        None if has_more => text.len(),
        // The last line may be half written, unless nobody is left to write it.
        _ if !has_more
            && text.last().is_some_and(|it| *it != b'\n')
            && seen.0 < MAX_MAP_BYTES
            && !owner.is_alive() =>
        {
            text.len()
        }
        last => last.map_or(0, |at| at + 1),
    };
    let offset = start + length as u64;
    let cursor = Cursor { offset, tail: tail(offset)?, seen, id: String::new() };
    Some(Batch { cursor, entries: perf_map::parse(&text[..length]), has_more })
}

pub fn dump(file: &File, cursor: Cursor) -> Option<Batch> {
    let header = dump::Header::parse(&bytes_at(file, 0, dump::HEADER_BYTES as u64)?)?;
    let start = if cursor.id == header.id { cursor.offset } else { header.first_record };
    let left = file.metadata().ok()?.len().min(MAX_DUMP_BYTES).checked_sub(start)?;
    let (entries, offset) = header.entries(&bytes_at(file, start, left.min(BATCH_BYTES))?, start);
    let has_more = left > BATCH_BYTES && offset > start;
    Some(Batch { cursor: Cursor { offset, id: header.id, ..cursor }, entries, has_more })
}
