//! Reads `/proc/PID/maps`.

use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::path::PathBuf;

use bpfprof_pipeline::{FileKey, Mapping, ProcessScan};

use crate::os::limits::reason_for_open_error;

/// The largest hole that a linker leaves between two segments.
const MAX_HOLE_BYTES: u64 = 4 << 20;

/// Executable memory that lies among the mappings of a file, and is not that file's.
#[derive(Debug, PartialEq)]
pub struct Unbacked {
    pub addresses: Range<u64>,
    /// The file's mapping before the memory, or else the one after it.
    pub neighbour: Mapping,
}

/// Reads a process's executable mappings. Returns `None` if it has exited or may not be read, and
/// its samples are then counted as outside any mapping.
pub fn scan(pid: u32) -> Option<(ProcessScan, Vec<Unbacked>)> {
    let read_through = |tid: u32| {
        let file =
            std::fs::File::open(format!("/proc/{tid}/maps")).map_err(reason_for_open_error).ok()?;
        let lines = BufReader::new(file).split(b'\n').map_while(Result::ok);
        let (mappings, unbacked) = parse_all(lines);
        let executable = || super::executable_name(tid).map(Into::into);
        (!mappings.is_empty())
            .then(|| (ProcessScan { pid, tid, executable: executable(), mappings }, unbacked))
    };
    // Once a process's first thread has exited, only its other threads show its mappings.
    let other_threads = || super::threads(pid).into_iter().filter(|tid| *tid != pid).take(2);
    read_through(pid).or_else(|| other_threads().find_map(read_through))
}

fn parse_all(lines: impl Iterator<Item = Vec<u8>>) -> (Vec<Mapping>, Vec<Unbacked>) {
    let (mut mappings, mut unbacked) = (Vec::new(), Vec::new());
    // Only the lines around such memory are parsed, of those that are not executable.
    let (mut last_line, mut waiting) = (Vec::new(), None::<(Mapping, Option<Mapping>)>);
    for line in lines {
        if let Some((memory, before)) = waiting.take()
            && let Some(after) = parse_if(&line, |_| true)
            && ![0, memory.file.inode].contains(&after.file.inode)
            && after.file_offset != 0
            && after.start.wrapping_sub(memory.end) <= MAX_HOLE_BYTES
        {
            let neighbour = before.filter(|before| before.file == after.file).unwrap_or(after);
            unbacked.push(Unbacked { addresses: memory.start..memory.end, neighbour });
        }
        let mapping = parse(&line);
        // Huge pages belong to a file that has been deleted.
        let has_no_file =
            |mapping: &&Mapping| mapping.file.inode == 0 || line.ends_with(b" (deleted)");
        waiting = mapping
            .as_ref()
            .filter(has_no_file)
            .map(|memory| (memory.clone(), parse_if(&last_line, |_| true)));
        mappings.extend(mapping);
        last_line = line;
    }
    (mappings, unbacked)
}

/// Returns `None` if no file is mapped at `address`, or if the process has exited.
pub fn path_mapped_at(pid: u32, address: u64) -> Option<PathBuf> {
    let file = std::fs::File::open(format!("/proc/{pid}/maps")).ok()?;
    let lines = BufReader::new(file).split(b'\n').map_while(Result::ok);
    let mut mappings = lines.filter_map(|line| parse_if(&line, |_| true));
    let found = mappings.find(|mapping| (mapping.start..mapping.end).contains(&address))?;
    (found.file.inode != 0).then(|| PathBuf::from(&found.file.path))
}

/// Parses one line. Returns `None` for a mapping that is not executable, and for a malformed line,
/// which the kernel never writes.
pub fn parse(line: &[u8]) -> Option<Mapping> {
    parse_if(line, |permissions| permissions.contains('x'))
}

/// Like [`parse`], for the mappings whose permissions are wanted.
pub fn parse_if(line: &[u8], is_wanted: impl Fn(&str) -> bool) -> Option<Mapping> {
    let mut fields = line.splitn(6, |byte| *byte == b' ');
    let mut text = || str::from_utf8(fields.next()?).ok();
    let hex = |text: &str| u64::from_str_radix(text, 16).ok();
    let (start, end) = text()?.split_once('-')?;
    text().filter(|permissions| is_wanted(permissions))?;
    let file_offset = hex(text()?)?;
    let (major, minor) = text()?.split_once(':')?;
    let inode = text()?.parse().ok()?;
    let path = fields.next().unwrap_or_default().trim_ascii_start();
    let file = FileKey::new(hex(major)? as u32, hex(minor)? as u32, inode, path);
    Some(Mapping { start: hex(start)?, end: hex(end)?, file_offset, file, generation: 0 })
}

#[test]
fn paths_may_hold_anything() {
    let mapping =
        parse(b"7f00-8f00 r-xp 00002000 fe:01 42     /opt/my app\xff.so (deleted)").unwrap();
    let file = FileKey::new(0xfe, 1, 42, b"/opt/my app\xff.so");
    assert_eq!(
        mapping,
        Mapping { start: 0x7f00, end: 0x8f00, file_offset: 0x2000, file, generation: 0 }
    );
    assert_eq!(
        parse(b"1000-2000 rwxp 00000000 00:00 0 ").unwrap().file,
        FileKey::new(0, 0, 0, b"")
    );
    assert_eq!(parse(b"1000-2000 rw-p 00000000 00:00 0 [heap]"), None);
}

#[test]
fn memory_within_a_file_is_a_candidate_for_its_code_and_memory_between_files_is_not() {
    let maps = "1000-2000 r--p 00000000 fe:01 42 /app\n2000-4000 r-xp 00000000 00:0f 7 /anon_hugepage (deleted)
4000-5000 r--p 00003000 fe:01 42 /app\n5000-6000 rwxp 00000000 00:00 0 \n6000-7000 r--p 00000000 fe:01 43 /lib";
    let (mappings, unbacked) = parse_all(maps.lines().map(|line| line.into()));
    let found = Vec::from_iter(
        unbacked.iter().map(|found| (found.addresses.clone(), found.neighbour.start)),
    );
    assert_eq!((mappings.len(), found), (2, vec![(0x2000..0x4000, 0x1000)]));
}
