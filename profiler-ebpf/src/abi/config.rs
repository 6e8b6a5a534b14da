//! The constants that userspace sets when it loads the BPF program.

use bytemuck::{Pod, Zeroable};

/// The program's load-time constants. The verifier sees their values and removes the branches that
/// cannot run, so a feature that is off costs nothing.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Config {
    /// One in this many hits of a tracepoint or a uprobe is sampled.
    pub period: u64,
    pub offsets: KernelOffsets,
    /// The cgroup hierarchies that label and filter samples.
    pub hierarchies: [CgroupHierarchy; MAX_HIERARCHIES],
    /// The inode of the pid namespace in which task ids are reported, or 0 for the initial one.
    pub pid_namespace: u32,
    /// Nonzero if a task is sampled only with [`super::pid_filter::PROCESS`] or
    /// [`super::pid_filter::THREAD`] set.
    pub filter_by_id: u32,
    /// Nonzero if a task is sampled only with [`super::pid_filter::NAME_MATCHED`] set.
    pub filter_by_name: u32,
    /// Nonzero to have `bpf_get_stack` walk the user stack, in place of our own unwinder.
    pub kernel_walker: u32,
    /// Nonzero to unwind by tables where there are any, and not by frame pointers alone.
    pub use_tables: u32,
    /// Nonzero if the event has `precise_ip`, so that the instruction that it reports may differ
    /// from the innermost frame of the stack.
    pub precise: u32,
    /// Nonzero if the samples of some cgroups are not wanted.
    pub filter_by_cgroup: u32,
    /// Nonzero if tracepoints track which interrupt handler each CPU is in.
    pub track_interrupts: u32,
    /// Nonzero if those tracepoints also total the time of each handler.
    pub time_interrupts: u32,
    /// Nonzero if samples are taken by NMI, and so can land in a hard interrupt handler. Otherwise
    /// the only hard interrupt that a sample can find running is the one that takes the sample.
    pub samples_by_nmi: u32,
    /// Userspace is woken once a ring has this many unread bytes, which is a quarter of its size.
    pub wakeup_bytes: u32,
    /// Nonzero if the kernel has `bpf_get_current_task_btf`, so that a task's members are plain loads.
    pub has_typed_task: u32,
    /// Nonzero if the kernel has `bpf_task_pt_regs`.
    pub has_task_registers: u32,
    /// Nonzero if the programs that can log are to do so.
    pub logs: u32,
}

/// The byte offsets of members of kernel structs, read from the running kernel's BTF. They do the
/// job of CO-RE relocations, which Rust cannot emit.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct KernelOffsets {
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
    /// This is 0 if the kernel keeps no count of execs in `task_struct`.
    pub task_exec_id: u32,
    pub task_stack: u32,
    pub task_on_cpu: u32,
    pub task_wake_cpu: u32,
    pub task_runtime: u32,
    /// This is 0 if the kernel does not count a task's time on the run queue.
    pub task_run_delay: u32,
    /// These three are 0 if the kernel cannot limit a cgroup's CPU time.
    pub task_run_queue: u32,
    pub run_queue_throttled_time: u32,
    pub run_queue_throttle_count: u32,
    /// These two are 0 unless the recording places uprobes.
    pub task_uprobe_state: u32,
    pub uprobe_being_stepped: u32,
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

/// Cgroup v2 and one v1 hierarchy are enough to tell containers apart. The other two slots are for
/// hierarchies that `--cgroup` names.
pub const MAX_HIERARCHIES: usize = 4;

/// A task's cgroup id in each of [`Config::hierarchies`].
pub type CgroupIds = [u64; MAX_HIERARCHIES];

/// How to get from a task's `css_set` to its cgroup in one hierarchy.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct CgroupHierarchy {
    /// The cgroup version, 1 or 2, or 0 for an unused slot.
    pub version: u32,
    /// The offset of a pointer in `css_set`. Under v2 it points to the cgroup, and under v1 to a
    /// controller's `cgroup_subsys_state`, which points to the cgroup.
    pub offset: u32,
}
