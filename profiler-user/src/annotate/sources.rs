//! Lines of source files.

use std::io::Read;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;

use crate::os::files::{locate, open_regular};

const MAX_FILE_BYTES: u64 = 16 << 20;

pub struct Sources<'a> {
    folders: &'a [PathBuf],
    files: FxHashMap<String, Option<Vec<String>>>,
}

impl<'a> Sources<'a> {
    pub fn new(folders: &'a [PathBuf]) -> Self {
        Self { folders, files: FxHashMap::default() }
    }

    /// Empty if the file is not found.
    pub fn line(&mut self, file: &str, number: u32) -> &str {
        let lines = self.files.entry(file.into()).or_insert_with(|| {
            // The path from the build machine, with more and more of its start left off.
            let ends = file.match_indices('/').map(|(at, _)| file[at..].trim_start_matches('/'));
            let ends = [file.trim_start_matches('/')].into_iter().chain(ends);
            let moved =
                ends.flat_map(|end| self.folders.iter().map(move |folder| folder.join(end)));
            moved.chain([file.into()]).find_map(|path| read(&path))
        });
        let line = || lines.as_ref()?.get(number.checked_sub(1)? as usize);
        line().map_or("", |line| line)
    }

    pub fn missing(&self) -> Option<&str> {
        self.files.iter().filter(|(_, lines)| lines.is_none()).map(|(file, _)| file.as_str()).min()
    }
}

fn read(path: &Path) -> Option<Vec<String>> {
    let located = locate(path).ok()?;
    let (file, mut bytes) = (open_regular(located.as_fd()).ok()?, Vec::new());
    // The files of procfs, some of which never end, have no size.
    let size = file.metadata().ok()?.len().min(MAX_FILE_BYTES);
    file.take(size).read_to_end(&mut bytes).ok()?;
    Some(
        String::from_utf8_lossy(&bytes)
            .lines()
            .map(|line| line.trim().replace('\t', " "))
            .collect(),
    )
}
