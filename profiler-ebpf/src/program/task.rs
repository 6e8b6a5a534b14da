//! Reads a task's ids, name, registers and memory layout from its `task_struct`.

use aya_ebpf::helpers::{bpf_get_current_pid_tgid, generated};
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::Array;
use aya_ebpf::programs::RawTracePointContext;
use profiler_ebpf::abi::Generation;

use crate::kernel::{BtfPtr, ProbeReadPtr, has_task_registers, has_typed_task};

const PF_KTHREAD: u32 = 0x20_0000;

/// Where the user registers are on a task's kernel stack, on a kernel without `bpf_task_pt_regs`.
#[map]
static REGISTERS_OFFSET: Array<u64> = Array::with_max_entries(1, 0);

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
    if !has_typed_task() {
        return BtfPtr(current_for_probe_read().0 as *const u8);
    }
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

/// Returns where the registers were saved when the task last left user mode. Returns `None` if the
/// task has no user memory, or the registers do not belong to that memory.
#[inline(always)]
pub fn user_registers(task: BtfPtr) -> Option<ProbeReadPtr> {
    if task.read::<u32>(config!(offsets.task_flags)) & PF_KTHREAD != 0 {
        return None;
    }
    // During an exec, the registers are the old program's and the memory is the new one's. The ELF
    // loader sets `end_code` just before it replaces the registers.
    let memory = task.follow(config!(offsets.task_mm))?;
    if memory.read::<u64>(config!(offsets.mm_end_code)) == 0 {
        return None;
    }
    if !has_task_registers() {
        let stack: u64 = ProbeReadPtr(task.0 as u64).read(config!(offsets.task_stack));
        return Some(ProbeReadPtr(stack.wrapping_add(*REGISTERS_OFFSET.get(0)?)));
    }
    // SAFETY: the verifier knows the type of `task`.
    Some(ProbeReadPtr(unsafe { generated::bpf_task_pt_regs(task.0 as *mut _) } as u64))
}

/// Fills in [`REGISTERS_OFFSET`], which depends on how the kernel was configured. The first argument
/// of this tracepoint points to the user registers. Userspace attaches it for one system call.
#[raw_tracepoint(tracepoint = "sys_enter")]
fn find_registers(context: RawTracePointContext) -> u32 {
    let stack: u64 = current_for_probe_read().read(config!(offsets.task_stack));
    if let Some(offset) = REGISTERS_OFFSET.get_ptr_mut(0) {
        // SAFETY: the pointer is to the map's value, and every CPU writes the same number.
        unsafe { offset.write(context.arg::<u64>(0).wrapping_sub(stack)) };
    }
    0
}

#[inline(always)]
pub fn generation(task: BtfPtr) -> Option<Generation> {
    let start_time: u64 =
        task.follow(config!(offsets.task_group_leader))?.read(config!(offsets.task_start_time));
    let memory = task.follow(config!(offsets.task_mm))?;
    // Without a count of execs, the address of the stack tells two programs apart.
    let program: u64 = match config!(offsets.task_exec_id) {
        0 => memory.read(config!(offsets.mm_start_stack)),
        offset => task.read::<u32>(offset).into(),
    };
    let process_key = (start_time ^ program.wrapping_mul(0x9e37_79b9_7f4a_7c15)) | 1 << 63;
    Some(Generation { process_key, code_pages: memory.read(config!(offsets.mm_exec_vm)) })
}

/// Returns the base of the task's thread-local storage: `fs` on x86-64, and `tpidr_el0` on arm64.
#[inline(always)]
pub fn thread_pointer(task: BtfPtr) -> u64 {
    task.read(config!(offsets.task_thread_pointer))
}

/// Returns the end of the stack that holds `sp`, or the top of memory if that is not known. The main
/// thread's stack ends at the program's arguments. For other threads, libc puts the thread pointer
/// just above the stack.
#[inline(always)]
pub fn stack_top(task: BtfPtr, sp: u64) -> u64 {
    let main_stack: u64 = task
        .follow(config!(offsets.task_mm))
        .map_or(0, |memory| memory.read(config!(offsets.mm_start_stack)));
    let thread_pointer = thread_pointer(task);
    // This picks the nearest of the two above `sp`, since the subtraction wraps for one below it.
    sp.saturating_add(main_stack.wrapping_sub(sp).min(thread_pointer.wrapping_sub(sp)))
}
