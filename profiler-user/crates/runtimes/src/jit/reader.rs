//! Reads what has been appended to a perf map or a jitdump file since the last read.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

use serde::{Deserialize, Serialize};

use super::jitdump::{self, JitdumpHeader};
use super::{JitSymbol, perf_map};

const BATCH_BYTES: u64 = 4 << 20;
/// Neither kind of file is read beyond this offset.
const MAX_FILE_BYTES: u64 = 4 << 30;
/// The clock that gives files their modification times lags by up to one tick.
const CLOCK_LAG_SECONDS: f64 = 0.01;
/// To notice a rewritten perf map, each read compares this many bytes at the start and at the end of
/// what was read before.
const END_BYTES: u64 = 4096;
/// Each read also earns this many bytes toward comparing all that was read before.
const VERIFIED_BYTES_PER_READ: u64 = 256 << 10;

/// The process that writes the files.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct JitWriter {
    /// When the process started, in seconds of Unix time.
    pub started: f64,
    pub has_exited: bool,
}

/// How far a file has been read.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ReadPosition {
    offset: u64,
    /// The [`JitdumpHeader::id`] of the file, or an empty string for a perf map.
    pub jitdump_id: String,
    checksums: Checksums,
}

/// Tells whether a perf map has been rewritten since it was last read.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Checksums {
    /// The offset at which reading began.
    first: u64,
    /// The checksum of all that was read.
    all: u32,
    /// The checksums of the file's first bytes and of the last bytes that were read.
    ends: [u32; 2],
    /// The file's size and modification time when `all` was last found to match.
    verified_at: (u64, f64),
    /// The bytes that have been earned toward verifying `all` again.
    credit: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct SymbolBatch {
    /// Where the next read goes on.
    pub position: ReadPosition,
    pub symbols: Vec<JitSymbol>,
    pub has_more: bool,
    /// When a perf map was last written, in seconds of Unix time. It is 0 for a jitdump file.
    pub written_by: f64,
}

impl ReadPosition {
    pub fn has_read_any(&self) -> bool {
        self.offset > self.checksums.first
    }
}

pub fn bytes_at(file: &File, offset: u64, length: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, offset)?;
    Ok(bytes)
}

fn size_and_time(file: &File) -> io::Result<(u64, f64)> {
    let status = file.metadata()?;
    Ok((status.len(), status.mtime() as f64 + status.mtime_nsec() as f64 / 1e9))
}

/// Whether the file may be left over from an earlier process that had the same pid.
pub fn is_stale(file: &File, writer: JitWriter) -> bool {
    !size_and_time(file).is_ok_and(|(_, modified)| modified >= writer.started - CLOCK_LAG_SECONDS)
}

fn checksum(file: &File, range: Range<u64>) -> io::Result<u32> {
    let mut sum = crc32fast::Hasher::new();
    for start in range.clone().step_by(VERIFIED_BYTES_PER_READ as usize) {
        sum.update(&bytes_at(file, start, VERIFIED_BYTES_PER_READ.min(range.end - start))?);
    }
    Ok(sum.finalize())
}

fn checksums_of_ends(file: &File, offset: u64) -> io::Result<[u32; 2]> {
    let length = offset.min(END_BYTES);
    Ok([checksum(file, 0..length)?, checksum(file, offset - length..offset)?])
}

/// Whether a perf map still has the bytes that were read from it.
fn is_unchanged(file: &File, position: &mut ReadPosition, size_and_time: (u64, f64)) -> bool {
    let (offset, checksums) = (position.offset, &mut position.checksums);
    if !checksums_of_ends(file, offset).is_ok_and(|ends| ends == checksums.ends) {
        return false;
    }
    checksums.credit += VERIFIED_BYTES_PER_READ;
    if checksums.verified_at == size_and_time || checksums.credit < offset - checksums.first {
        return true;
    }
    (checksums.verified_at, checksums.credit) = (size_and_time, 0);
    checksum(file, checksums.first..offset).is_ok_and(|all| all == checksums.all)
}

