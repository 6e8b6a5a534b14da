//! The filter by process, thread and name: one byte of [`mark`] bits for each task id.
//!
//! Every fork rewrites the new id's byte, so a reused id never keeps an old mark, and nothing has
//! to be removed at exit.

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::{Array, HashMap};
use aya_ebpf::programs::RawTracePointContext;
use aya_log_ebpf::debug;
use profiler_ebpf::config::{MARKS_PER_ENTRY, NAME_BYTES, mark};

use crate::kernel::{Untyped, opaque};
use crate::task::{self, Ids};

#[map]
static MARKS: Array<[u8; MARKS_PER_ENTRY as usize]> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// The set of names given to `--name`, padded with zeros.
#[map]
static NAMES: HashMap<[u8; NAME_BYTES], u8> = HashMap::with_max_entries(1, 0);

#[inline(always)]
fn byte(id: u32) -> Option<*mut u8> {
    // Id 0 stands for the idle tasks and for everything outside our pid namespace.
    let entry = MARKS.get_ptr_mut(id / MARKS_PER_ENTRY).filter(|_| id != 0)?;
    Some(entry.cast::<u8>().wrapping_add(opaque(id as usize) % MARKS_PER_ENTRY as usize))
}

#[inline(always)]
fn get(id: u32) -> u8 {
    // SAFETY: `byte` points into the map's value.
    byte(id).map_or(0, |byte| unsafe { byte.read_volatile() })
}

#[inline(always)]
fn set(id: u32, marks: u8) {
    if let Some(byte) = byte(id) {
        // SAFETY: `byte` points into the map's value.
        unsafe { byte.write_volatile(marks) };
    }
}

#[inline(always)]
pub fn allow(ids: Ids) -> bool {
    if config!(filter_by_name) != 0 && get(ids.pid) & mark::NAMED == 0 {
        return false;
    }
    config!(filter_by_id) == 0
        || get(ids.pid) & mark::PROCESS != 0
        || get(ids.tid) & mark::THREAD != 0
}

#[inline(always)]
fn mark_if_named(pid: u32, name: Untyped) {
    let mut key = [0u64; NAME_BYTES / 8];
    // SAFETY: the same bytes; words are only quicker to clear.
    let key = unsafe { &mut *(&raw mut key).cast::<[u8; NAME_BYTES]>() };
    name.read_string(key);
    #[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would overflow the stack")]
    if NAMES.get_ptr(&*key).is_some() {
        set(pid, get(pid) | mark::NAMED);
    }
}

#[raw_tracepoint(tracepoint = "sched_process_fork")]
fn on_fork(context: RawTracePointContext) -> u32 {
    let child = Ids::of(Untyped(context.arg(1)));
    let parent = if child.pid == child.tid { get(Ids::current().pid) } else { 0 };
    let armed = if parent & mark::LAUNCHER != 0 { mark::ARMED } else { 0 };
    set(child.tid, parent & (mark::PROCESS | mark::NAMED) | armed);
    0
}

#[raw_tracepoint(tracepoint = "sched_process_exec")]
fn on_exec(context: RawTracePointContext) -> u32 {
    let pid = Ids::current().pid;
    let marks = get(pid);
    if marks & mark::ARMED != 0 {
        set(pid, marks & !mark::ARMED | mark::PROCESS);
        debug!(&context, "sampling the command, pid {}", pid);
    }
    if config!(filter_by_name) != 0 {
        let executable_name = task::current_untyped()
            .follow(config!(layout.task_mm))
            .follow(config!(layout.mm_exe_file))
            .follow(config!(layout.file_dentry))
            .follow(config!(layout.dentry_name));
        mark_if_named(pid, executable_name);
    }
    0
}

/// Also fires at exec, with the new program's process name.
#[raw_tracepoint(tracepoint = "task_rename")]
fn on_rename(context: RawTracePointContext) -> u32 {
    let ids = Ids::of(Untyped(context.arg(0)));
    if ids.pid == ids.tid {
        mark_if_named(ids.pid, Untyped(context.arg(1)));
    }
    0
}
