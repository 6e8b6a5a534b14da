//! Opens a tracepoint's perf event, whose number only tracefs has.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use bpfprof_profile::text::nearest;
use perf_event_open_sys::bindings as sys;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

use crate::capture::perf::{self, PerfEvent};
use crate::os::files::{open_path, proc_fd_path};

/// Returns the root of tracefs. If it is not mounted, this makes a mount that is attached nowhere, and ends with the
/// descriptor. An existing one comes first, because on older kernels a new mount resets the mode that an administrator gave it.
fn tracefs() -> io::Result<OwnedFd> {
    const USUAL_MOUNT: &str = "/sys/kernel/tracing";
    if Path::new(USUAL_MOUNT).join("events").exists() {
        return Ok(open_path(USUAL_MOUNT)?);
    }
    let context = fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&context)?;
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_RDONLY)?)
}

/// Returns the number of the tracepoint `GROUP:NAME`.
pub fn find(name: &str) -> Result<u64> {
    let root = tracefs().map_err(|error| {
        anyhow::anyhow!("cannot read the kernel's list of tracepoints: {error}\n  use sudo, and a kernel built with CONFIG_FTRACE=y")
    })?;
    let path = PathBuf::from(proc_fd_path(&root));
    if let Ok(id) =
        std::fs::read_to_string(path.join("events").join(name.replace(':', "/")).join("id"))
    {
        return Ok(id.trim().parse()?);
    }
    let all = std::fs::read_to_string(path.join("available_events"))
        .context("cannot read the kernel's list of tracepoints; use sudo")?;
    let (_, unqualified) = name.split_once(':').unwrap_or_default();
    let in_other_group = all
        .lines()
        .filter(|known| known.split_once(':').is_some_and(|(_, known)| known == unqualified));
    let mut near = Vec::from_iter(in_other_group.map(String::from));
    if near.is_empty() {
        near = nearest(name, all.lines().map(String::from));
    }
    match near.is_empty() {
        true => bail!(
            "this kernel has no tracepoint {name}\n  `perf list tracepoint` lists those that it has"
        ),
        false => {
            bail!("this kernel has no tracepoint {name}\n  the nearest are {}", near.join(", "))
        }
    }
}

/// The event stays disabled. A program that is attached to it runs all the same, and on every CPU.
pub fn open(id: u64, cpu: u32) -> io::Result<PerfEvent> {
    let mut attributes = perf::attributes(sys::PERF_TYPE_TRACEPOINT, id);
    attributes.set_disabled(1);
    PerfEvent::open(attributes, cpu)
}
