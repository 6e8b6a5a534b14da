//! Reads `/proc/PID/maps`.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;

use bpfprof_pipeline::{FileKey, Mapping, ProcessScan};

use crate::os::limits::reason_for_open_error;

/// Reads a process's executable mappings. Returns `None` if it has exited or may not be read, and
/// its samples are then counted as outside any mapping.
pub fn scan(pid: u32) -> Option<ProcessScan> {
    let read_through = |tid: u32| {
        let file =
            std::fs::File::open(format!("/proc/{tid}/maps")).map_err(reason_for_open_error).ok()?;
        let lines = BufReader::new(file).split(b'\n').map_while(Result::ok);
        let mappings = Vec::from_iter(lines.filter_map(|line| parse(&line)));
        let executable = || super::executable_name(tid).map(Into::into);
        (!mappings.is_empty()).then(|| ProcessScan { pid, tid, executable: executable(), mappings })
    };
    // Once a process's first thread has exited, only its other threads show its mappings.
    let other_threads = || super::threads(pid).into_iter().filter(|tid| *tid != pid).take(2);
    read_through(pid).or_else(|| other_threads().find_map(read_through))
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

fn parse_if(line: &[u8], is_wanted: impl Fn(&str) -> bool) -> Option<Mapping> {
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
