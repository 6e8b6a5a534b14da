//! Finds the files that hold a binary's debug info.
//!
//! A path that the binary gives is followed only within its process's root. In our own folders a
//! file is looked up by build id or by bare name. Either way it is used only if it is of that build.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bpfprof_profile::Unnamed;
use object::Object;
use rustc_hash::FxHashMap;

use super::protocol::Description;
use super::protocol::{SYSTEM_FOLDER, Wanted};
use crate::image::Image;

/// A file with no build id is checked by reading all of it.
const MAX_CHECKSUMMED_BYTES: usize = 1 << 30;

/// By build id, the numbers of a folder's files.
type Index = FxHashMap<String, Vec<usize>>;
type Open = dyn Fn(Wanted) -> Result<File, Unnamed>;

pub struct Search {
    open: Box<Open>,
    /// The binary's, within the root.
    path: PathBuf,
    folders: std::ops::Range<usize>,
}

fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

impl Search {
    pub fn new(
        description: &Description,
        open: impl Fn(Wanted) -> Result<File, Unnamed> + 'static,
    ) -> Self {
        let (path, folders) = (path(&description.path).to_owned(), 0..description.folders);
        Self { open: Box::new(open), path, folders }
    }

    pub fn image(&self, wanted: Wanted) -> Result<Image, Unnamed> {
        Image::of((self.open)(wanted)?).ok_or(Unnamed::FileUnreadable)
    }

    pub fn in_root(&self, path: &Path) -> Option<Image> {
        self.image(Wanted::InRoot(path.into())).ok()
    }

    /// The files that `path`, taken from the binary's folder, may mean.
    pub fn near(&self, path: &Path) -> impl Iterator<Item = Image> {
        let name = path.file_name().unwrap_or_default().to_owned();
        let in_root = [self.path.with_file_name("").join(path), self.path.with_file_name(&name)];
        let in_root = in_root.into_iter().filter_map(|path| self.in_root(&path));
        let in_folder =
            move |folder| self.image(Wanted::InFolder { folder, path: name.clone() }).ok();
        in_root.chain(self.folders.clone().filter_map(in_folder))
    }

    pub fn dwarf_packages(&self) -> impl Iterator<Item = Image> {
        Vec::from_iter(self.near(&self.path.with_added_extension("dwp"))).into_iter()
    }

    /// Files of this build: `usable` says which are good enough.
    pub fn by_build_id(&self, id: &str, usable: impl Fn(&Image) -> bool) -> Option<Image> {
        id.bytes().all(|byte| byte.is_ascii_hexdigit()).then_some(())?;
        let (first, rest) = id.split_at_checked(2)?;
        let standard = format!(".build-id/{first}/{rest}.debug");
        let system = Path::new(SYSTEM_FOLDER).join(&standard);
        let in_cache = format!("{id}/debuginfo");
        let guessed = self.folders.clone().flat_map(|folder| {
            [&standard, &in_cache].map(|path| Wanted::InFolder { folder, path: path.into() })
        });
        let indexed = self.folders.clone().flat_map(|folder| {
            let numbers = self.index(folder).get(id).cloned().unwrap_or_default();
            numbers.into_iter().map(move |number| Wanted::Listed { folder, number })
        });
        let ours = guessed.chain([Wanted::InSystemFolder(standard.clone().into())]).chain(indexed);
        let ours = ours.filter_map(|wanted| self.image(wanted).ok());
        self.in_root(&system)
            .into_iter()
            .chain(ours)
            .find(|image| image.build_id == id && usable(image))
    }

    /// The separate debug file of a binary, of which `image` is at hand or only `build_id` known.
    pub fn debug_file(&self, image: Option<&Image>, build_id: &str) -> Option<Image> {
        (self.by_build_id(build_id, |it| it.has(".debug_info")))
            .or_else(|| self.by_debug_link(image?))
            .or_else(|| self.by_build_id(build_id, |it| it.has(".symtab")))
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
        // A link often has the name of the binary itself.
        let mut found =
            self.near(name).chain(elsewhere.iter().filter_map(|path| self.in_root(path)));
        found.find(|it| (it.has(".debug_info") || it.has(".symtab")) && belongs(it))
    }

    /// The ELF files under a folder. A process has one list of folders, and reads each of them once.
    fn index(&self, folder: usize) -> Rc<Index> {
        thread_local!(static INDEXES: RefCell<FxHashMap<usize, Rc<Index>>> = RefCell::default());
        let read = || {
            let mut index = Index::default();
            for number in 0.. {
                match self.image(Wanted::Listed { folder, number }) {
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
