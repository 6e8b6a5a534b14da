//! What userspace tells the program: load-time constants and the values of the filter's maps.

use bytemuck::{Pod, Zeroable};

/// The program's constants. The verifier sees their values, so unused features cost nothing.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Config {
    pub layout: Layout,
    /// The hierarchies whose cgroups label and filter samples.
    pub hierarchies: [Hierarchy; HIERARCHIES],
    /// The inode of the pid namespace that ids are given in; 0 for the initial one.
    pub pid_namespace: u32,
    /// Nonzero if a task needs [`mark::PROCESS`] or [`mark::THREAD`] to be sampled.
    pub filter_by_id: u32,
    /// Nonzero if a task needs [`mark::NAMED`] to be sampled.
    pub filter_by_name: u32,
    /// Nonzero to leave the user half to the kernel's own walker.
    pub kernel_walker: u32,
    /// Nonzero to walk by unwind tables where there are any.
    pub use_tables: u32,
    /// Nonzero if the event reports an exact instruction that may differ from the stack's.
    pub precise: u32,
    /// Nonzero if some cgroups are not wanted.
    pub filter_by_cgroup: u32,
    /// Nonzero if tracepoints follow which interrupt handler each CPU is in.
    pub follow_interrupts: u32,
    /// Nonzero if they also add up each handler's time.
    pub time_interrupts: u32,
    /// Nonzero if a sample can interrupt a handler. If not, a handler that it finds is its own.
    pub samples_by_nmi: u32,
    /// How many unread bytes in a ring wake userspace.
    pub wake_bytes: u32,
}

/// Byte offsets of the kernel's struct members, read from the running kernel's BTF.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Layout {
    pub task_flags: u32,
    pub task_state: u32,
    pub task_mm: u32,
    pub task_pid: u32,
    pub task_tgid: u32,
    pub task_comm: u32,
    pub task_group_leader: u32,
    pub task_thread_pid: u32,
    pub task_cgroups: u32,
    pub task_start_time: u32,
    pub task_exec_id: u32,
    pub mm_end_code: u32,
    pub mm_exec_vm: u32,
    pub mm_start_stack: u32,
    pub task_thread_pointer: u32,
    pub mm_exe_file: u32,
    pub file_dentry: u32,
    pub dentry_name: u32,
    pub pid_level: u32,
    pub pid_numbers: u32,
    pub pid_namespace_inode: u32,
    pub css_cgroup: u32,
    pub css_parent: u32,
    pub cgroup_node: u32,
    pub node_id: u32,
    pub node_name: u32,
}

/// v2 and one v1 hierarchy tell containers apart; `--cgroup` may name others.
pub const HIERARCHIES: usize = 4;

/// A task's cgroup id in each watched hierarchy.
pub type CgroupIds = [u64; HIERARCHIES];

/// Where a task's `css_set` points to its cgroup in one hierarchy.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Hierarchy {
    /// 1 or 2, or 0 for an unused slot. Under v1 the pointer leads to a controller's state first.
    pub version: u32,
    pub offset: u32,
}

pub const MAX_VERDICTS: u32 = 4096;

/// Values of the `CGROUPS` map. A cgroup that is not in it is announced, and its samples are kept.
pub mod verdict {
    pub const KEEP: u8 = 0;
    pub const REJECT: u8 = 1;
}

/// Bits of the byte that the `MARKS` map holds for each task id.
pub mod mark {
    /// The process is a target, and passes that on to its children.
    pub const PROCESS: u8 = 1;
    /// This one thread is a target.
    pub const THREAD: u8 = 2;
    /// The process, or one that it descends from, has had a wanted name.
    pub const NAMED: u8 = 4;
    /// The process's children are born [`ARMED`].
    pub const LAUNCHER: u8 = 8;
    /// Becomes [`PROCESS`] at the next exec.
    pub const ARMED: u8 = 16;
}

/// Task ids in one value of the `MARKS` map.
pub const MARKS_PER_ENTRY: u32 = 4096;

/// Room for any file name and its terminator: the key size of the `NAMES` map.
pub const NAME_BYTES: usize = 256;
