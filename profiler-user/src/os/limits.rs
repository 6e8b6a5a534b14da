//! Tells when a failure is that of a resource limit, and names the limit.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use bpfprof_profile::Unnamed;
use rustix::process::{Resource, getrlimit};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    OpenFiles,
    /// Threads count too.
    Processes,
    /// `ulimit -v` or `ulimit -d`.
    Memory,
}

static MET: [AtomicBool; 3] = [const { AtomicBool::new(false) }; 3];

/// The limits that have been noted since the last call.
pub fn take_met() -> impl Iterator<Item = Limit> {
    let was_met = |limit: &Limit| MET[*limit as usize].swap(false, Ordering::Relaxed);
    [Limit::OpenFiles, Limit::Processes, Limit::Memory].into_iter().filter(was_met)
}

impl Limit {
    /// The limit behind an error from making a descriptor, a thread or a process.
    pub fn behind(error: &io::Error) -> Option<Self> {
        match error.raw_os_error()? {
            libc::EMFILE | libc::ENFILE => Some(Self::OpenFiles),
            libc::EAGAIN => Some(Self::Processes),
            libc::ENOMEM => memory_limit().map(|_| Self::Memory),
            _ => None,
        }
    }

    /// Remembers that the limit has cost the recording something, and returns that as a reason.
    pub fn note(self) -> Unnamed {
        MET[self as usize].store(true, Ordering::Relaxed);
        match self {
            Self::OpenFiles => Unnamed::OpenFileLimit,
            Self::Processes => Unnamed::ProcessLimit,
            Self::Memory => Unnamed::MemoryLimit,
        }
    }
}

impl std::error::Error for Limit {}

impl std::fmt::Display for Limit {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let value =
            |resource| getrlimit(resource).current.map_or("unlimited".into(), |it| it.to_string());
        match self {
            Self::OpenFiles => write!(
                f,
                "too many open files: `ulimit -n` is {}\n  raise that",
                value(Resource::Nofile)
            ),
            Self::Processes => write!(
                f,
                "too many processes and threads for `ulimit -u`, which is {}, or for the cgroup's pids.max\n  raise the one that is low",
                value(Resource::Nproc)
            ),
            Self::Memory => write!(
                f,
                "too little memory: `ulimit -v` or `ulimit -d` allows {} MiB\n  raise that",
                memory_bytes() >> 20
            ),
        }
    }
}

/// Fails if a limit on memory leaves no room for a recording. An allocation that fails ends us at once.
pub fn check_memory() -> Result<(), Limit> {
    const NEEDED_BYTES: u64 = 64 << 20;
    if memory_bytes() < NEEDED_BYTES { Err(Limit::Memory) } else { Ok(()) }
}

/// A worker maps whole files, and may have 1 GiB of heap beside them. Under a lower limit, a sound
/// file can fail just as a damaged one does.
pub fn is_memory_tight() -> bool {
    memory_limit().is_some_and(|bytes| bytes < 2 << 30)
}

fn memory_limit() -> Option<u64> {
    [Resource::As, Resource::Data]
        .into_iter()
        .filter_map(|resource| getrlimit(resource).current)
        .min()
}

/// Fails unless there are enough descriptors left to load the BPF program. With too few, aya takes
/// the kernel for one that lacks features, and its errors point elsewhere.
pub fn check_open_files() -> Result<(), Limit> {
    const NEEDED: usize = 56;
    let copy = |_| rustix::io::fcntl_dupfd_cloexec(io::stderr(), 0);
    match (0..NEEDED).map(copy).collect::<Result<Vec<_>, _>>() {
        Err(rustix::io::Errno::MFILE) => Err(Limit::OpenFiles),
        _ => Ok(()),
    }
}

/// Puts the limit in the place of an error that it caused. Libraries often keep only an error's words.
pub fn explain(error: anyhow::Error) -> anyhow::Error {
    let (words, cause) = (format!("{error:#}"), format!("(os error {})", libc::EMFILE));
    if words.contains(&cause) { anyhow::anyhow!(Limit::OpenFiles) } else { error }
}

/// Why a file's addresses have no names, given the error from opening it.
pub fn reason_for(error: impl Into<io::Error>) -> Unnamed {
    let error = error.into();
    match (Limit::behind(&error), error.kind()) {
        (Some(Limit::OpenFiles), _) => Limit::OpenFiles.note(),
        (_, io::ErrorKind::PermissionDenied) => Unnamed::Denied,
        (_, io::ErrorKind::NotFound) => Unnamed::FileGone,
        _ => Unnamed::FileUnreadable,
    }
}

/// The most memory that this process could get, in bytes.
pub fn memory_bytes() -> u64 {
    let machine = rustix::system::sysinfo();
    let machine = machine.totalram.saturating_mul(machine.mem_unit.into());
    memory_limit().map_or(machine, |limit| limit.min(machine))
}
