//! Recognises failures that a resource limit caused, so that messages can name the limit to raise.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use bpfprof_profile::Unnamed;
use rustix::process::{Resource, getrlimit};

/// A resource limit that bpfprof can run into.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    OpenFiles,
    /// `ulimit -u` or the cgroup's `pids.max`. Both count threads as well as processes.
    Processes,
    /// The lower of `ulimit -v` and `ulimit -d`.
    Memory,
}

/// Whether each [`Limit`] has been hit, indexed by its discriminant.
static WAS_HIT: [AtomicBool; 3] = [const { AtomicBool::new(false) }; 3];

/// Returns the limits for which [`Limit::record_hit`] was called since the last call of this
/// function.
pub fn take_hit_limits() -> impl Iterator<Item = Limit> {
    let was_hit = |limit: &Limit| WAS_HIT[*limit as usize].swap(false, Ordering::Relaxed);
    [Limit::OpenFiles, Limit::Processes, Limit::Memory].into_iter().filter(was_hit)
}

impl Limit {
    /// Returns the limit, if any, that caused an error in creating a descriptor, a thread or a
    /// process.
    pub fn from_error(error: &io::Error) -> Option<Self> {
        match error.raw_os_error()? {
            libc::EMFILE | libc::ENFILE => Some(Self::OpenFiles),
            libc::EAGAIN => Some(Self::Processes),
            libc::ENOMEM => memory_rlimit().map(|_| Self::Memory),
            _ => None,
        }
    }

    /// Records that the recording lost something to this limit. Returns the reason to give for the
    /// addresses that were left unsymbolized.
    pub fn record_hit(self) -> Unnamed {
        WAS_HIT[self as usize].store(true, Ordering::Relaxed);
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
        let value = |resource| {
            getrlimit(resource).current.map_or("unlimited".into(), |limit| limit.to_string())
        };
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
                available_memory_bytes() >> 20
            ),
        }
    }
}

/// Fails if a memory limit is too low for a recording. This is checked first because a failed
/// allocation aborts the process.
pub fn check_memory() -> Result<(), Limit> {
    const NEEDED_BYTES: u64 = 64 << 20;
    if available_memory_bytes() < NEEDED_BYTES { Err(Limit::Memory) } else { Ok(()) }
}

/// Whether a memory limit is low enough to make a worker fail on a valid file, just as it would on
/// a corrupt one. A worker maps whole files, and may use 1 GiB of heap as well.
pub fn is_memory_tight() -> bool {
    memory_rlimit().is_some_and(|bytes| bytes < 2 << 30)
}

fn memory_rlimit() -> Option<u64> {
    [Resource::As, Resource::Data]
        .into_iter()
        .filter_map(|resource| getrlimit(resource).current)
        .min()
}

/// Fails unless enough descriptors are free to load the BPF program. With too few, aya concludes
/// that the kernel lacks features, and reports misleading errors.
pub fn check_open_files() -> Result<(), Limit> {
    check_free_descriptors(56)
}

pub fn check_free_descriptors(needed: usize) -> Result<(), Limit> {
    let copy = |_| rustix::io::fcntl_dupfd_cloexec(io::stderr(), 0);
    match (0..needed).map(copy).collect::<Result<Vec<_>, _>>() {
        Err(rustix::io::Errno::MFILE) => Err(Limit::OpenFiles),
        _ => Ok(()),
    }
}

/// Replaces an error that `EMFILE` caused with one that names the limit. It searches the message,
/// because libraries often keep only the text of an error.
pub fn blame_open_file_limit(error: anyhow::Error) -> anyhow::Error {
    let (message, cause) = (format!("{error:#}"), format!("(os error {})", libc::EMFILE));
    if message.contains(&cause) { anyhow::anyhow!(Limit::OpenFiles) } else { error }
}

/// Turns an error from opening a binary into the reason why its addresses are not symbolized.
pub fn reason_for_open_error(error: impl Into<io::Error>) -> Unnamed {
    let error = error.into();
    match (Limit::from_error(&error), error.kind()) {
        (Some(Limit::OpenFiles), _) => Limit::OpenFiles.record_hit(),
        (_, io::ErrorKind::PermissionDenied) => Unnamed::Denied,
        (_, io::ErrorKind::NotFound) => Unnamed::FileGone,
        _ => Unnamed::FileUnreadable,
    }
}

/// Returns the most memory that this process could get: the machine's RAM, or a lower rlimit.
pub fn available_memory_bytes() -> u64 {
    let machine = rustix::system::sysinfo();
    let machine = machine.totalram.saturating_mul(machine.mem_unit.into());
    memory_rlimit().map_or(machine, |limit| limit.min(machine))
}
