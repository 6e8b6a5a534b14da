//! Unmaps the pages of files that a long-lived process has read and may never read again.
//!
//! Most of the code of the executable runs only at the start, and a binary is searched through only when it is first
//! seen. The pages stay in the page cache, so one that is needed again costs only a minor fault.

use std::fs::File;
use std::io::Seek;
use std::time::{Duration, Instant};

use rustix::mm::{Advice, madvise};

const INTERVAL: Duration = Duration::from_secs(20);

pub struct FilePages {
    /// Without it the pages stay mapped, which harms nothing.
    smaps: Option<File>,
    /// The start of the paths of the files to release.
    prefix: String,
    last_release: Instant,
}

impl FilePages {
    /// Is for a worker, which has one thread, and must call this before it enters its sandbox.
    pub fn of_all_files() -> Self {
        Self {
            smaps: File::open("/proc/self/smaps").ok(),
            prefix: "/".into(),
            last_release: Instant::now(),
        }
    }

    /// Is for a process with several threads, of which another might replace any other mapping meanwhile.
    pub fn of_executable() -> Self {
        match std::env::current_exe() {
            Ok(path) => Self { prefix: path.to_string_lossy().into(), ..Self::of_all_files() },
            Err(_) => Self { smaps: None, ..Self::of_all_files() },
        }
    }

    pub fn release_if_due(&mut self) {
        let Some(smaps) = self.smaps.as_mut().filter(|_| self.last_release.elapsed() >= INTERVAL)
        else {
            return;
        };
        self.last_release = Instant::now();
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
