//! Unmaps the pages of files that a process has read and may never read again.
//!
//! Most of the code of the executable runs only at the start, and a binary is searched through only when it is first
//! seen. The pages stay in the page cache, so one that is needed again costs only a minor fault.

use std::fs::File;
use std::io::{Read, Seek};
use std::ops::Range;
use std::time::{Duration, Instant};

use rustix::mm::{Advice, madvise};

use super::resident::ResidentMemory;
use crate::procfs::maps;

const INTERVAL: Duration = Duration::from_secs(20);
/// The pages of parsed files are released sooner, once this much more is mapped. One fault may map a whole large folio, so a few
/// lookups in a large binary map much of it.
const MAX_GROWTH_BYTES: u64 = 4 << 20;

/// If a file of procfs cannot be opened or read, the pages stay mapped, which harms nothing.
pub struct FilePages {
    smaps: Option<File>,
    /// The start of the paths of the files to release.
    prefix: String,
    last_release: Instant,
    parsed: Option<ParsedFiles>,
}

/// The files that a worker maps in order to parse them. No page of theirs is ever changed, so they need not be checked in
/// `smaps`, which takes the kernel several times as long to write as `maps`.
struct ParsedFiles {
    maps: File,
    /// The mappings that the process had from its start, which may have been relocated.
    loaded: Vec<Range<usize>>,
    resident: ResidentMemory,
    /// How much of its files the process still had mapped after the last release.
    kept_bytes: u64,
}

impl FilePages {
    /// Is for a worker, which has one thread, and must call this before it enters its sandbox.
    pub fn of_all_files() -> Self {
        Self { parsed: ParsedFiles::open().ok(), ..Self::under("/".into()) }
    }

    /// Is for a process with several threads, of which another might replace any other mapping meanwhile.
    pub fn of_executable() -> Self {
        match std::env::current_exe() {
            Ok(path) => Self::under(path.to_string_lossy().into()),
            Err(_) => Self { smaps: None, ..Self::under(String::new()) },
        }
    }

    fn under(prefix: String) -> Self {
        let smaps = File::open("/proc/self/smaps").ok();
        Self { smaps, prefix, last_release: Instant::now(), parsed: None }
    }

    /// From now on, only the pages of parsed files are released, when they have grown.
    pub fn keep_executable(&mut self) {
        self.smaps = None;
    }

    pub fn release_if_due(&mut self) {
        if self.last_release.elapsed() >= INTERVAL {
            let smaps = self.smaps.iter().flat_map(read_again).next().unwrap_or_default();
            unchanged_files(&smaps, &self.prefix).into_iter().for_each(release);
            self.last_release = Instant::now();
        }
        self.parsed.iter_mut().for_each(|parsed| parsed.release_if_grown(&self.prefix));
    }
}

impl ParsedFiles {
    fn open() -> std::io::Result<Self> {
        let maps = File::open("/proc/self/maps")?;
        let text = read_again(&maps)?;
        let loaded = text.lines().filter_map(|line| read_only_file(line, "/")).collect();
        Ok(Self { maps, loaded, resident: ResidentMemory::open()?, kept_bytes: 0 })
    }

    fn release_if_grown(&mut self, prefix: &str) {
        let mapped_bytes = || self.resident.bytes_of_files().unwrap_or(0);
        let bytes = mapped_bytes();
        self.kept_bytes = self.kept_bytes.min(bytes);
        if bytes > self.kept_bytes + MAX_GROWTH_BYTES {
            let maps = read_again(&self.maps).unwrap_or_default();
            let files = maps.lines().filter_map(|line| read_only_file(line, prefix));
            files.filter(|mapping| !self.loaded.contains(mapping)).for_each(release);
            self.kept_bytes = mapped_bytes();
        }
    }
}

fn read_again(mut file: &File) -> std::io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

fn release(mapping: Range<usize>) {
    // SAFETY: the mapping is still there, cannot be written and has no page of its own, so it reads the same afterwards.
    let _ = unsafe { madvise(mapping.start as *mut _, mapping.len(), Advice::LinuxDontNeed) };
}

