//! Finds the very builds that perf's recording has mapped.

use std::cell::OnceCell;
use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::SystemTime;

use bpfprof_binary::Image;
use bpfprof_pipeline::{FileId, FileKey, MappedFile, Mapping};
use bpfprof_profile::Unnamed;
use bpfprof_runtimes::RuntimeId;
use rustc_hash::FxHashMap;

use super::records::Header;
use crate::files::{HeldFile, VDSO, has_generation, is_anonymous, is_file, own_vdso};
use crate::os::files::{RootDir, open_path, reopen_regular};
use crate::os::limits;
use crate::symbols::BuildSearch;

/// A file is looked for only once a sample has a frame in it.
pub struct RecordedFile {
    id: FileId,
    mapping: Mapping,
    runtime: Option<RuntimeId>,
    found: OnceCell<Arc<HeldFile>>,
}

/// The pipeline's handle on a file.
#[derive(Clone)]
pub struct FileHandle(Rc<RecordedFile>);

impl MappedFile for FileHandle {
    fn id(&self) -> FileId {
        self.0.id
    }

    fn path(&self) -> &Path {
        Path::new(&self.0.mapping.file.path)
    }

    fn runtime(&self) -> Option<RuntimeId> {
        self.0.runtime
    }
}

pub struct RecordedFiles {
    files: FxHashMap<(FileKey, u32), FileHandle>,
    /// Those of `--debug-dir`, and then perf's cache of builds.
    folders: Vec<PathBuf>,
    search: BuildSearch,
    root: Arc<RootDir>,
    written: SystemTime,
    is_of_this_kernel: bool,
}

impl RecordedFiles {
    /// The recording was `written` at that time.
    pub fn new(
        header: &Header,
        written: SystemTime,
        debug_dirs: &[PathBuf],
    ) -> anyhow::Result<Self> {
        let in_home = || Some(std::env::home_dir()?.join(".debug"));
        let cache = std::env::var_os("PERF_BUILDID_DIR").map(PathBuf::from).or_else(in_home);
        let folders = Vec::from_iter(debug_dirs.iter().cloned().chain(cache));
        Ok(Self {
            files: FxHashMap::default(),
            search: BuildSearch::new(&folders)?,
            folders,
            root: Arc::new(RootDir(open_path("/")?)),
            written,
            is_of_this_kernel: header.is_of_this_kernel(),
        })
    }

    pub fn folders(&self) -> &[PathBuf] {
        &self.folders
    }

    /// Returns `None` for anonymous memory.
    pub fn handle(&mut self, mapping: &Mapping) -> Option<FileHandle> {
        let path = mapping.file.path.as_encoded_bytes();
        if mapping.file.path != VDSO
            && (!path.starts_with(b"/")
                || path.starts_with(b"//")
                || is_anonymous(&mapping.file.path))
        {
            return None;
        }
        let id = FileId(self.files.len() as u64);
        let new = || {
            FileHandle(Rc::new(RecordedFile {
                id,
                mapping: mapping.clone(),
                runtime: RuntimeId::of_file(mapping.file.path.as_ref()),
                found: OnceCell::new(),
            }))
        };
        Some(
            self.files
                .entry((mapping.file.clone(), mapping.generation))
                .or_insert_with(new)
                .clone(),
        )
    }

    pub fn open<'a>(&self, file: &'a FileHandle) -> &'a Arc<HeldFile> {
        file.0.found.get_or_init(|| {
            let (id, path) = (file.id(), file.path().to_owned());
            let held =
                self.find(&file.0.mapping).and_then(|found| HeldFile::opened(found, path.clone()));
            Arc::new(match held {
                Some(held) => held.known_as(id, self.root.clone()),
                None if limits::check_free_descriptors(1).is_err() => {
                    HeldFile::missing(id, path, Unnamed::OpenFileLimit)
                }
                None => HeldFile::missing(id, path, Unnamed::BuildNotFound),
            })
        })
    }

    fn find(&self, mapping: &Mapping) -> Option<File> {
        let key = &mapping.file;
        if key.path == VDSO {
            // perf has one entry for the vDSO, which is that of 64-bit programs.
            if mapping.start < 1 << 32 {
                return None;
            }
            let own = File::from(own_vdso()?);
            let is_same = |own: Image| {
                own.build_id == key.build_id || key.build_id.is_empty() && self.is_of_this_kernel
            };
            if Image::map(own.try_clone().ok()?).is_ok_and(is_same) {
                return Some(own);
            }
        }
        if !key.build_id.is_empty() {
            return self.search.file_with_code(Path::new(&key.path), &key.build_id);
        }
        // Without a build id, only the same inode will do, and only if it has not been written since.
        let located = open_path(&key.path)
            .ok()
            .filter(|fd| is_file(fd, key) && has_generation(fd, mapping.generation))?;
        let file = reopen_regular(located.as_fd()).ok()?;
        (file.metadata().ok()?.modified().ok()? <= self.written).then_some(file)
    }
}
