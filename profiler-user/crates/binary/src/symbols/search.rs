//! Finds the files that hold a binary's debug info.
//!
//! A path that the binary gives is followed only within its process's root. In our own folders a
//! file is looked up by build id or by bare name. Either way, it is used only if it is of the same build.
//! Most candidates do not exist, so one that cannot be opened is simply passed over.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bpfprof_profile::Unnamed;
use object::Object;
use rustc_hash::FxHashMap;

use super::protocol::BinaryDescription;
use super::protocol::{FileRequest, SYSTEM_FOLDER};
use crate::image::Image;

/// A file with no build id is checked by reading all of it.
const MAX_CHECKSUMMED_BYTES: usize = 1 << 30;

/// Maps a build id to the numbers of the files in one folder that have it.
type BuildIdIndex = FxHashMap<String, Vec<usize>>;
type OpenFile = dyn Fn(FileRequest) -> Result<File, Unnamed>;

pub struct DebugFileSearch {
    open: Box<OpenFile>,
    /// The binary's path, within its process's root.
    path: PathBuf,
    folders: std::ops::Range<usize>,
}

fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

impl DebugFileSearch {
    pub fn new(
        description: &BinaryDescription,
        open: impl Fn(FileRequest) -> Result<File, Unnamed> + 'static,
    ) -> Self {
        let (path, folders) = (path(&description.path).to_owned(), 0..description.folders);
        Self { open: Box::new(open), path, folders }
    }

    /// A search that finds no file.
    pub fn nowhere() -> Self {
        Self::new(&BinaryDescription::default(), |_| Err(Unnamed::FileGone))
    }

    pub fn image(&self, wanted: FileRequest) -> Result<Image, Unnamed> {
        Image::map((self.open)(wanted)?)
    }

    pub fn in_root(&self, path: &Path) -> Option<Image> {
        self.image(FileRequest::InRoot(path.into())).ok()
    }

    /// Returns the files that `path` may mean, when it is taken relative to the binary's folder.
    pub fn near(&self, path: &Path) -> impl Iterator<Item = Image> {
        let name = path.file_name().unwrap_or_default().to_owned();
        let in_root = [self.path.with_file_name("").join(path), self.path.with_file_name(&name)];
        let in_root = in_root.into_iter().filter_map(|path| self.in_root(&path));
        let in_folder =
            move |folder| self.image(FileRequest::InFolder { folder, path: name.clone() }).ok();
        in_root.chain(self.folders.clone().filter_map(in_folder))
    }

    pub fn dwarf_packages(&self) -> impl Iterator<Item = Image> {
        Vec::from_iter(self.near(&self.path.with_added_extension("dwp"))).into_iter()
    }

    /// Returns the first file with this build id for which `usable` holds.
    pub fn by_build_id(&self, id: &str, usable: impl Fn(&Image) -> bool) -> Option<Image> {
        if !id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return None;
        }
        let (first, rest) = id.split_at_checked(2)?;
        let standard = format!(".build-id/{first}/{rest}.debug");
        let system = Path::new(SYSTEM_FOLDER).join(&standard);
        // The second is the layout of debuginfod's cache, and the rest are that of perf's.
        let in_perfs =
            ["debug", "elf", "vdso"].map(|name| format!(".build-id/{first}/{rest}/{name}"));
        let layouts = [&[standard.clone(), format!("{id}/debuginfo")][..], &in_perfs].concat();
        let guessed = self.folders.clone().flat_map(|folder| {
            layouts.iter().map(move |path| FileRequest::InFolder { folder, path: path.into() })
        });
        let indexed = self.folders.clone().flat_map(|folder| {
            let numbers = self.index(folder).get(id).cloned().unwrap_or_default();
            numbers.into_iter().map(move |number| FileRequest::Listed { folder, number })
        });
        let ours =
            guessed.chain([FileRequest::InSystemFolder(standard.clone().into())]).chain(indexed);
        let ours = ours.filter_map(|wanted| self.image(wanted).ok());
        self.in_root(&system)
            .into_iter()
            .chain(ours)
            .find(|image| image.build_id == id && usable(image))
    }

    /// Returns a file of this build that has its machine code. Without a build id, the file is taken by its name.
    pub fn with_code(&self, build_id: &str) -> Option<Image> {
        // A separate debug file has the section, and none of its bytes.
        let has_code =
            |image: &Image| image.section(".text").is_some_and(|text| !text.bytes().is_empty());
        let named =
            self.near(&self.path).filter(|file| file.build_id == build_id && has_code(file));
        named.last().or_else(|| self.by_build_id(build_id, has_code))
    }

    /// Finds the separate debug file of a binary. `image` is `None` if only its build id is known.
    pub fn debug_file(&self, image: Option<&Image>, build_id: &str) -> Option<Image> {
        (self.by_build_id(build_id, |file| file.has(".debug_info")))
            .or_else(|| self.by_debug_link(image?))
            .or_else(|| self.by_build_id(build_id, |file| file.has(".symtab")))
            // Even a stripped copy has what the process's own file would have given.
            .or_else(|| self.by_build_id(build_id, |_| true).filter(|_| image.is_none()))
    }

    fn by_debug_link(&self, image: &Image) -> Option<Image> {
        let elf = image.elf()?;
        let (name, checksum) = elf.gnu_debuglink().ok()??;
        let (name, folder) = (path(name), self.path.with_file_name(""));
        let under_system =
            Path::new(SYSTEM_FOLDER).join(folder.strip_prefix("/").unwrap_or(&folder));
        let elsewhere = [folder.join(".debug").join(name), under_system.join(name)];
        let belongs = |found: &Image| match image.build_id.is_empty() || found.build_id.is_empty() {
            false => found.build_id == image.build_id,
            true if found.bytes.len() > MAX_CHECKSUMMED_BYTES => false,
            true => {
                let mut crc = flate2::Crc::new();
                crc.update(&found.bytes);
                crc.sum() == checksum
            }
        };
        // A debug link often has the name of the binary itself, which must not count as its debug file.
        let mut found =
            self.near(name).chain(elsewhere.iter().filter_map(|path| self.in_root(path)));
        found.find(|file| (file.has(".debug_info") || file.has(".symtab")) && belongs(file))
    }

    /// Indexes the ELF files under a folder. A worker has one list of folders, and reads each of them once.
    fn index(&self, folder: usize) -> Rc<BuildIdIndex> {
        thread_local!(static INDEXES: RefCell<FxHashMap<usize, Rc<BuildIdIndex>>> = RefCell::default());
        let read = || {
            let mut index = BuildIdIndex::default();
            for number in 0.. {
                match self.image(FileRequest::Listed { folder, number }) {
                    Ok(image) => index.entry(image.build_id).or_default().push(number),
                    Err(Unnamed::FileUnreadable) => {}
                    Err(_) => break,
                }
            }
            Rc::new(index)
        };
        INDEXES.with_borrow_mut(|indexes| indexes.entry(folder).or_insert_with(read).clone())
    }
}
