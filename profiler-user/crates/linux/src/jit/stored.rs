//! Finds the jitdump file that a stored profile refers to.

use std::os::fd::AsFd;
use std::path::PathBuf;

use bpfprof_profile::Module;
use bpfprof_runtimes::jit::StoredJitdump;

use crate::os::files::{open_path, reopen_regular};

/// Looks for the module's jitdump file in `folders`, and then where it was during the recording. A
/// path that cannot be opened, or that holds another process's file, is skipped.
pub fn open_jitdump(module: &Module, folders: &[PathBuf]) -> Option<StoredJitdump> {
    let in_folders = folders.iter().map(|folder| folder.join(module.file_name()));
    in_folders.chain([module.path.clone().into()]).find_map(|path| {
        let file = reopen_regular(open_path(path).ok()?.as_fd()).ok()?;
        StoredJitdump::read(file, &module.build_id)
    })
}
