//! Installs seccomp filters, which apply to the calling thread and to the threads that it starts
//! later.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, SeccompRule};

#[cfg(target_arch = "x86_64")]
pub const OPEN_SYSCALLS: &[libc::c_long] = &[libc::SYS_open, libc::SYS_openat];
#[cfg(target_arch = "aarch64")]
pub const OPEN_SYSCALLS: &[libc::c_long] = &[libc::SYS_openat];

pub const DENY: SeccompAction = SeccompAction::Errno(libc::EPERM as u32);

/// Seccomp rules, keyed by syscall number. A listed syscall matches if its list is empty, or if any
/// rule in its list holds.
pub type SyscallRules = BTreeMap<i64, Vec<SeccompRule>>;

/// Returns rules that match these syscalls whatever their arguments are.
pub fn unconditional(calls: &[libc::c_long]) -> SyscallRules {
    calls.iter().map(|call| (*call, Vec::new())).collect()
}

/// Installs a filter that applies `matching` to the syscalls that `rules` match, and `others` to
/// the rest.
pub fn install(rules: SyscallRules, matching: SeccompAction, others: SeccompAction) -> Result<()> {
    let filter = SeccompFilter::new(rules, others, matching, std::env::consts::ARCH.try_into()?)?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?).context("cannot install seccomp")
}

/// Makes `open` and `openat` fail with `EPERM` on the calling thread.
pub fn forbid_opening() -> Result<()> {
    install(unconditional(OPEN_SYSCALLS), DENY, SeccompAction::Allow)
}
