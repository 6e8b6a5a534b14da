//! Reads facts about processes from `/proc`. A process can exit at any moment, so a failed read is
//! normal and gives `None` or an empty list. One that fails at the limit on open files is recorded.

pub mod cpu_time;
pub mod maps;
pub(crate) mod service_names;
mod stat;

use std::fs;
use std::io::Read;
use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::os::limits::reason_for_open_error;
pub use stat::{Stat, is_dormant};

pub fn pids() -> Vec<u32> {
    numbered_entries("/proc")
}

pub fn threads(pid: u32) -> Vec<u32> {
    numbered_entries(&format!("/proc/{pid}/task"))
}

/// Lists the entries of `folder` whose names are numbers. Other entries are not tasks, and are
/// skipped.
fn numbered_entries(folder: &str) -> Vec<u32> {
    let entries =
        fs::read_dir(folder).map_err(reason_for_open_error).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// Reads a procfs or sysfs file, or returns `None` if it cannot be read. Invalid UTF-8 is replaced,
/// because a process can put any bytes in its name and paths.
pub fn read(path: &str) -> Option<String> {
    // These files report a size of zero, so `fs::read` would start by reading 32 bytes at a time.
    let mut bytes = Vec::with_capacity(4096);
    fs::File::open(path)
        .map_err(reason_for_open_error)
        .ok()?
        .take(u64::MAX)
        .read_to_end(&mut bytes)
        .ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// Returns one field of `/proc/TASK/status`. `task` is a task id or `self`.
pub fn status(task: impl std::fmt::Display, field: &str) -> Option<String> {
    field_value(&read(&format!("/proc/{task}/status"))?, field)
}

fn field_value(lines: &str, field: &str) -> Option<String> {
    lines
        .lines()
        .find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().to_owned()))
}

/// Whether a process or a thread has this id.
pub fn exists(tid: u32) -> bool {
    fs::exists(format!("/proc/{tid}")).unwrap_or(false)
}

/// Whether every thread of a process has exited. If no pidfd can be opened, as at the limit on open
/// files, a process that still has a `/proc` entry counts as running.
pub fn has_exited(pid: u32) -> bool {
    PidFd::open(pid).map_or_else(
        || !exists(pid) || tgid(pid).is_some_and(|owner| owner != pid),
        |pidfd| !pidfd.is_running(),
    )
}

/// Returns the pid of the process that owns thread `tid`, or `None` if the thread does not exist.
pub fn tgid(tid: u32) -> Option<u32> {
    status(tid, "Tgid")?.parse().ok()
}

/// Returns a process's peak resident set size in bytes.
pub fn peak_rss(task: impl std::fmt::Display) -> Option<u64> {
    parse_kilobytes(&status(task, "VmHWM")?)
}

/// Returns how many of a process's resident bytes are in pages that another process also maps.
pub fn shared_bytes(pid: u32) -> Option<u64> {
    let totals = read(&format!("/proc/{pid}/smaps_rollup"))?;
    ["Shared_Clean", "Shared_Dirty"]
        .into_iter()
        .map(|field| parse_kilobytes(&field_value(&totals, field)?))
        .sum()
}

/// Returns the resident set size of bpfprof's own process.
pub fn resident_bytes() -> Option<u64> {
    parse_kilobytes(&status("self", "VmRSS")?)
}

/// Converts text such as `12 kB` to bytes. Returns `None` if the text is malformed.
fn parse_kilobytes(text: &str) -> Option<u64> {
    Some(text.strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}

/// Returns the CPU time of all of a process's threads, including those that have exited. A `pid` of
/// 0 means this process.
pub fn cpu_seconds(pid: u32) -> Option<f64> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call only writes the value that it is given.
    let read = unsafe {
        libc::clock_getcpuclockid(pid as i32, &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0
    };
    read.then(|| time.tv_sec as f64 + time.tv_nsec as f64 / 1e9)
}

/// Returns the file name of a process's executable, or `None` for a kernel thread or a process that
/// cannot be read.
pub fn executable_name(pid: u32) -> Option<String> {
    let path = fs::read_link(format!("/proc/{pid}/exe")).ok()?;
    let name = path.file_name()?.to_string_lossy();
    Some(name.strip_suffix(" (deleted)").unwrap_or(&name).to_owned())
}

/// Whether a process's comm, or the file name of its executable, is one of `names`.
pub fn has_name(pid: u32, names: &[String]) -> bool {
    let process = read(&format!("/proc/{pid}/comm"));
    process.is_some_and(|comm| names.iter().any(|name| comm.strip_suffix('\n') == Some(name)))
        || executable_name(pid).is_some_and(|name| names.contains(&name))
}

/// How many nanoseconds a process's time namespace adds to the host's clocks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ClockOffsets {
    pub monotonic: i64,
    pub boot: i64,
}

impl ClockOffsets {
    /// Reads the offsets of a task, which is an id or `self`. They are zero on a kernel without
    /// time namespaces, where these files and links do not exist.
    pub fn of(task: impl std::fmt::Display) -> Self {
        let namespace = |name| fs::read_link(format!("/proc/{task}/ns/{name}")).ok();
        // `timens_offsets` describes the namespace of the task's children, which differs from the
        // task's own after `unshare`.
        let text = read(&format!("/proc/{task}/timens_offsets"))
            .filter(|_| namespace("time") == namespace("time_for_children"));
        Self::parse(&text.unwrap_or_default())
    }

    /// Parses `timens_offsets`. A missing or malformed line gives an offset of zero.
    fn parse(text: &str) -> Self {
        let offset = |clock| {
            let mut numbers =
                text.lines().find_map(|line| line.strip_prefix(clock))?.split_whitespace();
            let mut next = || numbers.next()?.parse::<i64>().ok();
            next()?.checked_mul(1_000_000_000)?.checked_add(next()?)
        };
        Self { monotonic: offset("monotonic").unwrap_or(0), boot: offset("boottime").unwrap_or(0) }
    }
}

/// A handle to one process. Unlike a pid, it never comes to refer to a later process.
pub struct PidFd(OwnedFd);

impl PidFd {
    /// Returns `None` if `pid` is not the id of a process, or if no descriptor is free.
    pub fn open(pid: u32) -> Option<Self> {
        pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty()).ok().map(Self)
    }

    pub fn signal(&self, signal: Signal) {
        // A failure is ignored, because the process may have exited already.
        let _ = pidfd_send_signal(&self.0, signal);
    }

    pub fn is_running(&self) -> bool {
        poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&Timespec::default())) != Ok(1)
    }
}

#[test]
fn a_clock_may_be_set_back() {
    let offsets = ClockOffsets::parse("monotonic        -100 500000000\nboottime  7 0\n");
    assert_eq!(offsets, ClockOffsets { monotonic: -99_500_000_000, boot: 7_000_000_000 });
}
