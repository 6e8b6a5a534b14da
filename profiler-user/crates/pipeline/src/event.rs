//! The input of the pipeline: events, and the sources that they come from.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;

use profiler_ebpf::abi::WaitRecord;

use crate::{RawSample, ThreadListing};

/// Where events come from: the kernel's ring buffers, a scan of procfs, or saved input.
pub trait EventSource {
    /// Returns the events that have arrived since the last call, in any order, each with its time in
    /// nanoseconds on `CLOCK_MONOTONIC`.
    fn poll(&mut self) -> Vec<(u64, Event)>;

    /// Passes on further events one by one, right after each [`Self::poll`]. None of them may change a process. A sample
    /// that comes this way costs less, because most are finished while they are still in the CPU's cache.
    fn stream_samples(&mut self, _take: impl FnMut(u64, Event)) {}
}

/// A list is a source that gives all its events at once.
impl EventSource for Vec<(u64, Event)> {
    fn poll(&mut self) -> Vec<(u64, Event)> {
        std::mem::take(self)
    }
}

#[derive(Debug)]
pub enum Event {
    Sample(Box<RawSample>),
    /// Time off the CPU counts from the first listing to the last.
    Threads(ThreadListing),
    /// A thread has exited, and this has its time on the CPU.
    ThreadExit(WaitRecord),
    /// The thread `tid` mapped executable memory.
    Mmap {
        pid: u32,
        tid: u32,
        mapping: Mapping,
    },
    /// All of a process's executable mappings were read. They replace what was known of it.
    Scan(ProcessScan),
    /// A process was read again between `began` and the event's time. What it mapped after `began`
    /// is kept along with what the scan found.
    Rescan {
        began: u64,
        scan: ProcessScan,
    },
    Exec {
        pid: u32,
    },
    /// A new process was made. There is no event for a new thread.
    Fork {
        pid: u32,
        parent: u32,
    },
    /// The last thread of a process has exited.
    Exit {
        pid: u32,
    },
    /// The events about processes are incomplete from now on, so no known mapping can be trusted.
    RecordsLost,
    /// The events about processes are complete again, and scans follow.
    RecordsResumed,
    /// A BPF program or a trampoline was loaded, if there is a name, or else unloaded.
    KernelCode {
        start: u64,
        length: u64,
        name: Option<String>,
    },
}

/// What `/proc/PID/maps` showed of a process.
#[derive(Debug)]
pub struct ProcessScan {
    pub pid: u32,
    /// The thread through which the mappings were read.
    pub tid: u32,
    /// The file name of the process's executable.
    pub executable: Option<Arc<str>>,
    pub mappings: Vec<Mapping>,
}

/// An executable mapping as the kernel reports it.
#[derive(Clone, Debug, PartialEq)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    pub file_offset: u64,
    pub file: FileKey,
    /// The inode's generation, which differs between files that have had the same inode number. It
    /// is 0 if it is not known.
    pub generation: u32,
}

/// A mapped file as the kernel identifies it. The inode is 0 for anonymous memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FileKey {
    /// The device's major and minor numbers.
    pub device: (u32, u32),
    pub inode: u64,
    pub path: OsString,
    /// The build id in hexadecimal, if the source knows it.
    pub build_id: String,
}

impl FileKey {
    pub fn new(major: u32, minor: u32, inode: u64, path: &[u8]) -> Self {
        let path = path.strip_suffix(b" (deleted)").unwrap_or(path).to_vec();
        Self {
            device: (major, minor),
            inode,
            path: OsString::from_vec(path),
            build_id: String::new(),
        }
    }
}
