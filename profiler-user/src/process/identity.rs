//! Whether a file that was found is the very one behind a mapping.

use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::{fstatfs, makedev};
use rustix::time::{ClockId, clock_gettime};

use super::{file, maps};
use crate::capture::{self, FileKey};
use crate::os::files::status;

/// On overlayfs and btrfs, `stat` and a mapping name different devices.
const STACKED_FILE_SYSTEMS: [u32; 2] = [0x794c_7630, 0x9123_683e];

pub fn is_file(fd: &OwnedFd, key: &FileKey) -> bool {
    let stacked = || fstatfs(fd).is_ok_and(|it| STACKED_FILE_SYSTEMS.contains(&(it.f_type as u32)));
    status(fd).is_some_and(|status| {
        let device = makedev(status.stx_dev_major, status.stx_dev_minor);
        (device, status.stx_ino) == (key.device, key.inode) || stacked() && maps_as(fd, key)
    })
}

/// ext4 and XFS give a deleted file's inode number to the next new file, within one tick of the
/// clock that stamps files. Their handles end with the inode's generation.
pub fn has_generation(fd: &OwnedFd, generation: u32) -> bool {
    const RECYCLING_FILE_SYSTEMS: [u32; 2] = [0xef53, 0x5846_5342];
    if generation == 0
        || !fstatfs(fd).is_ok_and(|it| RECYCLING_FILE_SYSTEMS.contains(&(it.f_type as u32)))
    {
        return true;
    }
    // `struct file_handle`: the room for the handle, its type, and the handle.
    let (mut handle, mut mount) = ([32u32, 0, 0, 0, 0, 0, 0, 0, 0, 0], 0i32);
    // SAFETY: the call writes the mount's id, and no more of the handle than it is told there is.
    let result = unsafe {
        libc::syscall(
            libc::SYS_name_to_handle_at,
            fd.as_raw_fd(),
            c"".as_ptr(),
            handle.as_mut_ptr(),
            &raw mut mount,
            libc::AT_EMPTY_PATH,
        )
    };
    result != 0 || handle[2..].contains(&generation)
}

/// Whether the kernel identifies a mapping of this file as `key`. Kernels differ on whether that is
/// by the stacked file or the real one, and some say one in procfs and the other in perf.
fn maps_as(fd: &OwnedFd, key: &FileKey) -> bool {
    let own_mapping = || {
        let memory = file::park(fd).ok()?;
        let prefix = format!("{:x}-", memory.as_ptr() as u64);
        let maps = crate::target::procfs::read("/proc/self/maps")?;
        let line = maps.lines().find(|line| line.starts_with(&prefix))?;
        maps::parse(line.replacen("r--", "r-x", 1).as_bytes())
    };
    // Inode numbers are unique within the file system that holds the layers, so one that matches
    // at the same path is the file, unless xino has put a layer's number in its top bits.
    status(fd).is_some_and(|status| status.stx_ino == key.inode)
        || own_mapping().is_some_and(|ours| ours.file.inode == key.inode)
}

pub fn changed_since(fd: &OwnedFd, monotonic: u64) -> bool {
    let nanoseconds =
        |seconds: i64, more: i64| i128::from(seconds) * 1_000_000_000 + i128::from(more);
    let wall = clock_gettime(ClockId::Realtime);
    let wall = nanoseconds(wall.tv_sec, wall.tv_nsec);
    let then = wall - i128::from(capture::now().saturating_sub(monotonic));
    // A time in the future is another machine's clock, and says nothing.
    status(fd).is_none_or(|it| {
        (then..=wall).contains(&nanoseconds(it.stx_ctime.tv_sec, it.stx_ctime.tv_nsec.into()))
    })
}
