//! Measures a tool's overhead from outside, in the same way for every tool.

use std::collections::BTreeMap;
use std::io::Read;
use std::os::fd::{FromRawFd, OwnedFd};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};

pub const MEBIBYTE: f64 = (1 << 20) as f64;
const BPF_ENABLE_STATS: i32 = 32;
const PERF_EVENT_PROGRAM: u64 = 7;
const WATCH_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Default)]
pub struct Overhead {
    /// The CPU time of the tool's processes, in user and kernel mode.
    pub cpu_seconds: f64,
    pub bpf_seconds: f64,
    pub bpf_runs: u64,
    /// When the tool's BPF program last ran, estimated as halfway between the poll that saw it and
    /// the poll before.
    pub last_run: Option<SystemTime>,
    /// The largest sum, at one moment, of the processes' memory, perf buffers and BPF maps.
    pub peak_bytes: u64,
}

impl Overhead {
    /// The CPU time of the processes and of their BPF programs.
    pub fn seconds(&self) -> f64 {
        self.cpu_seconds + self.bpf_seconds
    }
}

/// Makes the kernel time BPF programs for as long as the returned descriptor is open.
pub fn enable_bpf_statistics() -> Result<OwnedFd> {
    // SAFETY: the request is one integer, which the kernel only reads.
    let fd = unsafe { libc::syscall(libc::SYS_bpf, BPF_ENABLE_STATS, &0u32, size_of::<u32>()) };
    ensure!(fd >= 0, "cannot turn on BPF statistics: {}", std::io::Error::last_os_error());
    // SAFETY: the descriptor is new.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

/// Runs a shell script in `folder`, and returns its overhead and the time at which it ended.
pub fn measure(script: &str, folder: &Path) -> Result<(Overhead, SystemTime)> {
    measure_every(WATCH_INTERVAL, script, folder)
}

pub fn measure_every(
    interval: Duration,
    script: &str,
    folder: &Path,
) -> Result<(Overhead, SystemTime)> {
    let _statistics = enable_bpf_statistics()?;
    let mut messages = tempfile::tempfile()?;
    let before = cpu_seconds_of_children();
    let mut shell = Command::new("bash");
    shell
        .args(["-e", "-o", "pipefail", "-c", script])
        .current_dir(folder)
        .env_remove("DEBUGINFOD_URLS");
    let mut child = shell.stdout(Stdio::null()).stderr(messages.try_clone()?).spawn()?;
    let root = child.id();
    let waiter = std::thread::spawn(move || (child.wait(), SystemTime::now()));
    let (mut cost, mut looked) = (Overhead::default(), SystemTime::now());
    while !waiter.is_finished() {
        let (runs, now) = (cost.bpf_runs, SystemTime::now());
        watch(root, &mut cost);
        if cost.bpf_runs > runs {
            cost.last_run = Some(looked + now.duration_since(looked).unwrap_or_default() / 2);
        }
        looked = now;
        std::thread::sleep(interval);
    }
    let (status, ended) = waiter.join().expect("waiting does not panic");
    let mut text = String::new();
    std::io::Seek::rewind(&mut messages).and_then(|()| messages.read_to_string(&mut text))?;
    ensure!(status?.success(), "`{script}` failed:\n{text}");
    cost.cpu_seconds = cpu_seconds_of_children() - before;
    Ok((cost, ended))
}

fn cpu_seconds_of_children() -> f64 {
    // SAFETY: all zeros are a valid `rusage`, which the call then fills in.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    };
    [usage.ru_utime, usage.ru_stime]
        .iter()
        .map(|time| time.tv_sec as f64 + time.tv_usec as f64 / 1e6)
        .sum()
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        line.strip_prefix(name)?.strip_prefix(':')?.split_whitespace().next()?.parse().ok()
    })
}

/// Reads the file `name` in each entry of a folder, or with an empty name, each entry itself. Tasks
/// that end meanwhile are skipped.
fn read_each(folder: String, name: &str) -> impl Iterator<Item = String> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(move |entry| {
        std::fs::read_to_string(format!("{}{name}", entry.path().display())).ok()
    })
}

/// Returns a process's memory, with each shared page split among its users. BPF maps are counted
/// elsewhere by their descriptors, except for the memory-mapped arrays, which keep none.
fn memory_without_bpf_maps(smaps: &str) -> u64 {
    let (mut counted, mut kilobytes) = ("Pss", 0);
    for line in smaps.lines() {
        if !line.starts_with(|first: char| first.is_ascii_uppercase()) {
            counted = match line.rsplit(':').next() {
                Some("bpf-map") if line.contains(" rw-s ") => "Size",
                Some("bpf-map") => "nothing",
                Some("[perf_event]") => "Size",
                _ => "Pss",
            };
        }
        kilobytes += field(line, counted).unwrap_or(0);
    }
    kilobytes * 1024
}

/// Returns the CPU time so far and the present memory of a tool that is still running.
pub fn so_far(root: u32) -> Overhead {
    let mut cost = Overhead::default();
    for pid in watch(root, &mut cost) {
        let nanoseconds = |text: String| text.split(' ').next()?.parse::<f64>().ok();
        cost.cpu_seconds += read_each(format!("/proc/{pid}/task"), "/schedstat")
            .filter_map(nanoseconds)
            .sum::<f64>()
            / 1e9;
    }
    cost
}

/// Adds the present state of the process tree under `root` to `cost`, and returns its processes.
fn watch(root: u32, cost: &mut Overhead) -> Vec<u32> {
    let mut found = Vec::new();
    let (mut pids, mut bytes) = (vec![root], 0);
    // A map or a program may have several descriptors.
    let [mut maps, mut times, mut runs] = [const { BTreeMap::new() }; 3];
    while let Some(pid) = pids.pop() {
        found.push(pid);
        for children in read_each(format!("/proc/{pid}/task"), "/children") {
            pids.extend(children.split_whitespace().filter_map(|pid| pid.parse::<u32>().ok()));
        }
        bytes += memory_without_bpf_maps(
            &std::fs::read_to_string(format!("/proc/{pid}/smaps")).unwrap_or_default(),
        );
        for info in read_each(format!("/proc/{pid}/fdinfo"), "") {
            maps.extend(field(&info, "map_id").zip(field(&info, "memlock")));
            let program = field(&info, "prog_id");
            times.extend(program.zip(field(&info, "run_time_ns")));
            let is_sampler = field(&info, "prog_type") == Some(PERF_EVENT_PROGRAM);
            runs.extend(program.zip(field(&info, "run_cnt")).filter(|_| is_sampler));
        }
    }
    cost.peak_bytes = cost.peak_bytes.max(bytes + maps.values().sum::<u64>());
    cost.bpf_seconds = cost.bpf_seconds.max(times.values().sum::<u64>() as f64 / 1e9);
    cost.bpf_runs = cost.bpf_runs.max(runs.values().sum());
    found
}
