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

/// Points at a path that the user chose, with the user's own rights. Under `/proc/PID/root`, links lead
/// where they would for that process. While capabilities are lent, the links in `/proc/self/fd` lead
/// to what those have opened, so no such link is followed.
pub fn locate_as_user(path: impl AsRef<Path>) -> rustix::io::Result<OwnedFd> {
    let path = path.as_ref();
    if capabilities::are_lent() {
        let _user = capabilities::lower();
        return openat2(CWD, path, POINT_ONLY, Mode::empty(), ResolveFlags::NO_MAGICLINKS);
    }
    let is_root =
        |top: &&Path| top.ends_with("root") && top.ancestors().nth(2) == Some(Path::new("/proc"));
    match path.ancestors().find(is_root).and_then(|top| Some((top, path.strip_prefix(top).ok()?))) {
        Some((top, rest)) => Root(locate(top)?).locate(&Path::new("/").join(rest)),
        None => locate(path),
    }
}

/// Fails unless the user can reach a folder at this path.
pub fn check_folder(path: &Path) -> io::Result<()> {
    match FileType::from_raw_mode(rustix::fs::fstat(locate_as_user(path)?)?.st_mode) {
        FileType::Directory => Ok(()),
        _ => Err(rustix::io::Errno::NOTDIR.into()),
    }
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
