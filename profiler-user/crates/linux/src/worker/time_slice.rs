//! Asks the scheduler for a short time slice. The profiler's threads and workers pass each other
//! small jobs, and on a busy CPU each job would otherwise wait for the running task's slice to end.

/// The shortest time slice that the kernel allows.
const MIN_TIME_SLICE_NS: u64 = 100_000;

/// From Linux 6.12, the calling thread then runs sooner when it wakes, without getting a larger
/// share of the CPU. New threads and processes inherit the setting, so a profiled command must be
/// started before this is called.
pub fn use_short_time_slice() {
    let Some(current) = sched_getattr() else { return };
    if current.sched_policy == libc::SCHED_OTHER as u32 {
        let wanted = libc::sched_attr { sched_runtime: MIN_TIME_SLICE_NS, ..current };
        // SAFETY: the call only reads `wanted`. If it fails, the time slice stays as it is.
        unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const wanted, 0) };
    }
}

fn sched_getattr() -> Option<libc::sched_attr> {
    // SAFETY: all zeros are a valid `sched_attr`, and the call writes no more than its size.
    unsafe {
        let mut attr: libc::sched_attr = std::mem::zeroed();
        let status =
            libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attr, size_of_val(&attr), 0);
        (status == 0).then_some(attr)
    }
}

#[test]
fn a_thread_keeps_its_priority() {
    let thread = std::thread::spawn(|| {
        rustix::process::setpriority_process(None, 19).unwrap();
        use_short_time_slice();
        sched_getattr().unwrap()
    });
    let attr = thread.join().unwrap();
    assert_eq!(attr.sched_nice, 19);
    // Kernels before 6.12 have no such setting, and report 0.
    assert!([0, MIN_TIME_SLICE_NS].contains(&attr.sched_runtime), "{}", attr.sched_runtime);
}
