//! Who a task is.

use aya_ebpf::helpers::{bpf_get_current_pid_tgid, generated};

use crate::kernel::{Typed, Untyped};

/// `PF_IO_WORKER`, `PF_USER_WORKER` and `PF_KTHREAD`: tasks that never run user code.
const KERNEL_ONLY: u32 = 0x10 | 0x4000 | 0x20_0000;

/// How deep the profiler's own pid namespace may be nested.
const MAX_NAMESPACE_LEVEL: u32 = 8;

/// The size of `struct upid`, and the offset of its namespace pointer.
const UPID_BYTES: u32 = 16;
const UPID_NAMESPACE: u32 = 8;

/// A task's ids in the profiler's pid namespace; both 0 outside it.
#[derive(Clone, Copy)]
pub struct Ids {
    pub pid: u32,
    pub tid: u32,
}

impl Ids {
    #[inline(always)]
    pub fn current() -> Self {
        if config!(pid_namespace) != 0 {
            return Self::of(current_untyped());
        }
        let both = bpf_get_current_pid_tgid();
        Self { pid: (both >> 32) as u32, tid: both as u32 }
    }

    #[inline(always)]
    pub fn of(task: Untyped) -> Self {
        if config!(pid_namespace) == 0 {
            return Self {
                pid: task.read(config!(layout.task_tgid)),
                tid: task.read(config!(layout.task_pid)),
            };
        }
        let leader = task.follow(config!(layout.task_group_leader));
        Self { pid: id_in_our_namespace(leader), tid: id_in_our_namespace(task) }
    }
}

#[inline(never)]
fn id_in_our_namespace(task: Untyped) -> u32 {
    let pid = task.follow(config!(layout.task_thread_pid));
    let deepest: u32 = pid.read(config!(layout.pid_level));
    for level in 1..MAX_NAMESPACE_LEVEL + 1 {
        if level > deepest {
            break;
        }
        let upid = pid.member(config!(layout.pid_numbers) + level * UPID_BYTES);
        let inode: u32 = upid.follow(UPID_NAMESPACE).read(config!(layout.pid_namespace_inode));
        if inode == config!(pid_namespace) {
            return upid.read(0);
        }
    }
    0
}

#[inline(always)]
pub fn current() -> Typed {
    // SAFETY: the helper takes no arguments.
    Typed(unsafe { generated::bpf_get_current_task_btf() }.cast())
}

#[inline(always)]
pub fn current_untyped() -> Untyped {
    // SAFETY: the helper takes no arguments.
    Untyped(unsafe { generated::bpf_get_current_task() })
}

#[inline(always)]
pub fn is_idle() -> bool {
    bpf_get_current_pid_tgid() == 0
}

#[inline(always)]
pub fn copy_name(task: Typed, into: &mut [u8; 16]) {
    let comm = config!(layout.task_comm);
    let words: [u64; 2] = [task.read(comm), task.read(comm + 8)];
    // SAFETY: both names in a sample's header are aligned to eight bytes.
    unsafe { into.as_mut_ptr().cast::<[u64; 2]>().write(words) };
}

/// The registers saved when the task last left user mode, if they describe its address space.
#[inline(always)]
pub fn user_registers(task: Typed) -> Option<Typed> {
    if task.read::<u32>(config!(layout.task_flags)) & KERNEL_ONLY != 0 {
        return None;
    }
    // Mid-exec the registers are the old program's and the memory is the new one's. The loader
    // sets `end_code` just before it replaces the registers.
    let memory = task.follow(config!(layout.task_mm))?;
    if memory.read::<u64>(config!(layout.mm_end_code)) == 0 {
        return None;
    }
    // SAFETY: `task` is the current task, with its type known to the verifier.
    Some(Typed(unsafe { generated::bpf_task_pt_regs(task.0 as *mut _) } as *const u8))
}

/// Changes whenever a view of the task's process stops holding. See `View::stamp`.
#[inline(always)]
pub fn stamp(task: Typed) -> Option<u64> {
    let born: u64 =
        task.follow(config!(layout.task_group_leader))?.read(config!(layout.task_start_time));
    let execs: u64 = task.read(config!(layout.task_exec_id));
    let code_pages: u64 = task.follow(config!(layout.task_mm))?.read(config!(layout.mm_exec_vm));
    Some(born ^ (execs << 32 ^ code_pages).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

/// Where the stack that holds `sp` ends, or the top of memory if that is not known. The first
/// thread's ends at the arguments, and libc puts another thread's own data just above its stack.
#[inline(always)]
pub fn stack_top(task: Typed, sp: u64) -> u64 {
    let first: u64 = task
        .follow(config!(layout.task_mm))
        .map_or(0, |it| it.read(config!(layout.mm_start_stack)));
    let own_data: u64 = task.read(config!(layout.task_thread_pointer));
    // Whichever is next above `sp`: for one below it, the subtraction wraps.
    sp.saturating_add(first.wrapping_sub(sp).min(own_data.wrapping_sub(sp)))
}