/// Returns the addresses of a line of `maps`, if that is a read-only mapping of a file whose path has this start.
fn read_only_file(line: &str, prefix: &str) -> Option<Range<usize>> {
    let mapping = maps::parse_if(line.as_bytes(), |rights| !rights.contains('w'))?;
    let has_prefix = mapping.file.path.as_encoded_bytes().starts_with(prefix.as_bytes());
    has_prefix.then_some(mapping.start as usize..mapping.end as usize)
}

/// Returns the read-only mappings of files in which no page has been copied, as one is by a relocation or a breakpoint.
fn unchanged_files(smaps: &str, prefix: &str) -> Vec<Range<usize>> {
    let (mut found, mut present) = (Vec::new(), None);
    for line in smaps.lines() {
        let mut fields = line.split_ascii_whitespace();
        match (fields.next(), fields.next()) {
            (Some("Anonymous:"), size) if size != Some("0") => present = None,
            (Some("Swap:"), Some("0")) => found.extend(present.take()),
            (Some(range), _) if !range.ends_with(':') => present = read_only_file(line, prefix),
            _ => {}
        }
    }
    found
}

#[test]
fn a_large_file_that_has_been_read_is_released_at_once_and_reads_the_same() {
    use std::io::Write;
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(&vec![7; 4 * MAX_GROWTH_BYTES as usize]).unwrap();
    let mut pages =
        FilePages { prefix: file.path().to_str().unwrap().into(), ..FilePages::of_all_files() };
    // SAFETY: nothing else has the file.
    let mapped = unsafe { memmap2::Mmap::map(file.as_file()) }.unwrap();
    let read = || mapped.iter().step_by(4096).all(|byte| *byte == 7);
    let is_resident = || {
        let smaps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let own = smaps.split_once(file.path().to_str().unwrap()).unwrap().1;
        own.split_once("Rss:").unwrap().1.split_whitespace().next() != Some("0")
    };
    assert!(read() && is_resident());
    pages.release_if_due();
    assert!(!is_resident() && read());
}

#[test]
fn a_mapping_that_was_there_from_the_start_keeps_its_relocations() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(4 * MAX_GROWTH_BYTES).unwrap();
    // SAFETY: nothing else has the file.
    let mut relocated = unsafe { memmap2::MmapOptions::new().map_copy(file.as_file()) }.unwrap();
    relocated[0] = 7;
    let relocated = relocated.make_read_only().unwrap();
    let mut pages =
        FilePages { prefix: file.path().to_str().unwrap().into(), ..FilePages::of_all_files() };
    let sum = || relocated.iter().step_by(4096).sum::<u8>();
    assert_eq!(sum(), 7);
    pages.release_if_due();
    assert!(pages.parsed.is_some_and(|parsed| parsed.kept_bytes > 0));
    assert_eq!(sum(), 7);
}

#[test]
fn only_a_mapping_that_equals_its_file_is_released() {
    let mapping = |start: u32, rights, path, [copied, swapped]: [u32; 2]| {
        format!(
            "{start:x}-{:x} {rights} 0 0:0 1  {path}\nAnonymous: {copied} kB\nSwap: {swapped} kB\n",
            start + 16
        )
    };
    let smaps = [
        mapping(16, "r-xp", "/bin/code", [0, 0]),
        mapping(32, "r--p", "/bin/relocated", [4, 0]),
        mapping(48, "rw-p", "/bin/data", [0, 0]),
        mapping(64, "r--s", "anon_inode:bpf-map", [0, 0]),
        mapping(80, "r--p", "", [0, 0]),
        mapping(96, "r--s", "/lib/read (deleted)", [0, 0]),
        mapping(112, "r--p", "/lib/relocated-and-swapped-out", [0, 4]),
    ];
    assert_eq!(unchanged_files(&smaps.concat(), "/"), [16..32, 96..112]);
}
