//! Whether a file that was found is the very one behind a mapping.

use std::os::fd::{AsRawFd, OwnedFd};

use bpfprof_pipeline::FileKey;
use rustix::fs::fstatfs;
use rustix::time::{ClockId, clock_gettime};

use super::file;
use crate::os::clock;
use crate::os::files::stat_regular;
use crate::procfs::{self, maps};

/// On overlayfs and btrfs, `stat` and a mapping name different devices.
const STACKED_FILE_SYSTEMS: [u32; 2] = [0x794c_7630, 0x9123_683e];

pub fn is_file(fd: &OwnedFd, key: &FileKey) -> bool {
    let stacked =
        || fstatfs(fd).is_ok_and(|system| STACKED_FILE_SYSTEMS.contains(&(system.f_type as u32)));
    stat_regular(fd).is_some_and(|status| {
        let device = (status.stx_dev_major, status.stx_dev_minor);
        (device, status.stx_ino) == (key.device, key.inode) || stacked() && maps_as(fd, key)
    })
}

/// Whether the inode has this generation, or that cannot be told.
///
/// ext4 and XFS give a deleted file's inode number to the next new file, within one tick of the
/// clock that stamps files. Their file handles end with the inode's generation.
pub fn has_generation(fd: &OwnedFd, generation: u32) -> bool {
    const RECYCLING_FILE_SYSTEMS: [u32; 2] = [0xef53, 0x5846_5342];
    if generation == 0
        || !fstatfs(fd).is_ok_and(|system| RECYCLING_FILE_SYSTEMS.contains(&(system.f_type as u32)))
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
    // If we cannot map it, the file does not match, and the next place is tried.
    let own_mapping = || {
        let memory = file::map_first_page(fd).ok()?;
        let prefix = format!("{:x}-", memory.as_ptr() as u64);
        let maps = procfs::read("/proc/self/maps")?;
        let line = maps.lines().find(|line| line.starts_with(&prefix))?;
        maps::parse(line.replacen("r--", "r-x", 1).as_bytes())
    };
    // Inode numbers are unique within the file system that holds the layers, so one that matches
    // at the same path is the file, unless xino has put a layer's number in its top bits.
    stat_regular(fd).is_some_and(|status| status.stx_ino == key.inode)
        || own_mapping().is_some_and(|ours| ours.file.inode == key.inode)
}

/// Whether the file's inode has changed since a time on the clock of the records.
pub fn changed_since(fd: &OwnedFd, monotonic: u64) -> bool {
    let nanoseconds =
        |seconds: i64, more: i64| i128::from(seconds) * 1_000_000_000 + i128::from(more);
    let wall = clock_gettime(ClockId::Realtime);
    let wall = nanoseconds(wall.tv_sec, wall.tv_nsec);
    let then = wall - i128::from(clock::now().saturating_sub(monotonic));
    // A time in the future is another machine's clock, and says nothing.
    stat_regular(fd).is_none_or(|status| {
        (then..=wall)
            .contains(&nanoseconds(status.stx_ctime.tv_sec, status.stx_ctime.tv_nsec.into()))
    })
}
