//! Decides whether a task is sampled.

pub mod cgroup;
pub mod cpu;
pub mod pid;

use aya_ebpf::helpers::bpf_get_smp_processor_id;

use crate::task::{self, TaskIds};

/// Whether the current task and CPU may be sampled. A cgroup that is not known yet passes.
#[inline(always)]
pub fn may_allow_current() -> bool {
    // SAFETY: the helper takes no arguments.
    cpu::allows(unsafe { bpf_get_smp_processor_id() })
        && pid::allows(TaskIds::current())
        && cgroup::is_wanted(&cgroup::ids(task::current())) != Some(false)
}
