//! The filter by process, thread and name. It keeps one byte of [`pid_filter`] bits for each task id.
//!
//! Every fork overwrites the byte of the new id. So an id that is reused never keeps its old bits,
//! and nothing has to be removed when a task exits.

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::{Array, HashMap};
use aya_ebpf::programs::RawTracePointContext;
use aya_log_ebpf::debug;
use profiler_ebpf::abi::{NAME_BYTES, PIDS_PER_ENTRY, pid_filter};
use profiler_ebpf::barrier;

use crate::kernel::ProbeReadPtr;
use crate::task::{self, TaskIds};

/// Userspace sets the length of this map, and maps it into its own memory.
#[map]
static PID_FILTER: Array<[u8; PIDS_PER_ENTRY as usize]> =
    Array::with_max_entries(1, BPF_F_MMAPABLE);

/// The set of names given to `--name`, each padded with zeros.
#[map]
static NAME_FILTER: HashMap<[u8; NAME_BYTES], u8> = HashMap::with_max_entries(1, 0);

#[inline(always)]
fn byte(id: u32) -> Option<*mut u8> {
    // Id 0 stands for the idle tasks and for everything outside our pid namespace.
    let entry = PID_FILTER.get_ptr_mut(id / PIDS_PER_ENTRY).filter(|_| id != 0)?;
    Some(entry.cast::<u8>().wrapping_add(barrier(id as usize) % PIDS_PER_ENTRY as usize))
}

#[inline(always)]
fn get(id: u32) -> u8 {
    // SAFETY: `byte` points into the map's value.
    byte(id).map_or(0, |byte| unsafe { byte.read_volatile() })
}

#[inline(always)]
fn set(id: u32, bits: u8) {
    if let Some(byte) = byte(id) {
        // SAFETY: `byte` points into the map's value.
        unsafe { byte.write_volatile(bits) };
    }
}

#[inline(always)]
pub fn allows(ids: TaskIds) -> bool {
    if config!(filter_by_name) != 0 && get(ids.pid) & pid_filter::NAME_MATCHED == 0 {
        return false;
    }
    config!(filter_by_id) == 0
        || get(ids.pid) & pid_filter::PROCESS != 0
        || get(ids.tid) & pid_filter::THREAD != 0
}

/// Adds the process to the filter if `name` is one of those given to `--name`.
#[inline(always)]
fn match_name(pid: u32, name: ProbeReadPtr) {
    let mut key = [0u64; NAME_BYTES / 8];
    // SAFETY: both types cover the same bytes. The key is declared as words, which are quicker to clear.
    let key = unsafe { &mut *(&raw mut key).cast::<[u8; NAME_BYTES]>() };
    name.read_string(key);
    #[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would overflow the stack")]
    if NAME_FILTER.get_ptr(&*key).is_some() {
        set(pid, get(pid) | pid_filter::NAME_MATCHED);
    }
}

#[raw_tracepoint(tracepoint = "sched_process_fork")]
fn on_fork(context: RawTracePointContext) -> u32 {
    let child = TaskIds::of(ProbeReadPtr(context.arg(1)));
    let parent = if child.pid == child.tid { get(TaskIds::current().pid) } else { 0 };
    let enable_on_exec =
        if parent & pid_filter::LAUNCHER != 0 { pid_filter::ENABLE_ON_EXEC } else { 0 };
    set(child.tid, parent & (pid_filter::PROCESS | pid_filter::NAME_MATCHED) | enable_on_exec);
    0
}

#[raw_tracepoint(tracepoint = "sched_process_exec")]
fn on_exec(context: RawTracePointContext) -> u32 {
    let pid = TaskIds::current().pid;
    let bits = get(pid);
    if bits & pid_filter::ENABLE_ON_EXEC != 0 {
        set(pid, bits & !pid_filter::ENABLE_ON_EXEC | pid_filter::PROCESS);
        debug!(&context, "sampling the command, pid {}", pid);
    }
    if config!(filter_by_name) != 0 {
        let executable_name = task::current_for_probe_read()
            .follow(config!(offsets.task_mm))
            .follow(config!(offsets.mm_exe_file))
            .follow(config!(offsets.file_dentry))
            .follow(config!(offsets.dentry_name));
        match_name(pid, executable_name);
    }
    0
}

/// This tracepoint also fires at exec, with the process name of the new program.
#[raw_tracepoint(tracepoint = "task_rename")]
fn on_rename(context: RawTracePointContext) -> u32 {
    let ids = TaskIds::of(ProbeReadPtr(context.arg(0)));
    if ids.pid == ids.tid {
        match_name(ids.pid, ProbeReadPtr(context.arg(1)));
    }
    0
}
