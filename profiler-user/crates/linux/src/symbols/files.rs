//! Opens the files that may hold a binary's symbols. The worker that requests them is not trusted,
//! so it gets only ELF files, and only from the binary's root and from the folders of debug files.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, OnceLock};

use bpfprof_binary::symbols::{
    BinaryDescription, DebugFileSearch, FileRequest, MachineCode, SYSTEM_FOLDER,
};
use bpfprof_profile::{Module, Unnamed};

use crate::files::HeldFile;
use crate::os::files::{
    RootDir, open_for_owner, open_path, open_path_as_user, proc_fd_path, reopen_regular,
};
use crate::os::limits::reason_for_open_error;

/// At most this many entries of one `--debug-dir` are searched for a file whose name cannot be
/// guessed.
const MAX_LISTED_ENTRIES: usize = 20_000;

/// The folders that the user gave, each with its files once they have been listed.
pub struct DebugFolders(Vec<(PathBuf, OnceLock<Vec<PathBuf>>)>);

/// The places from which files may be opened for one binary.
pub struct Candidates {
    pub binary: Option<Arc<HeldFile>>,
    pub root: Option<Arc<RootDir>>,
    pub folders: Arc<DebugFolders>,
}

impl DebugFolders {
    pub fn new(folders: impl IntoIterator<Item = PathBuf>) -> Arc<Self> {
        Arc::new(Self(folders.into_iter().map(|folder| (folder, OnceLock::new())).collect()))
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }
}

impl Candidates {
    pub fn open(&self, wanted: FileRequest) -> Result<File, Unnamed> {
        let folder = |index: usize| self.folders.0.get(index).ok_or(Unnamed::FileGone);
        let file = match wanted {
            FileRequest::Binary => self.binary.as_ref().ok_or(Unnamed::FileGone)?.open()?,
            FileRequest::InRoot(path) => {
                let root = self.root.as_ref().ok_or(Unnamed::FileGone)?;
                let owner = self.binary.as_ref().and_then(|binary| Some(binary.status()?.stx_uid));
                open_for_owner(|| root.open_path(path.as_ref()), owner.as_slice())
                    .map_err(reason_for_open_error)?
            }
            FileRequest::InSystemFolder(path) => open_under(SYSTEM_FOLDER.as_ref(), path.as_ref())?,
            FileRequest::InFolder { folder: index, path } => {
                open_under(&folder(index)?.0, path.as_ref())?
            }
            FileRequest::Listed { folder: index, number } => {
                let (top, listed) = folder(index)?;
                let path = listed.get_or_init(|| list(top)).get(number).ok_or(Unnamed::FileGone)?;
                open_under(top, path).or(Err(Unnamed::FileUnreadable))?
            }
        };
        let mut magic = [0; 4];
        let is_elf = file.read_exact_at(&mut magic, 0).is_ok() && magic == object::elf::ELFMAG;
        if is_elf { Ok(file) } else { Err(Unnamed::FileUnreadable) }
    }
}

/// Looks for a build on this machine, and in the folders that the user gave.
pub struct BuildSearch(Arc<Candidates>);

impl BuildSearch {
    pub fn new(folders: &[PathBuf]) -> anyhow::Result<Self> {
        let root = Some(Arc::new(RootDir(open_path("/")?)));
        Ok(Self(Arc::new(Candidates {
            binary: None,
            root,
            folders: DebugFolders::new(folders.to_vec()),
        })))
    }

    fn near(&self, path: &Path) -> DebugFileSearch {
        let description = BinaryDescription {
            path: path.as_os_str().as_encoded_bytes().into(),
            folders: self.0.folders.count(),
            ..BinaryDescription::default()
        };
        let candidates = self.0.clone();
        DebugFileSearch::new(&description, move |wanted| candidates.open(wanted))
    }

    /// Returns a file that has the machine code of the build that was at `path`.
    pub fn file_with_code(&self, path: &Path, build_id: &str) -> Option<File> {
        self.near(path).with_code(build_id)?.into_file()
    }
}

/// Opens the machine code of a stored profile's module, from any file that has the same build id.
pub fn open_code(module: &Module, debug_dirs: &[PathBuf]) -> anyhow::Result<MachineCode> {
    MachineCode::open(module, BuildSearch::new(debug_dirs)?.near(module.path.as_ref()))
}

fn open_under(folder: &Path, path: &Path) -> Result<File, Unnamed> {
    if !path.components().all(|part| matches!(part, Component::Normal(_))) {
        return Err(Unnamed::Denied);
    }
    let located = open_path_as_user(folder.join(path)).map_err(reason_for_open_error)?;
    reopen_regular(located.as_fd()).map_err(reason_for_open_error)
}

/// Returns the relative paths of all files under `top`.
fn list(top: &Path) -> Vec<PathBuf> {
    let (mut files, mut folders, mut seen) = (Vec::new(), vec![PathBuf::new()], 0);
    while let Some(folder) = folders.pop() {
        let Ok(located) = open_path_as_user(top.join(&folder)) else { continue };
        let entries = std::fs::read_dir(proc_fd_path(&located)).into_iter().flatten().flatten();
        for entry in entries.take(MAX_LISTED_ENTRIES - seen) {
            seen += 1;
            let is_folder = entry.file_type().is_ok_and(|kind| kind.is_dir());
            if is_folder { &mut folders } else { &mut files }.push(folder.join(entry.file_name()));
        }
    }
    files
}

#[test]
fn a_worker_gets_only_elf_files_and_none_from_outside_its_folders() {
    let top = tempfile::tempdir().unwrap();
    let path = |name| top.path().join(name);
    std::fs::create_dir(path("debug")).unwrap();
    for (name, bytes) in
        [("debug/elf", "\x7fELF"), ("debug/text", "secret"), ("outside", "\x7fELF")]
    {
        std::fs::write(path(name), bytes).unwrap();
    }
    let candidates =
        Candidates { binary: None, root: None, folders: DebugFolders::new([path("debug")]) };
    let opens = |path: PathBuf| {
        candidates.open(FileRequest::InFolder { folder: 0, path: path.into() }).is_ok()
    };
    let paths = ["elf".into(), "text".into(), "../outside".into(), path("outside")];
    assert_eq!(paths.map(opens), [true, false, false, false]);
}
