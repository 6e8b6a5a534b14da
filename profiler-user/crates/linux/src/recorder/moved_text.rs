//! Recognizes code that a process has copied over its own mapping, as servers do to get it onto huge pages. Such memory
//! is given back its file, in each page whose bytes are the file's.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use bpfprof_pipeline::{Mapping, ProcessScan};

use crate::files::{HeldFile, OpenFiles};
use crate::os::threads;
use crate::procfs::maps::Unbacked;
use crate::unwind::open_memory;

const PAGE_BYTES: u64 = 4096;
const CHUNK_BYTES: u64 = 256 << 10;
/// A linker may leave this many pages out of the file between two segments, or a whole huge page.
const MAX_SHIFT_PAGES: i64 = 16;
const HUGE_PAGE_PAGES: i64 = 512;
const MAX_TEXT_BYTES: u64 = 1 << 30;
const MAX_CANDIDATES: usize = 8;
/// Reading a process's memory or its file may hang.
const TIMEOUT: Duration = Duration::from_secs(2);

/// The addresses of a copy that have the file's bytes, each with the offset of its first.
type Matches = Vec<(Range<u64>, u64)>;

/// Adds to `scan` a mapping for each copy. It comes after that of the memory, and so takes its place.
pub fn restore(scan: &mut ProcessScan, candidates: Vec<Unbacked>, files: &mut OpenFiles) {
    for Unbacked { addresses, neighbour } in candidates.into_iter().take(MAX_CANDIDATES) {
        let (tid, Some(file)) = (scan.tid, files.open(scan.tid, &neighbour, None)) else {
            continue;
        };
        let offset =
            neighbour.file_offset.wrapping_add(addresses.start.wrapping_sub(neighbour.start));
        let matches = threads::run_with_timeout("moved-text", TIMEOUT, move || {
            compare(tid, &file, addresses, offset)
        });
        scan.mappings.extend(matches.flatten().into_iter().flatten().map(
            |(addresses, file_offset)| Mapping {
                start: addresses.start,
                end: addresses.end,
                file_offset,
                ..neighbour.clone()
            },
        ));
    }
}

/// Returns `None` unless the first page of the memory is in the file, at `likely_offset` or near it.
fn compare(
    tid: u32,
    file: &Arc<HeldFile>,
    addresses: Range<u64>,
    likely_offset: u64,
) -> Option<Matches> {
    // Memory or a file that cannot be read leaves the code as it is, without names.
    let (memory, file) = (open_memory(tid).ok()?, file.open().ok()?);
    let first = read(&memory, addresses.start, PAGE_BYTES)
        .filter(|page| page.iter().any(|byte| *byte != 0))?;
    let shifts = (0..=MAX_SHIFT_PAGES).chain([HUGE_PAGE_PAGES]).flat_map(|pages| [-pages, pages]);
    let mut offsets =
        shifts.map(|pages| likely_offset.wrapping_add_signed(pages * PAGE_BYTES as i64));
    let start = offsets.find(|offset| {
        read(&file, *offset, PAGE_BYTES).is_some_and(|page| is_copy(&first, &page))
    })?;
    let (mut matches, size) =
        (Matches::new(), (addresses.end - addresses.start).min(MAX_TEXT_BYTES));
    for chunk in (0..size).step_by(CHUNK_BYTES as usize) {
        let bytes = CHUNK_BYTES.min(size - chunk);
        let (Some(copy), Some(original)) =
            (read(&memory, addresses.start + chunk, bytes), read(&file, start + chunk, bytes))
        else {
            break;
        };
        let pages = copy.chunks(PAGE_BYTES as usize).zip(original.chunks(PAGE_BYTES as usize));
        let offsets = (chunk..).step_by(PAGE_BYTES as usize).zip(pages);
        for (offset, _) in offsets.filter(|(_, (copy, original))| is_copy(copy, original)) {
            let address = addresses.start + offset;
            match matches.last_mut() {
                Some((run, _)) if run.end == address => run.end += PAGE_BYTES,
                _ => matches.push((address..address + PAGE_BYTES, start + offset)),
            }
        }
    }
    Some(matches)
}

/// A loader may stop copying where the code ends, and leave zeros in the rest of the page.
fn is_copy(copy: &[u8], original: &[u8]) -> bool {
    let used = copy.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
    copy == original || used > 0 && original.starts_with(&copy[..used])
}

/// Returns fewer bytes at the end of a file, and `None` past it.
fn read(from: &File, offset: u64, bytes: u64) -> Option<Vec<u8>> {
    let mut buffer = vec![0; bytes as usize];
    let length = from.read_at(&mut buffer, offset).ok().filter(|length| *length > 0)?;
    buffer.truncate(length);
    Some(buffer)
}
