//! Where each architecture keeps a task's registers. The two files mirror each other.

#[cfg_attr(bpf_target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(bpf_target_arch = "aarch64", path = "aarch64.rs")]
mod native;

pub use native::*;
