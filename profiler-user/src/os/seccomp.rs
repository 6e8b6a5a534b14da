//! Filters on the system calls of the calling thread, and of those that it starts.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, SeccompRule};

#[cfg(target_arch = "x86_64")]
pub const OPENING: &[libc::c_long] = &[libc::SYS_open, libc::SYS_openat];
#[cfg(target_arch = "aarch64")]
pub const OPENING: &[libc::c_long] = &[libc::SYS_openat];

pub const REFUSE: SeccompAction = SeccompAction::Errno(libc::EPERM as u32);

/// By system call. It matches if it has no rule, or if one of its rules holds.
pub type Rules = BTreeMap<i64, Vec<SeccompRule>>;

pub fn unconditional(calls: &[libc::c_long]) -> Rules {
    calls.iter().map(|call| (*call, Vec::new())).collect()
}

pub fn install(rules: Rules, matching: SeccompAction, others: SeccompAction) -> Result<()> {
    let filter = SeccompFilter::new(rules, others, matching, std::env::consts::ARCH.try_into()?)?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?).context("cannot install seccomp")
}

pub fn forbid_opening() -> Result<()> {
    install(unconditional(OPENING), REFUSE, SeccompAction::Allow)
}
