//! Opens files in two steps, because opening a FIFO or a device could block or have side effects.
//! The first step gets an `O_PATH` descriptor, which only refers to the file. The second reopens
//! that descriptor for reading, if it is a regular file.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Statx, StatxFlags, open, openat, openat2,
    statx,
};

use super::capabilities;

const O_PATH_FLAGS: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// Returns an `O_PATH` descriptor for a trusted path, meaning one that bpfprof chose.
pub fn open_path(path: impl AsRef<Path>) -> rustix::io::Result<OwnedFd> {
    open(path.as_ref(), O_PATH_FLAGS, Mode::empty())
}

/// Returns an `O_PATH` descriptor for an entry of `folder`. A symlink is not followed, so the
/// descriptor then refers to the link itself.
pub fn open_path_nofollow(
    folder: impl AsFd,
    name: impl AsRef<Path>,
) -> rustix::io::Result<OwnedFd> {
    openat(folder, name.as_ref(), O_PATH_FLAGS | OFlags::NOFOLLOW, Mode::empty())
}

/// Returns an `O_PATH` descriptor for a path that the user gave, using only the user's own
/// permissions.
///
/// Under `/proc/PID/root`, symlinks resolve as they would for that process. While capabilities are
/// lent, no magic link is followed, because those in `/proc/self/fd` lead to files that were opened
/// with the capabilities.
pub fn open_path_as_user(path: impl AsRef<Path>) -> rustix::io::Result<OwnedFd> {
    let path = path.as_ref();
    if capabilities::are_lent() {
        let _user = capabilities::lower();
        return openat2(CWD, path, O_PATH_FLAGS, Mode::empty(), ResolveFlags::NO_MAGICLINKS);
    }
    let is_process_root =
        |dir: &&Path| dir.ends_with("root") && dir.ancestors().nth(2) == Some(Path::new("/proc"));
    if let Some(root) = path.ancestors().find(is_process_root)
        && let Ok(relative) = path.strip_prefix(root)
    {
        return RootDir(open_path(root)?).open_path(&Path::new("/").join(relative));
    }
    open_path(path)
}

/// Fails unless `path` is a folder that the user's own permissions can reach.
pub fn check_folder(path: &Path) -> io::Result<()> {
    match FileType::from_raw_mode(rustix::fs::fstat(open_path_as_user(path)?)?.st_mode) {
        FileType::Directory => Ok(()),
        _ => Err(rustix::io::Errno::NOTDIR.into()),
    }
}

/// Opens a path that the user gave for reading, with the user's own permissions. It may be a file
/// of any type.
pub fn open_as_user(path: &Path) -> io::Result<File> {
    let _user = capabilities::lower();
    File::open(proc_fd_path(&open_path_as_user(path)?))
}

/// An `O_PATH` descriptor for the root directory of some process.
#[derive(Debug)]
pub struct RootDir(pub OwnedFd);

impl RootDir {
    /// Returns an `O_PATH` descriptor for `path`, resolved as if this directory were `/`. No
    /// symlink or `..` can lead out of it.
    pub fn open_path(&self, path: &Path) -> rustix::io::Result<OwnedFd> {
        let within = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        openat2(&self.0, path, O_PATH_FLAGS, Mode::empty(), within)
    }
}

/// Returns the `/proc/self/fd` path of a descriptor, which is valid while the descriptor is open.
pub fn proc_fd_path(fd: impl AsFd) -> String {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd())
}

/// Returns a regular file's metadata, or `None` if the file is of another type or `statx` fails.
/// Cached attributes are used, because a network or FUSE file system might never answer.
pub fn stat_regular(fd: impl AsFd) -> Option<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let stat = statx(fd, "", flags, StatxFlags::BASIC_STATS).ok()?;
    FileType::from_raw_mode(stat.stx_mode.into()).is_file().then_some(stat)
}

/// Reopens an `O_PATH` descriptor for reading. Fails unless it refers to a regular file.
pub fn reopen_regular(path_fd: BorrowedFd) -> io::Result<File> {
    if stat_regular(path_fd).is_none() {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    File::open(proc_fd_path(path_fd))
}

/// Opens a regular file whose path comes from a sampled process, and so may be anyone's file. `find`
/// returns its `O_PATH` descriptor. Lent capabilities are used only if a uid in `owners` owns it.
pub fn open_for_owner(
    find: impl Fn() -> rustix::io::Result<OwnedFd>,
    owners: &[u32],
) -> io::Result<File> {
    let as_user = {
        let _user = capabilities::lower();
        find().map_err(io::Error::from).and_then(|path_fd| reopen_regular(path_fd.as_fd()))
    };
    match as_user {
        Err(denied) if denied.kind() == io::ErrorKind::PermissionDenied => {
            let _raised = capabilities::raise();
            let has_owner =
                |fd: &OwnedFd| stat_regular(fd).is_some_and(|stat| owners.contains(&stat.stx_uid));
            match find() {
                Ok(path_fd) if has_owner(&path_fd) => reopen_regular(path_fd.as_fd()),
                _ => Err(denied),
            }
        }
        result => result,
    }
}
