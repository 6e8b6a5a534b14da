//! Opens a process's perf map, jitdump file and memory for the worker.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use bpfprof_profile::Unnamed;
use serde::{Deserialize, Serialize};

use super::process_root::{ProcessIdentity, ProcessRoot};
use crate::files::HeldFile;
use crate::os::capabilities;
use crate::os::files::{open_for_owner, open_path, open_path_nofollow};
use crate::os::limits::reason_for_open_error;
use crate::worker::Opener;

/// A runtime opens its perf map as it starts, so only its first descriptors are searched for it.
const MAX_DESCRIPTORS_SEARCHED: usize = 256;

/// A file that the worker asks its broker for.
#[derive(Serialize, Deserialize)]
pub enum JitFile {
    PerfMap,
    /// The perf map, if it has been deleted and the process still writes to it.
    DeletedPerfMap,
    /// The mapped file that goes with the request: a jitdump file, or the runtime's own library.
    Mapped,
    /// Most runtimes map their jitdump file so that profilers find it. Some only leave it in `/tmp`.
    JitdumpInTmp,
    Memory,
}

/// Returns the policy for one request. Only with `allows_memory` may the worker read the process.
pub fn opener(
    root: Arc<ProcessRoot>,
    mapped: Option<Arc<HeldFile>>,
    allows_memory: bool,
) -> Opener {
    Opener::new(move |wanted| {
        let identity = &root.identity;
        let in_tmp = |name: String| {
            let tmp = root.tmp.as_ref().ok_or(Unnamed::FileGone)?;
            open_if_trusted(identity, || open_path_nofollow(tmp, &name))
        };
        match wanted {
            JitFile::PerfMap => in_tmp(identity.perf_map_name()),
            JitFile::DeletedPerfMap => open_deleted_perf_map(identity),
            JitFile::Mapped => mapped.as_ref().ok_or(Unnamed::FileGone)?.open(),
            JitFile::JitdumpInTmp => in_tmp(identity.jitdump_name()),
            JitFile::Memory if allows_memory => {
                let _raised = capabilities::raise();
                // The pid is checked after the file is open, in case it has been reused.
                match (File::open(format!("/proc/{}/mem", identity.pid)), identity.pidfd()) {
                    (Ok(memory), Some(_)) => Ok(memory),
                    _ => Err(Unnamed::FileGone),
                }
            }
            JitFile::Memory => Err(Unnamed::Denied),
        }
    })
}

/// Anyone can write to `/tmp`, so a file counts only if it belongs to root or to the process's user.
fn open_if_trusted(
    identity: &ProcessIdentity,
    find: impl Fn() -> rustix::io::Result<OwnedFd>,
) -> Result<File, Unnamed> {
    let file = open_for_owner(find, &identity.uids).map_err(reason_for_open_error)?;
    let owner = file.metadata().map_err(reason_for_open_error)?.uid();
    if owner == 0 || identity.uids.contains(&owner) { Ok(file) } else { Err(Unnamed::Denied) }
}

fn open_deleted_perf_map(identity: &ProcessIdentity) -> Result<File, Unnamed> {
    let name = format!("{} (deleted)", identity.perf_map_name());
    let is_perf_map = |link: &Path| link.read_link().is_ok_and(|target| target.ends_with(&name));
    let _raised = capabilities::raise();
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", identity.pid));
    let mut links = descriptors.into_iter().flatten().flatten().take(MAX_DESCRIPTORS_SEARCHED);
    let link = links.find(|entry| is_perf_map(&entry.path())).ok_or(Unnamed::FileGone)?.path();
    open_if_trusted(identity, || open_path(&link))
}
