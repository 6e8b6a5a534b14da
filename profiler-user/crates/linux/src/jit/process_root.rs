//! A process's root folder and its identity there. Both are found as soon as the process maps memory
//! for JIT code, because a container's `/tmp` cannot be reached by path once the container has exited.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use rustix::time::{ClockId, clock_gettime};

use crate::files::OpenFiles;
use crate::os::files::RootDir;
use crate::procfs::{self, ClockOffsets, PidFd};

pub struct ProcessRoot {
    pub identity: ProcessIdentity,
    pub root: Arc<RootDir>,
    /// A process that has no `/tmp` may still map a jitdump file from elsewhere.
    pub tmp: Option<OwnedFd>,
    pub clocks: ClockOffsets,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ProcessIdentity {
    pub pid: u32,
    /// The process's id in its own pid namespace.
    pub namespace_pid: u32,
    /// The clock ticks from boot to the process's start.
    pub start_ticks: u64,
    /// The real and the effective user id.
    pub uids: [u32; 2],
    pub gid: u32,
}

impl ProcessRoot {
    /// Returns `None` if the process has exited or may not be inspected. Its JIT frames are then
    /// counted as unsymbolized.
    pub fn open(pid: u32, files: &mut OpenFiles) -> Option<Arc<Self>> {
        let root = files.root_of(pid)?;
        let tmp = root.open_path(Path::new("/tmp")).ok();
        Some(Arc::new(Self {
            identity: ProcessIdentity::of(pid)?,
            root,
            tmp,
            clocks: ClockOffsets::of(pid),
        }))
    }
}

impl ProcessIdentity {
    /// Returns `None` if the process has exited. The kernel never writes these fields malformed.
    fn of(pid: u32) -> Option<Self> {
        let numbers = |field| {
            let text = procfs::status(pid, field)?;
            text.split_whitespace().map(|word| word.parse().ok()).collect::<Option<Vec<u32>>>()
        };
        Some(Self {
            pid,
            namespace_pid: numbers("NSpid").and_then(|pids| pids.last().copied()).unwrap_or(pid),
            start_ticks: procfs::Stat::of(pid)?.start_ticks,
            uids: *numbers("Uid")?.first_chunk()?,
            gid: *numbers("Gid")?.get(1)?,
        })
    }

    pub fn perf_map_name(&self) -> String {
        format!("perf-{}.map", self.namespace_pid)
    }

    pub fn jitdump_name(&self) -> String {
        format!("jit-{}.dump", self.namespace_pid)
    }

    pub fn is_same_process(&self, other: &Self) -> bool {
        (self.pid, self.start_ticks) == (other.pid, other.start_ticks)
    }

    /// Returns a pidfd of this very process, or `None` if it has exited.
    pub fn pidfd(&self) -> Option<PidFd> {
        let pidfd = PidFd::open(self.pid)?;
        (Self::of(self.pid)?.is_same_process(self) && pidfd.is_running()).then_some(pidfd)
    }

    /// Returns when the process started, in seconds of Unix time.
    pub fn started(&self) -> f64 {
        let [wall, boot] = [ClockId::Realtime, ClockId::Boottime]
            .map(clock_gettime)
            .map(|time| time.tv_sec as f64 + time.tv_nsec as f64 / 1e9);
        wall - boot + self.start_ticks as f64 / rustix::param::clock_ticks_per_second() as f64
    }
}
