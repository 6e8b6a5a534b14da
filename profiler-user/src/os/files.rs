//! Opens files in two steps. The first only points at a file, since opening a FIFO or a device
//! could block or do harm. The second reads it, if it is a regular file.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Statx, StatxFlags, open, openat, openat2,
    statx,
};

use super::capabilities;

const POINT_ONLY: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// Points at a path that we ourselves chose.
pub fn locate(path: impl AsRef<Path>) -> rustix::io::Result<OwnedFd> {
    open(path.as_ref(), POINT_ONLY, Mode::empty())
}

/// Points at an entry of a folder. If that is a link, it points at the link.
pub fn locate_entry(folder: impl AsFd, name: impl AsRef<Path>) -> rustix::io::Result<OwnedFd> {
    openat(folder, name.as_ref(), POINT_ONLY | OFlags::NOFOLLOW, Mode::empty())
}

/// Points at a path that the user chose, with the user's own rights. While capabilities are lent,
/// the links in `/proc/self/fd` lead to what those have opened, so no such link is followed.
pub fn locate_as_user(path: impl AsRef<Path>) -> rustix::io::Result<OwnedFd> {
    if !capabilities::are_lent() {
        return locate(path);
    }
    let _user = capabilities::lower();
    openat2(CWD, path.as_ref(), POINT_ONLY, Mode::empty(), ResolveFlags::NO_MAGICLINKS)
}

/// Opens a file of any kind that the user chose, with the user's own rights.
pub fn open_as_user(path: &Path) -> io::Result<File> {
    let _user = capabilities::lower();
    File::open(path_of(&locate_as_user(path)?))
}

/// The root folder that a process sees.
#[derive(Debug)]
pub struct Root(pub OwnedFd);

impl Root {
    /// Points at a path as that process would find it. No link or `..` leads out of the root.
    pub fn locate(&self, path: &Path) -> rustix::io::Result<OwnedFd> {
        let within = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        openat2(&self.0, path, POINT_ONLY, Mode::empty(), within)
    }
}

/// A path that leads to what a descriptor points at, for as long as that is open.
pub fn path_of(fd: impl AsFd) -> String {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd())
}

/// Asks no file server, which might never answer. `None` for all but a regular file.
pub fn status(fd: impl AsFd) -> Option<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let status = statx(fd, "", flags, StatxFlags::BASIC_STATS).ok()?;
    (FileType::from_raw_mode(status.stx_mode.into()) == FileType::RegularFile).then_some(status)
}

/// Opens the file that `located` points at, unless it is a special one.
pub fn open_regular(located: BorrowedFd) -> io::Result<File> {
    status(located).ok_or(io::ErrorKind::InvalidInput)?;
    File::open(path_of(located))
}

/// Opens a regular file that a sampled process points us to, and that need not be its own. Lent
/// capabilities are used only if one of `owners` owns it.
pub fn open_for_owner(
    locate: impl Fn() -> rustix::io::Result<OwnedFd>,
    owners: &[u32],
) -> io::Result<File> {
    let as_user = {
        let _user = capabilities::lower();
        locate().map_err(io::Error::from).and_then(|located| open_regular(located.as_fd()))
    };
    match as_user {
        Err(denied) if denied.kind() == io::ErrorKind::PermissionDenied => {
            let _sampler = capabilities::raise();
            let is_theirs =
                |fd: &OwnedFd| status(fd).is_some_and(|it| owners.contains(&it.stx_uid));
            open_regular(locate().ok().filter(is_theirs).ok_or(denied)?.as_fd())
        }
        result => result,
    }
}
