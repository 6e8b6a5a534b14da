//! Where a process keeps its files for us, and who it is there. This is found out as soon as it
//! makes code: once a container has ended, its `/tmp` can no longer be reached by path.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use rustix::time::{ClockId, clock_gettime};

use crate::os::files::Root;
use crate::process::Files;
use crate::target::procfs::{self, ClockOffsets};

pub struct Home {
    pub identity: Identity,
    pub root: Arc<Root>,
    /// Its root, if it has no `/tmp`. It may still map a jitdump file from elsewhere.
    pub tmp: OwnedFd,
    pub has_tmp: bool,
    pub clocks: ClockOffsets,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Identity {
    pub pid: u32,
    /// In its own pid namespace.
    pub inner_pid: u32,
    /// Clock ticks from the boot to its start.
    pub start_ticks: u64,
    /// Real and effective.
    pub uids: [u32; 2],
    pub gid: u32,
}

impl Home {
    pub fn open(pid: u32, files: &mut Files) -> Option<Self> {
        let root = files.enter_root_of(pid)?;
        let own = root.locate(Path::new("/tmp"));
        let (has_tmp, tmp) = (own.is_ok(), own.ok().or_else(|| root.0.try_clone().ok())?);
        Some(Self {
            identity: Identity::of(pid)?,
            root,
            tmp,
            has_tmp,
            clocks: ClockOffsets::of(pid),
        })
    }
}

impl Identity {
    pub fn of(pid: u32) -> Option<Self> {
        let numbers = |field| {
            let text = procfs::status(pid, field)?;
            text.split_whitespace().map(|it| it.parse().ok()).collect::<Option<Vec<u32>>>()
        };
        let stat = procfs::read(&format!("/proc/{pid}/stat"))?;
        Some(Self {
            pid,
            inner_pid: numbers("NSpid").and_then(|pids| pids.last().copied()).unwrap_or(pid),
            start_ticks: stat.rsplit_once(')')?.1.split_whitespace().nth(19)?.parse().ok()?,
            uids: *numbers("Uid")?.first_chunk()?,
            gid: *numbers("Gid")?.get(1)?,
        })
    }

    pub fn map_name(&self) -> String {
        format!("perf-{}.map", self.inner_pid)
    }

    pub fn dump_name(&self) -> String {
        format!("jit-{}.dump", self.inner_pid)
    }

    pub fn is_same_process(&self, other: &Self) -> bool {
        (self.pid, self.start_ticks) == (other.pid, other.start_ticks)
    }

    pub fn is_alive(&self) -> bool {
        Self::of(self.pid).is_some_and(|now| now.is_same_process(self))
            && procfs::Process::open(self.pid).is_some_and(|process| process.is_running())
    }

    /// In seconds, on the clock that stamps files.
    pub fn started(&self) -> f64 {
        let [wall, boot] = [ClockId::Realtime, ClockId::Boottime]
            .map(clock_gettime)
            .map(|it| it.tv_sec as f64 + it.tv_nsec as f64 / 1e9);
        wall - boot + self.start_ticks as f64 / rustix::param::clock_ticks_per_second() as f64
    }
}
