//! The keys, values and sizes of the maps for the filters, the counters and the probes.

use bytemuck::{Pod, Zeroable};

/// The capacity of the `CGROUP_FILTER` map.
pub const CGROUP_FILTER_ENTRIES: u32 = 4096;

/// The values of the `CGROUP_FILTER` map, which caches what userspace decided about each cgroup.
/// On a miss, the program sends the cgroup's path to userspace and keeps the sample.
pub mod cgroup_filter {
    pub const KEEP: u8 = 0;
    pub const REJECT: u8 = 1;
}

/// The bits of the byte that the `PID_FILTER` map holds for each task id.
pub mod pid_filter {
    /// The process is sampled, and its children inherit the bit.
    pub const PROCESS: u8 = 1;
    /// This one thread is sampled.
    pub const THREAD: u8 = 2;
    /// The process, or one of its ancestors, has had a name that was given to `--name`.
    pub const NAME_MATCHED: u8 = 4;
    /// The process is starting the command to profile, so its children get [`ENABLE_ON_EXEC`].
    pub const LAUNCHER: u8 = 8;
    /// The bit turns into [`PROCESS`] at the process's next exec.
    pub const ENABLE_ON_EXEC: u8 = 16;
}

/// How many task ids one value of the `PID_FILTER` map covers.
pub const PIDS_PER_ENTRY: u32 = 4096;

/// Room for any file name and its NUL. This is also the key size of the `NAME_FILTER` map.
pub const NAME_BYTES: usize = 256;

/// The value of the per-CPU `COUNTERS` map.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct CpuCounters {
    /// How many times the event was due to be sampled.
    pub runs: u64,
    /// The sum of the periods of those runs. Comparing it with the event's own count shows how many
    /// samples the kernel skipped.
    pub periods: u64,
    /// Samples that passed the filter and went into the ring.
    pub sent: u64,
    /// Samples that passed the filter and found the ring full, or the scratch maps in use.
    pub dropped: u64,
    /// The value of `dropped` when the program last logged it.
    pub logged_drops: u64,
    /// Records other than samples that found the ring full: stack snapshots, runtime frames,
    /// threads' exits and cgroup paths.
    pub lost_records: u64,
    /// Context switches of threads for which the `THREADS` map had no room.
    pub untracked_switches: u64,
    /// Nonzero while a probe other than the CPU's is using the per-CPU scratch maps, which all probes share.
    pub is_busy: u64,
    /// Identifies the task in which that probe runs, since a uprobe's program can be preempted.
    pub busy_task: u64,
    /// The hits of the sampled tracepoint or uprobe since its last sample.
    pub hits_since_sample: u64,
    /// The hits of allocation probes, by what the kernel does with the instruction that each replaces.
    pub emulated_hits: u64,
    pub stepped_hits: u64,
    /// The sampled allocations, and those of them whose result was seen and remembered.
    pub allocations_sampled: u64,
    pub allocations_followed: u64,
    /// Samples whose walk was left for userspace to finish.
    pub deferred: u64,
    /// The time that the program spent on the samples that passed the filter.
    pub nanoseconds: u64,
}

/// The top byte of a key of the `HANDLERS` map. The rest of the key is the number of the vector or
/// of the interrupt line.
pub mod irq_kind {
    pub const SHIFT: u32 = 24;
    pub const SOFTIRQ: u32 = 1;
    pub const DEVICE: u32 = 2;
    /// One of x86's system vectors, such as the local timer.
    pub const SYSTEM: u32 = 3;
}

/// A value of the `HANDLERS` map: the runs of one interrupt handler on one CPU. The times leave out
/// the handlers that interrupted it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct HandlerTimes {
    pub count: u64,
    pub nanoseconds: u64,
    pub longest: u64,
}

/// The size of the value of the `KERNEL_SYMBOL` map: room for the longest symbol, with its offset,
/// its size and its module.
pub const KERNEL_SYMBOL_BYTES: usize = 640;
