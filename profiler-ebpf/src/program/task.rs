//! Reads a task's ids, name, registers and memory layout from its `task_struct`.

use aya_ebpf::helpers::{bpf_get_current_pid_tgid, generated};

use crate::kernel::{BtfPtr, ProbeReadPtr};

/// The flags of tasks that never run user code: `PF_IO_WORKER`, `PF_USER_WORKER` and `PF_KTHREAD`.
const KERNEL_ONLY: u32 = 0x10 | 0x4000 | 0x20_0000;

/// How deep the profiler's own pid namespace may be nested.
const MAX_NAMESPACE_LEVEL: u32 = 8;

/// The size of `struct upid`, and the offset of its namespace pointer.
const UPID_BYTES: u32 = 16;
const UPID_NAMESPACE: u32 = 8;

/// A task's ids in the profiler's pid namespace. Both are 0 for a task outside it.
#[derive(Clone, Copy)]
pub struct TaskIds {
    pub pid: u32,
    pub tid: u32,
}

impl TaskIds {
    #[inline(always)]
    pub fn current() -> Self {
        if config!(pid_namespace) != 0 {
            return Self::of(current_for_probe_read());
        }
        let both = bpf_get_current_pid_tgid();
        Self { pid: (both >> 32) as u32, tid: both as u32 }
    }

    #[inline(always)]
    pub fn of(task: ProbeReadPtr) -> Self {
        if config!(pid_namespace) == 0 {
            return Self {
                pid: task.read(config!(offsets.task_tgid)),
                tid: task.read(config!(offsets.task_pid)),
            };
        }
        let leader = task.follow(config!(offsets.task_group_leader));
        Self { pid: id_in_our_namespace(leader), tid: id_in_our_namespace(task) }
    }
}

#[inline(never)]
fn id_in_our_namespace(task: ProbeReadPtr) -> u32 {
    let pid = task.follow(config!(offsets.task_thread_pid));
    let deepest: u32 = pid.read(config!(offsets.pid_level));
    for level in 1..MAX_NAMESPACE_LEVEL + 1 {
        if level > deepest {
            break;
        }
        let upid = pid.member(config!(offsets.pid_numbers) + level * UPID_BYTES);
        let inode: u32 = upid.follow(UPID_NAMESPACE).read(config!(offsets.pid_namespace_inode));
        if inode == config!(pid_namespace) {
            return upid.read(0);
        }
    }
    0
}

#[inline(always)]
pub fn current() -> BtfPtr {
    // SAFETY: the helper takes no arguments.
    BtfPtr(unsafe { generated::bpf_get_current_task_btf() }.cast())
}

#[inline(always)]
pub fn current_for_probe_read() -> ProbeReadPtr {
    // SAFETY: the helper takes no arguments.
    ProbeReadPtr(unsafe { generated::bpf_get_current_task() })
}

#[inline(always)]
pub fn is_idle() -> bool {
    bpf_get_current_pid_tgid() == 0
}

#[inline(always)]
pub fn copy_name(task: BtfPtr, into: &mut [u8; 16]) {
    let comm = config!(offsets.task_comm);
    let words: [u64; 2] = [task.read(comm), task.read(comm + 8)];
    // SAFETY: both names in a sample's header are aligned to eight bytes.
    unsafe { into.as_mut_ptr().cast::<[u64; 2]>().write(words) };
}

/// Returns the registers that were saved when the task last left user mode. Returns `None` if the
/// task has no user memory, or the registers do not belong to that memory.
#[inline(always)]
pub fn user_registers(task: BtfPtr) -> Option<BtfPtr> {
    if task.read::<u32>(config!(offsets.task_flags)) & KERNEL_ONLY != 0 {
        return None;
    }
    // During an exec, the registers are the old program's and the memory is the new one's. The ELF
    // loader sets `end_code` just before it replaces the registers.
    let memory = task.follow(config!(offsets.task_mm))?;
    if memory.read::<u64>(config!(offsets.mm_end_code)) == 0 {
        return None;
    }
    // SAFETY: `task` is the current task, with its type known to the verifier.
    Some(BtfPtr(unsafe { generated::bpf_task_pt_regs(task.0 as *mut _) } as *const u8))
}

/// Computes `ProcessMappings::generation` for the task's process. The result changes when the pid is
/// reused, at an exec, and when the amount of executable memory changes.
#[inline(always)]
pub fn mappings_generation(task: BtfPtr) -> Option<u64> {
    let start_time: u64 =
        task.follow(config!(offsets.task_group_leader))?.read(config!(offsets.task_start_time));
    let execs: u64 = task.read(config!(offsets.task_exec_id));
    let code_pages: u64 = task.follow(config!(offsets.task_mm))?.read(config!(offsets.mm_exec_vm));
    Some(start_time ^ (execs << 32 ^ code_pages).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

/// Returns the end of the stack that holds `sp`, or the top of memory if that is not known. The main
/// thread's stack ends at the program's arguments. For other threads, libc puts the thread pointer
/// just above the stack.
#[inline(always)]
pub fn stack_top(task: BtfPtr, sp: u64) -> u64 {
    let main_stack: u64 = task
        .follow(config!(offsets.task_mm))
        .map_or(0, |memory| memory.read(config!(offsets.mm_start_stack)));
    let thread_pointer: u64 = task.read(config!(offsets.task_thread_pointer));
    // This picks the nearest of the two above `sp`, since the subtraction wraps for one below it.
    sp.saturating_add(main_stack.wrapping_sub(sp).min(thread_pointer.wrapping_sub(sp)))
}
