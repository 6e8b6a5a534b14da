//! Our threads and workers hand each other small jobs. On a busy CPU, each would first wait for the
//! running task's turn to end.

const SHORTEST_TURN_NANOSECONDS: u64 = 100_000;

/// From Linux 6.12, this thread then runs sooner when it wakes, and gets no more of the CPU. The
/// threads and processes that it starts inherit this, so a profiled command must be started first.
pub fn take_short_turns() {
    if let Some(own) = own_attributes().filter(|it| it.sched_policy == libc::SCHED_OTHER as u32) {
        let wanted = libc::sched_attr { sched_runtime: SHORTEST_TURN_NANOSECONDS, ..own };
        // SAFETY: the call only reads the attributes. If it fails, turns stay as they are.
        unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const wanted, 0) };
    }
}

fn own_attributes() -> Option<libc::sched_attr> {
    // SAFETY: all zeros are valid attributes, and the call writes no more than their size.
    unsafe {
        let mut own: libc::sched_attr = std::mem::zeroed();
        let read = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut own, size_of_val(&own), 0);
        (read == 0).then_some(own)
    }
}

#[test]
fn a_thread_keeps_its_priority() {
    let thread = std::thread::spawn(|| {
        rustix::process::setpriority_process(None, 19).unwrap();
        take_short_turns();
        own_attributes().unwrap()
    });
    let own = thread.join().unwrap();
    assert_eq!(own.sched_nice, 19);
    // Older kernels have no such setting, and say 0.
    assert!([0, SHORTEST_TURN_NANOSECONDS].contains(&own.sched_runtime), "{}", own.sched_runtime);
}
