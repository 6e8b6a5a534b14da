//! Reads lines of source files.

use std::io::Read;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use bpfprof_linux::os::files::{open_path, reopen_regular};
use rustc_hash::FxHashMap;

const MAX_FILE_BYTES: u64 = 16 << 20;

pub struct SourceFiles<'a> {
    folders: &'a [PathBuf],
    files: FxHashMap<String, Option<Vec<String>>>,
}

impl<'a> SourceFiles<'a> {
    pub fn new(folders: &'a [PathBuf]) -> Self {
        Self { folders, files: FxHashMap::default() }
    }

    fn lines(&mut self, file: &str) -> Option<&[String]> {
        let lines = self.files.entry(file.into()).or_insert_with(|| {
            // The path is that of the build machine, so ever shorter suffixes of it are tried.
            let ends = file.match_indices('/').map(|(at, _)| file[at..].trim_start_matches('/'));
            let ends = [file.trim_start_matches('/')].into_iter().chain(ends);
            let moved =
                ends.flat_map(|end| self.folders.iter().map(move |folder| folder.join(end)));
            moved.chain([file.into()]).find_map(|path| read(&path))
        });
        lines.as_deref()
    }

    /// Returns one line of a source file, with its indentation. It is empty if the file is not found.
    pub fn line(&mut self, file: &str, number: u32) -> &str {
        let line = self.lines(file).and_then(|lines| lines.get(number.checked_sub(1)? as usize));
        line.map_or("", |line| line)
    }

    /// Returns how many lines a source file has.
    pub fn length(&mut self, file: &str) -> Option<u32> {
        Some(self.lines(file)?.len() as u32)
    }

    pub fn missing(&self) -> Option<&str> {
        self.files.iter().filter(|(_, lines)| lines.is_none()).map(|(file, _)| file.as_str()).min()
    }
}

/// Returns `None` if the file cannot be read. The listing then shows line numbers without their
/// text.
fn read(path: &Path) -> Option<Vec<String>> {
    let located = open_path(path).ok()?;
    let (file, mut bytes) = (reopen_regular(located.as_fd()).ok()?, Vec::new());
    // Reading stops at the file's stated size, because some files of procfs never end.
    let size = file.metadata().ok()?.len().min(MAX_FILE_BYTES);
    file.take(size).read_to_end(&mut bytes).ok()?;
    Some(
        String::from_utf8_lossy(&bytes)
            .lines()
            .map(|line| line.trim_end().replace('\t', "    "))
            .collect(),
    )
}
