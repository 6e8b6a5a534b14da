//! Decides which tasks, cgroups and CPUs are sampled, from the target options such as `--pid` and
//! `--container`. The BPF program enforces the result. May import `containers`, `procfs` and `os`.

mod cgroups;
pub mod children;
mod containers;
pub mod cpus;
mod request;
pub mod stored;
mod target;

pub use cgroups::{CgroupDecision, CgroupFilter};
pub use request::TargetRequest;
pub use target::Target;
