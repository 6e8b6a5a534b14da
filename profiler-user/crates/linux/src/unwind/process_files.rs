//! Decides which of a process's files the worker may open.

use std::fs::File;
use std::sync::Arc;

use bpfprof_profile::Unnamed;
use bpfprof_runtimes::inspect::is_libc;

use super::worker::ProcessFile;
use crate::files::{AddressSpace, HeldFile};
use crate::os::files::{RootDir, open_for_owner, open_path};
use crate::os::{capabilities, limits};
use crate::procfs;
use crate::worker::Opener;

const MAX_LIBC_FILES: usize = 4;

pub fn open_memory(pid: u32) -> Result<File, Unnamed> {
    let _raised = capabilities::raise();
    File::open(format!("/proc/{pid}/mem")).map_err(limits::reason_for_open_error)
}

pub(super) fn libc_files(space: &AddressSpace) -> Vec<Arc<HeldFile>> {
    let files = space.regions().filter_map(|region| region.file.as_ref());
    files.filter(|file| is_libc(&file.path)).take(MAX_LIBC_FILES).cloned().collect()
}

/// Lets the worker open a process's memory, and perhaps one of its binaries and its libc.
pub(super) fn opener(
    pid: u32,
    binary: Option<Arc<HeldFile>>,
    libc_files: Vec<Arc<HeldFile>>,
) -> Opener {
    Opener::new(move |wanted| match wanted {
        ProcessFile::Memory => open_memory(pid),
        ProcessFile::Binary => binary.as_ref().ok_or(Unnamed::Denied)?.open(),
        ProcessFile::Libc(index) => libc_files.get(index).ok_or(Unnamed::Denied)?.open(),
        ProcessFile::Pdb(address) => open_pdb(pid, address),
    })
}

/// The path is the process's choice, so it is followed only within that process's root.
fn open_pdb(pid: u32, address: u64) -> Result<File, Unnamed> {
    let find_dll = || {
        let _raised = capabilities::raise();
        let path = procfs::maps::path_mapped_at(pid, address)?;
        // A process that has exited has no root.
        let root = open_path(format!("/proc/{pid}/root")).ok()?;
        Some((RootDir(root), path, procfs::status(pid, "Uid")?))
    };
    let (root, dll, uids) = find_dll().ok_or(Unnamed::FileGone)?;
    let owners = Vec::from_iter(uids.split_whitespace().flat_map(str::parse));
    open_for_owner(|| root.open_path(&dll.with_extension("pdb")), &owners)
        .map_err(limits::reason_for_open_error)
}
