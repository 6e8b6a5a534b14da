//! Folders that we write to. We may be root where others can plant links.

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use anyhow::{Result, ensure};
use rustix::fs::{
    AtFlags, FileType, Gid, Mode, OFlags, PROC_SUPER_MAGIC, Stat, Uid, chownat, fstat, fstatfs,
    mkdirat, openat, readlinkat,
};
use rustix::io::Errno;

use crate::os::TemporaryFile;
use crate::os::files::{locate, locate_entry};
use crate::target::User;

pub const MAX_LINKS: usize = 16;

pub fn is_ours(file: &Stat) -> bool {
    let us = [
        Some(0),
        Some(rustix::process::geteuid().as_raw()),
        User::behind_sudo().map(|user| user.uid),
    ];
    us.contains(&Some(file.st_uid))
}

/// Whether others can put entries in it.
pub fn is_shared(folder: &OwnedFd) -> io::Result<bool> {
    let folder = fstat(folder)?;
    Ok(folder.st_mode & 0o022 != 0 || !is_ours(&folder))
}

/// Points at the folder at `path`, and makes what is missing of it. A link on the way is followed
/// only if nobody else could have put it there. If the last folder is new, `owner` gets it.
pub fn make_path(path: &Path, owner: Option<&User>) -> Result<OwnedFd> {
    let reversed = |path: &Path| Vec::from_iter(path.iter().rev().map(OsStr::to_owned));
    let (mut folder, mut names, mut links) = (locate(".")?, reversed(path), 0);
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

/// Points at the folder `name` within `parent`, which is made if it is missing and may be no link.
pub fn make_entry(parent: &OwnedFd, name: &str) -> Result<OwnedFd> {
    as_folder(locate_or_make(parent, name.as_ref())?.0)
}

/// Also returns whether it had to be made.
fn locate_or_make(parent: &OwnedFd, name: &OsStr) -> io::Result<(OwnedFd, bool)> {
    match locate_entry(parent, name) {
        Err(Errno::NOENT) => {}
        found => return Ok((found?, false)),
    }
    let is_new = match mkdirat(parent, name, Mode::RWXU) {
        Err(Errno::EXIST) => false,
        made => made.map(|()| true)?,
    };
    Ok((locate_entry(parent, name)?, is_new))
}

fn as_folder(entry: OwnedFd) -> Result<OwnedFd> {
    let kind = FileType::from_raw_mode(fstat(&entry)?.st_mode);
    ensure!(kind != FileType::Symlink, "it is a link");
    ensure!(kind == FileType::Directory, io::Error::from(Errno::NOTDIR));
    Ok(entry)
}

/// Proves by trying that a file can be made here.
pub fn try_writing(folder: &OwnedFd) -> io::Result<()> {
    TemporaryFile::create(folder, 0o600)?.file.write_all(b"\n")
}

/// A new file that belongs to the user who ran sudo.
pub fn new_file(folder: &OwnedFd, is_private: bool) -> io::Result<TemporaryFile<'_>> {
    let temporary = TemporaryFile::create(folder, if is_private { 0o600 } else { 0o666 })?;
    if let Some(user) = User::behind_sudo() {
        // Some file systems have no owners.
        let _ = std::os::unix::fs::fchown(&temporary.file, Some(user.uid), Some(user.gid));
    }
    Ok(temporary)
}

/// Writes a private file whole. Whatever had its name is replaced, and not followed.
pub fn store(folder: &OwnedFd, name: &str, bytes: &[u8]) -> io::Result<()> {
    let mut temporary = new_file(folder, true)?;
    temporary.file.write_all(bytes)?;
    temporary.publish(name.as_ref())
}
