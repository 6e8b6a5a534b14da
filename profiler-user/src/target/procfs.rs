//! Small questions to `/proc`. A process may end at any moment, so every answer is optional.

use std::fs;
use std::io::Read;
use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

pub fn pids() -> Vec<u32> {
    numbered_entries("/proc")
}

pub fn threads(pid: u32) -> Vec<u32> {
    numbered_entries(&format!("/proc/{pid}/task"))
}

fn numbered_entries(folder: &str) -> Vec<u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// A file that a process may have put any bytes in.
pub fn read(path: &str) -> Option<String> {
    // These files claim to be empty, so `fs::read` would start with 32 bytes at a time.
    let mut bytes = Vec::with_capacity(4096);
    fs::File::open(path).ok()?.take(u64::MAX).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// The value of one line of a task's `status` file. `task` is an id or `self`.
pub fn status(task: impl std::fmt::Display, field: &str) -> Option<String> {
    value(&read(&format!("/proc/{task}/status"))?, field)
}

fn value(lines: &str, field: &str) -> Option<String> {
    lines
        .lines()
        .find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().to_owned()))
}

/// Whether a process or a thread has this id.
pub fn exists(tid: u32) -> bool {
    fs::exists(format!("/proc/{tid}")).unwrap_or(false)
}

/// Whether all of a process's threads have ended. At our limit of open files, we cannot tell.
pub fn has_ended(pid: u32) -> bool {
    Process::open(pid).map_or_else(
        || !exists(pid) || process_of(pid).is_some_and(|it| it != pid),
        |it| !it.is_running(),
    )
}

pub fn process_of(tid: u32) -> Option<u32> {
    status(tid, "Tgid")?.parse().ok()
}

/// The most memory that the process has had resident, in bytes.
pub fn peak_rss(task: impl std::fmt::Display) -> Option<u64> {
    bytes(&status(task, "VmHWM")?)
}

/// The process's resident pages of files that another process maps too, in bytes.
pub fn shared_bytes(pid: u32) -> Option<u64> {
    let totals = read(&format!("/proc/{pid}/smaps_rollup"))?;
    ["Shared_Clean", "Shared_Dirty"].into_iter().map(|field| bytes(&value(&totals, field)?)).sum()
}

pub fn resident_bytes() -> Option<u64> {
    bytes(&status("self", "VmRSS")?)
}

fn bytes(kilobytes: &str) -> Option<u64> {
    Some(kilobytes.strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}

/// The CPU time of all of a process's threads, past and present. 0 stands for this process.
pub fn cpu_seconds(pid: u32) -> Option<f64> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call only writes the value that it is given.
    let read = unsafe {
        libc::clock_getcpuclockid(pid as i32, &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0
    };
    read.then(|| time.tv_sec as f64 + time.tv_nsec as f64 / 1e9)
}

pub fn executable_name(pid: u32) -> Option<String> {
    let path = fs::read_link(format!("/proc/{pid}/exe")).ok()?;
    let name = path.file_name()?.to_string_lossy();
    Some(name.strip_suffix(" (deleted)").unwrap_or(&name).to_owned())
}

/// Whether the process's name or its executable's is one of `names`.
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
    /// `task` is an id or `self`.
    pub fn of(task: impl std::fmt::Display) -> Self {
        let namespace = |name| fs::read_link(format!("/proc/{task}/ns/{name}")).ok();
        // The file is about the task's children, which after `unshare` are in another namespace.
        let text = read(&format!("/proc/{task}/timens_offsets"))
            .filter(|_| namespace("time") == namespace("time_for_children"));
        Self::parse(&text.unwrap_or_default())
    }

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

/// One process, and not whichever has its pid later.
pub struct Process(OwnedFd);

impl Process {
    pub fn open(pid: u32) -> Option<Self> {
        pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty()).ok().map(Self)
    }

    pub fn signal(&self, signal: Signal) {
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
