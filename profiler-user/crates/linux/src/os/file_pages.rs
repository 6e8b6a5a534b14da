//! Unmaps the pages of files that a long-lived process has read and may never read again.
//!
//! Most of the code of the executable runs only at the start, and a binary is searched through only when it is first
//! seen. The pages stay in the page cache, so one that is needed again costs only a minor fault.

use std::fs::File;
use std::io::Seek;
use std::time::{Duration, Instant};

use rustix::mm::{Advice, madvise};

use super::resident::ResidentMemory;

const INTERVAL: Duration = Duration::from_secs(20);
/// Pages are released sooner once this much more is mapped. One fault may map a whole large folio, so a few lookups in a
/// large binary map much of it.
const MAX_GROWTH_BYTES: u64 = 4 << 20;

pub struct FilePages {
    /// Without it the pages stay mapped, which harms nothing.
    smaps: Option<File>,
    /// The start of the paths of the files to release.
    prefix: String,
    last_release: Instant,
    resident: Option<ResidentMemory>,
    /// How much of its files the process still had mapped after the last release.
    kept_bytes: u64,
}

impl FilePages {
    /// Is for a worker, which has one thread, and must call this before it enters its sandbox.
    pub fn of_all_files() -> Self {
        Self {
            smaps: File::open("/proc/self/smaps").ok(),
            prefix: "/".into(),
            last_release: Instant::now(),
            resident: ResidentMemory::open().ok(),
            kept_bytes: 0,
        }
    }

    /// Is for a process with several threads, of which another might replace any other mapping meanwhile.
    pub fn of_executable() -> Self {
        match std::env::current_exe() {
            Ok(path) => Self { prefix: path.to_string_lossy().into(), ..Self::of_all_files() },
            Err(_) => Self { smaps: None, ..Self::of_all_files() },
        }
    }

    fn mapped_bytes(&self) -> u64 {
        self.resident.as_ref().and_then(ResidentMemory::bytes_of_files).unwrap_or(0)
    }

    pub fn release_if_due(&mut self) {
        if self.last_release.elapsed() >= INTERVAL
            || self.mapped_bytes() > self.kept_bytes + MAX_GROWTH_BYTES
        {
            self.release();
            (self.last_release, self.kept_bytes) = (Instant::now(), self.mapped_bytes());
        }
    }

    fn release(&mut self) {
        let Some(smaps) = &mut self.smaps else { return };
        let mut bytes = Vec::new();
        if smaps.rewind().and_then(|()| std::io::Read::read_to_end(smaps, &mut bytes)).is_ok() {
            for (start, end) in unchanged_files(&String::from_utf8_lossy(&bytes), &self.prefix) {
                // SAFETY: the mapping is still there, cannot be written and has no page of its own, so it reads the same afterwards.
                let _ = unsafe { madvise(start as *mut _, end - start, Advice::LinuxDontNeed) };
            }
        }
    }
}

/// Returns the read-only mappings of files in which no page has been copied, as one is by a relocation or a breakpoint.
fn unchanged_files(smaps: &str, prefix: &str) -> Vec<(usize, usize)> {
    let (mut found, mut present) = (Vec::new(), None);
    for line in smaps.lines() {
        let mut fields = line.split_ascii_whitespace();
        match (fields.next(), fields.next()) {
            (Some("Anonymous:"), size) if size != Some("0") => present = None,
            (Some("Swap:"), Some("0")) => found.extend(present.take()),
            (Some(range), Some(rights)) if !range.ends_with(':') => {
                let is_wanted = !rights.contains('w')
                    && fields.nth(3).is_some_and(|path| path.starts_with(prefix));
                let number = |digits| usize::from_str_radix(digits, 16).ok();
                present = range
                    .split_once('-')
                    .filter(|_| is_wanted)
                    .and_then(|(start, end)| number(start).zip(number(end)));
            }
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
    // SAFETY: nothing else has the file.
    let mapped = unsafe { memmap2::Mmap::map(file.as_file()) }.unwrap();
    let read = || mapped.iter().step_by(4096).all(|byte| *byte == 7);
    let mut pages =
        FilePages { prefix: file.path().to_str().unwrap().into(), ..FilePages::of_all_files() };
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
    assert_eq!(unchanged_files(&smaps.concat(), "/"), [(16, 32), (96, 112)]);
}
