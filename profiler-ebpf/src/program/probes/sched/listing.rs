//! A task iterator, which userspace runs as a recording starts and as each interval ends. It starts to track the
//! target's threads, and gives the times, the kernel stack and the user registers of each. It stops no thread.

use core::ffi::c_void;

use aya_ebpf::helpers::generated;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use profiler_ebpf::abi::{
    ListedThread, MAX_KERNEL_FRAMES, UnwindError, WalkEnd, sample_flag, wait_flag,
};
use profiler_ebpf::barrier;

use super::SAMPLE_TYPE;
use super::threads::{self, TASK_DEAD};
use crate::filter::cgroup;
use crate::kernel::{BtfPtr, ProbeReadPtr, copy, now};
use crate::task::{self, TaskIds};
use crate::{arch, record, stack};

/// The iterator can be interrupted by any probe, so it has a record of its own.
#[map]
static LISTED_THREAD: Array<ListedThread> = Array::with_max_entries(1, 0);

/// `context` is a `struct bpf_iter__task`: a pointer to a struct that starts with the output, and then the task.
#[unsafe(no_mangle)]
extern "C" fn list_thread(context: *const u8) -> u32 {
    let pointer = |from: *const u8, offset| {
        // SAFETY: the verifier checks the offset against the kernel's BTF.
        unsafe { from.wrapping_add(offset).cast::<*const u8>().read_volatile() }
    };
    let task = pointer(context, 8);
    if !task.is_null()
        && let Some(listed) = describe(BtfPtr(task))
    {
        let frames = barrier(listed.header.kernel_frames.into()).min(MAX_KERNEL_FRAMES);
        let bytes = core::mem::offset_of!(ListedThread, frames) + 8 * frames;
        let output = pointer(pointer(context, 0), 0).cast_mut().cast();
        // SAFETY: `bytes` is within the record. If the output is full, the kernel runs the program again later.
        unsafe {
            generated::bpf_seq_write(
                output,
                core::ptr::from_ref(listed).cast::<c_void>(),
                bytes as u32,
            )
        };
    }
    0
}

#[inline(always)]
fn describe(task: BtfPtr) -> Option<&'static ListedThread> {
    let (key, time) = (task.0 as u64, now());
    if task.read::<u32>(config!(offsets.task_state)) & TASK_DEAD != 0 || threads::is_rejected(task)
    {
        threads::forget(key);
        return None;
    }
    let (ids, cpu) = (TaskIds::of(ProbeReadPtr(key)), task.read(config!(offsets.task_wake_cpu)));
    let is_running = || ProbeReadPtr(key).read::<u8>(config!(offsets.task_on_cpu)) != 0;
    let thread = match threads::tracked(key) {
        Some(thread) => thread,
        None => {
            let thread = threads::wanted(key, task, ids, cpu)?;
            if !is_running() {
                threads::switch_out(thread, task, time, false);
                thread.wait.flags |= wait_flag::BEGAN_EARLIER;
            }
            thread
        }
    };
    // SAFETY: userspace runs one iterator at a time.
    let listed = unsafe { &mut *LISTED_THREAD.get_ptr_mut(0)? };
    copy(&thread.wait, &mut listed.wait);
    (listed.task, listed.thread_pointer) = (key, task::thread_pointer(task));
    let (cgroups, ListedThread { header, wait, snapshot, frames, .. }) =
        (cgroup::ids(task), &mut *listed);
    cgroup::send_paths_of_listed(ProbeReadPtr(key), &cgroups);
    record::begin_header(header, task, ids, &cgroups, time)?;
    (header.sample_type, header.walk_end) = (SAMPLE_TYPE, WalkEnd::Root.to_byte());
    if !wait.is_open() {
        return Some(listed);
    } else if is_running() {
        // The thread is in the middle of a switch, so its times may not agree.
        return None;
    }
    wait.flags |= wait_flag::OPEN;
    if wait.woken != 0 && threads::is_throttled(thread) {
        wait.throttled = time.saturating_sub(wait.woken);
    }
    let (into, room) = (frames.as_mut_ptr().cast(), size_of_val(frames) as u32);
    // SAFETY: the verifier knows the task's type, and the frames have that much room.
    let bytes = unsafe { generated::bpf_get_task_stack(task.0 as *mut _, into, room, 0) };
    header.kernel_frames = (bytes.max(0) as u64 / 8) as u16;
    if stack::copy_user_registers(task, snapshot).is_some() {
        snapshot.generation = task::generation(task).unwrap_or_default();
        header.walk_end = WalkEnd::Deferred.to_byte();
        if arch::is_in_system_call(&snapshot.pt_regs) {
            header.flags = sample_flag::AFTER_SYSTEM_CALL;
        }
        match (arch::is_32_bit(&snapshot.pt_regs), arch::COMPAT) {
            (false, _) => {}
            (true, Some(_)) => wait.flags |= wait_flag::IS_32_BIT,
            (true, None) => {
                header.walk_end = WalkEnd::Failed(UnwindError::UnsupportedIsa).to_byte()
            }
        }
    }
    Some(listed)
}