/// Reads the next batch of a perf map. A map that has been rewritten is read again from its start.
pub fn read_perf_map(
    file: &File,
    writer: JitWriter,
    mut position: ReadPosition,
) -> io::Result<SymbolBatch> {
    let verified_at @ (size, modified) = size_and_time(file)?;
    let starting_at = |first| {
        let checksums = Checksums { first, verified_at, ..Checksums::default() };
        ReadPosition { offset: first, jitdump_id: String::new(), checksums }
    };
    if is_stale(file, writer) {
        // The present lines are another process's, so only those that are appended later count.
        position = starting_at(size);
    } else if !is_unchanged(file, &mut position, verified_at) {
        position = starting_at(0);
    }
    let unread = size.checked_sub(position.offset).ok_or(ErrorKind::UnexpectedEof)?;
    if unread > 0 && position.offset >= MAX_FILE_BYTES {
        return Err(ErrorKind::FileTooLarge.into());
    }
    let mut text = bytes_at(file, position.offset, unread.min(BATCH_BYTES))?;
    let has_more = unread > BATCH_BYTES;
    text.truncate(match memchr::memrchr(b'\n', &text) {
        None if has_more => text.len(),
        // A last line without a newline may be half written, unless its writer has exited.
        _ if !has_more && writer.has_exited => text.len(),
        last_newline => last_newline.map_or(0, |index| index + 1),
    });
    let mut sum = crc32fast::Hasher::new_with_initial(position.checksums.all);
    sum.update(&text);
    position.offset += text.len() as u64;
    position.checksums.all = sum.finalize();
    position.checksums.ends = checksums_of_ends(file, position.offset)?;
    let written_by = modified + CLOCK_LAG_SECONDS;
    Ok(SymbolBatch { position, symbols: perf_map::parse(&text), has_more, written_by })
}

/// Reads the next batch of a jitdump file. A file with a new id is read from its start.
pub fn read_jitdump(file: &File, position: ReadPosition) -> io::Result<SymbolBatch> {
    let header = bytes_at(file, 0, jitdump::HEADER_BYTES as u64)?;
    let header = JitdumpHeader::parse(&header).ok_or(ErrorKind::InvalidData)?;
    let start =
        if position.jitdump_id == header.id { position.offset } else { header.first_record };
    let unread = file.metadata()?.len().saturating_sub(start);
    if unread > 0 && start >= MAX_FILE_BYTES {
        return Err(ErrorKind::FileTooLarge.into());
    }
    let (symbols, offset) = header.symbols(&bytes_at(file, start, unread.min(BATCH_BYTES))?, start);
    Ok(SymbolBatch {
        position: ReadPosition { offset, jitdump_id: header.id, ..position },
        symbols,
        has_more: unread > BATCH_BYTES && offset > start,
        written_by: 0.0,
    })
}

#[test]
fn a_map_that_changes_anywhere_in_what_was_read_is_read_again() {
    let lines = |changed: usize, count| {
        String::from_iter((0..count).map(|number| {
            let name = if number == changed { "new" } else { "old" };
            format!("{:x} 8 {name}\n", 0x10000 + 8 * number)
        }))
    };
    let (file, writer) =
        (tempfile::tempfile().unwrap(), JitWriter { started: 0.0, has_exited: false });
    for (changed, expected) in [(0, 2001), (1000, 2001), (1999, 2001), (2000, 1)] {
        file.set_len(0).unwrap();
        file.write_all_at(lines(usize::MAX, 2000).as_bytes(), 0).unwrap();
        let first = read_perf_map(&file, writer, ReadPosition::default()).unwrap();
        file.write_all_at(lines(changed, 2001).as_bytes(), 0).unwrap();
        let second = read_perf_map(&file, writer, first.position).unwrap();
        assert_eq!(second.symbols.len(), expected, "{changed}");
    }
}
