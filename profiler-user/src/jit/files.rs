//! Opens a process's perf map, jitdump file and memory for the worker.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use bpfprof_profile::Unnamed;
use serde::{Deserialize, Serialize};

use super::home::Home;
use crate::os::capabilities;
use crate::os::files::{locate, locate_entry, open_for_owner};
use crate::os::limits::reason_for;
use crate::process;
use crate::worker::Opener;

/// A runtime opens its map as it starts, so that is among its first descriptors.
const MAX_DESCRIPTORS_SEARCHED: usize = 256;

#[derive(Serialize, Deserialize)]
pub enum Wanted {
    Map,
    /// The map, if it has been deleted and the process still writes to it.
    DeletedMap,
    /// The file that was given with the request: a jitdump file, or the JVM's library.
    Mapped,
    /// Most runtimes map their jitdump file so that profilers find it. .NET only leaves it in `/tmp`.
    DumpInTmp,
    Memory,
}

/// With `lends_memory`, the worker may also read the process's memory.
pub fn opener(home: Arc<Home>, mapped: Option<Arc<process::File>>, lends_memory: bool) -> Opener {
    Opener::new(move |wanted| {
        let in_tmp = |name: String| own_file(&home, || locate_entry(&home.tmp, &name));
        match wanted {
            Wanted::Map => in_tmp(home.identity.map_name()),
            Wanted::DeletedMap => deleted_map(&home),
            Wanted::Mapped => mapped.as_ref().ok_or(Unnamed::FileGone)?.open(),
            Wanted::DumpInTmp => in_tmp(home.identity.dump_name()),
            Wanted::Memory if lends_memory => {
                let _sampler = capabilities::raise();
                let memory = File::open(format!("/proc/{}/mem", home.identity.pid));
                memory.ok().filter(|_| home.identity.is_alive()).ok_or(Unnamed::FileGone)
            }
            Wanted::Memory => Err(Unnamed::Denied),
        }
    })
}

/// Anyone can write to `/tmp`, so a file counts only if it is root's or the process's user's.
fn own_file(
    home: &Home,
    locate: impl Fn() -> rustix::io::Result<std::os::fd::OwnedFd>,
) -> Result<File, Unnamed> {
    let file = open_for_owner(locate, &home.identity.uids).map_err(reason_for)?;
    let owner = file.metadata().map_err(reason_for)?.uid();
    if owner == 0 || home.identity.uids.contains(&owner) { Ok(file) } else { Err(Unnamed::Denied) }
}

fn deleted_map(home: &Home) -> Result<File, Unnamed> {
    let name = format!("{} (deleted)", home.identity.map_name());
    let is_map = |link: &Path| link.read_link().is_ok_and(|target| target.ends_with(&name));
    let _sampler = capabilities::raise();
    let open = std::fs::read_dir(format!("/proc/{}/fd", home.identity.pid));
    let mut links = open.into_iter().flatten().flatten().take(MAX_DESCRIPTORS_SEARCHED);
    let link = links.find(|entry| is_map(&entry.path())).ok_or(Unnamed::FileGone)?.path();
    own_file(home, || locate(&link))
}
