//! Opens and creates the folders that outputs go to. bpfprof may be root where other users can
//! plant links.

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use anyhow::{Result, ensure};
use bpfprof_linux::os::TemporaryFile;
use bpfprof_linux::os::files::{open_path, open_path_nofollow};
use bpfprof_linux::os::user::User;
use rustix::fs::{
    AtFlags, FileType, Gid, Mode, OFlags, PROC_SUPER_MAGIC, Stat, Uid, chownat, fstat, fstatfs,
    mkdirat, openat, readlinkat,
};
use rustix::io::Errno;

pub const MAX_LINKS: usize = 16;

pub fn is_ours(file: &Stat) -> bool {
    let us = [
        Some(0),
        Some(rustix::process::geteuid().as_raw()),
        User::from_sudo().map(|user| user.uid),
    ];
    us.contains(&Some(file.st_uid))
}

/// Whether other users can create entries in the folder.
pub fn is_shared(folder: &OwnedFd) -> io::Result<bool> {
    let folder = fstat(folder)?;
    Ok(folder.st_mode & 0o022 != 0 || !is_ours(&folder))
}

/// Opens the folder at `path` with `O_PATH`, and creates any of it that is missing. A link on the
/// way is followed only if no other user could have put it there. If the last folder is new, it is
/// given to `owner`.
pub fn make_path(path: &Path, owner: Option<&User>) -> Result<OwnedFd> {
    let reversed = |path: &Path| Vec::from_iter(path.iter().rev().map(OsStr::to_owned));
    let (mut folder, mut names, mut links) = (open_path(".")?, reversed(path), 0);
    while let Some(name) = names.pop() {
        let (entry, is_new) = locate_or_make(&folder, &name)?;
        let status = fstat(&entry)?;
        if FileType::from_raw_mode(status.st_mode) == FileType::Symlink {
            let is_safe = is_ours(&status) && !is_shared(&folder)?;
            ensure!(is_safe, "{} is a link that another user could have put there", name.display());
            links += 1;
            ensure!(links <= MAX_LINKS, io::Error::from(Errno::LOOP));
            // A link such as `/proc/PID/root` leads elsewhere than its text says.
            if fstatfs(&folder)?.f_type == PROC_SUPER_MAGIC {
                folder = as_folder(openat(
                    &folder,
                    &name,
                    OFlags::PATH | OFlags::CLOEXEC,
                    Mode::empty(),
                )?)?;
                continue;
            }
            let target = OsString::from_vec(readlinkat(&entry, "", Vec::new())?.into_bytes());
            names.extend(reversed(target.as_ref()));
            continue;
        }
        folder = as_folder(entry)?;
        if let Some(user) = owner.filter(|_| is_new && names.is_empty() && is_ours(&status)) {
            let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
            chownat(&folder, "", Some(uid), Some(gid), AtFlags::EMPTY_PATH)?;
        }
    }
    Ok(folder)
}

/// Opens the folder `name` within `parent` with `O_PATH`, and creates it if it is missing. A link
/// is refused.
pub fn make_entry(parent: &OwnedFd, name: &str) -> Result<OwnedFd> {
    as_folder(locate_or_make(parent, name.as_ref())?.0)
}

/// Opens or creates one folder, and also returns whether it was created.
fn locate_or_make(parent: &OwnedFd, name: &OsStr) -> io::Result<(OwnedFd, bool)> {
    match open_path_nofollow(parent, name) {
        Err(Errno::NOENT) => {}
        found => return Ok((found?, false)),
    }
    let is_new = match mkdirat(parent, name, Mode::RWXU) {
        Err(Errno::EXIST) => false,
        made => made.map(|()| true)?,
    };
    Ok((open_path_nofollow(parent, name)?, is_new))
}

fn as_folder(entry: OwnedFd) -> Result<OwnedFd> {
    let kind = FileType::from_raw_mode(fstat(&entry)?.st_mode);
    ensure!(kind != FileType::Symlink, "it is a link");
    ensure!(kind == FileType::Directory, io::Error::from(Errno::NOTDIR));
    Ok(entry)
}

/// Checks that a file can be created in the folder, by creating one.
pub fn try_writing(folder: &OwnedFd) -> io::Result<()> {
    TemporaryFile::create(folder, 0o600)?.file.write_all(b"\n")
}

/// Creates a temporary file that belongs to the user who ran sudo.
pub fn new_file(folder: &OwnedFd, is_private: bool) -> io::Result<TemporaryFile<'_>> {
    let temporary = TemporaryFile::create(folder, if is_private { 0o600 } else { 0o666 })?;
    if let Some(user) = User::from_sudo() {
        // Some file systems have no owners, so a failure is ignored.
        let _ = std::os::unix::fs::fchown(&temporary.file, Some(user.uid), Some(user.gid));
    }
    Ok(temporary)
}

/// Writes a private file atomically. Whatever had its name is replaced, and a link is not followed.
pub fn store(folder: &OwnedFd, name: &str, bytes: &[u8]) -> io::Result<()> {
    let mut temporary = new_file(folder, true)?;
    temporary.file.write_all(bytes)?;
    temporary.publish(name.as_ref())
}
