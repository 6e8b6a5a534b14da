//! Reads what has been added to a perf map or a jitdump file. A recording runs this only in the worker.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

use serde::{Deserialize, Serialize};

use super::entry::Entry;
use super::{dump, perf_map};

const BATCH_BYTES: u64 = 4 << 20;
/// Of either file.
const MAX_BYTES: u64 = 4 << 30;
/// Files are stamped by a clock that lags by up to one tick.
const CLOCK_LAG_SECONDS: f64 = 0.01;
/// This much of each end of what has been read of a map is compared at every reading.
const END_BYTES: u64 = 4096;
/// All of it is compared as often as this many bytes for each reading allow.
const CHECKED_BYTES_EACH_READING: u64 = 256 << 10;

/// What the worker needs to know of the process whose files it reads.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Writer {
    /// In seconds, on the clock that stamps files.
    pub started: f64,
    pub has_ended: bool,
}

/// How far a file has been read.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Cursor {
    offset: u64,
    /// A jitdump file's.
    pub id: String,
    /// These tell whether a map has been rewritten.
    checks: Checks,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Checks {
    /// Where our reading began, and the checksums of all from there and of its two ends.
    first: u64,
    all: u32,
    ends: [u32; 2],
    /// The file's size and time when `all` last held.
    verified: (u64, f64),
    allowance: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Batch {
    pub cursor: Cursor,
    pub entries: Vec<Entry>,
    pub has_more: bool,
    /// When a map was last written, in seconds on the clock that stamps files. 0 for a jitdump file.
    pub written_by: f64,
}

impl Cursor {
    pub fn has_read_any(&self) -> bool {
        self.offset > self.checks.first
    }
}

pub fn bytes_at(file: &File, offset: u64, length: u64) -> Option<Vec<u8>> {
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
}

fn size_and_time(file: &File) -> Option<(u64, f64)> {
    let status = file.metadata().ok()?;
    Some((status.len(), status.mtime() as f64 + status.mtime_nsec() as f64 / 1e9))
}

/// Whether the file is left from an earlier process that had the same pid.
pub fn is_stale(file: &File, writer: Writer) -> bool {
    size_and_time(file).is_none_or(|(_, modified)| modified < writer.started - CLOCK_LAG_SECONDS)
}

fn checksum(file: &File, range: Range<u64>) -> Option<u32> {
    let mut sum = crc32fast::Hasher::new();
    for start in range.clone().step_by(CHECKED_BYTES_EACH_READING as usize) {
        sum.update(&bytes_at(file, start, CHECKED_BYTES_EACH_READING.min(range.end - start))?);
    }
    Some(sum.finalize())
}

fn checksums_of_ends(file: &File, offset: u64) -> Option<[u32; 2]> {
    let length = offset.min(END_BYTES);
    Some([checksum(file, 0..length)?, checksum(file, offset - length..offset)?])
}

/// Whether the map still has the bytes that were read from it. `now` is its size and time.
fn is_unchanged(file: &File, Cursor { offset, checks, .. }: &mut Cursor, now: (u64, f64)) -> bool {
    if checksums_of_ends(file, *offset) != Some(checks.ends) {
        return false;
    }
    checks.allowance += CHECKED_BYTES_EACH_READING;
    if checks.verified == now || checks.allowance < *offset - checks.first {
        return true;
    }
    (checks.verified, checks.allowance) = (now, 0);
    checksum(file, checks.first..*offset) == Some(checks.all)
}

/// `None` if it cannot be read, or has been read up to the limit and has more.
pub fn map(file: &File, writer: Writer, mut cursor: Cursor) -> Option<Batch> {
    let now @ (size, modified) = size_and_time(file)?;
    let from = |first| {
        let checks = Checks { first, verified: now, ..Checks::default() };
        Cursor { offset: first, id: String::new(), checks }
    };
    if is_stale(file, writer) {
        // Only what is added from now on counts.
        cursor = from(size);
    } else if !is_unchanged(file, &mut cursor, now) {
        cursor = from(0);
    }
    let left = size.checked_sub(cursor.offset)?;
    if left > 0 && cursor.offset >= MAX_BYTES {
        return None;
    }
    let mut text = bytes_at(file, cursor.offset, left.min(BATCH_BYTES))?;
    let has_more = left > BATCH_BYTES;
    text.truncate(match memchr::memrchr(b'\n', &text) {
        None if has_more => text.len(),
        // The last line may be half written, unless nobody is left to write it.
        _ if !has_more && writer.has_ended => text.len(),
        last => last.map_or(0, |at| at + 1),
    });
    let mut sum = crc32fast::Hasher::new_with_initial(cursor.checks.all);
    sum.update(&text);
    cursor.offset += text.len() as u64;
    (cursor.checks.all, cursor.checks.ends) =
        (sum.finalize(), checksums_of_ends(file, cursor.offset)?);
    Some(Batch {
        cursor,
        entries: perf_map::parse(&text),
        has_more,
        written_by: modified + CLOCK_LAG_SECONDS,
    })
}

/// `None` as for [`map`].
pub fn dump(file: &File, cursor: Cursor) -> Option<Batch> {
    let header = dump::Header::parse(&bytes_at(file, 0, dump::HEADER_BYTES as u64)?)?;
    let start = if cursor.id == header.id { cursor.offset } else { header.first_record };
    let left = file.metadata().ok()?.len().saturating_sub(start);
    if left > 0 && start >= MAX_BYTES {
        return None;
    }
    let (entries, offset) = header.entries(&bytes_at(file, start, left.min(BATCH_BYTES))?, start);
    let has_more = left > BATCH_BYTES && offset > start;
    Some(Batch {
        cursor: Cursor { offset, id: header.id, ..cursor },
        entries,
        has_more,
        written_by: 0.0,
    })
}

#[test]
fn a_map_that_changes_anywhere_in_what_was_read_is_read_again() {
    let line = |number: usize, name: &str| format!("{:x} 8 {name}\n", 0x10000 + 8 * number);
    let lines = |changed: usize, count| {
        String::from_iter((0..count).map(|it| line(it, if it == changed { "new" } else { "old" })))
    };
    let (file, writer) = (tempfile::tempfile().unwrap(), Writer { started: 0.0, has_ended: false });
    for (changed, expected) in [(0, 2001), (1000, 2001), (1999, 2001), (2000, 1)] {
        file.set_len(0).unwrap();
        file.write_all_at(lines(usize::MAX, 2000).as_bytes(), 0).unwrap();
        let first = map(&file, writer, Cursor::default()).unwrap();
        file.write_all_at(lines(changed, 2001).as_bytes(), 0).unwrap();
        assert_eq!(map(&file, writer, first.cursor).unwrap().entries.len(), expected, "{changed}");
    }
}
