//! Stops a non-root user from using bpfprof's capabilities for anything but profiling.
//!
//! Capabilities are called lent when a non-root user has them only through this program, by
//! `setcap` or from a service manager. Lent capabilities are removed from the effective set of
//! every thread, and [`raise`] makes them effective around the work that needs them.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::io::Result;
use rustix::process::{DumpableBehavior, getegid, geteuid, getgid, getuid, set_dumpable_behavior};
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, set_capabilities, set_keep_capabilities,
    set_thread_res_gid, set_thread_res_uid,
};

/// `CAP_BPF` stays effective, because older kernels check it at each BPF map update and it gives no
/// access to files.
const ALWAYS_EFFECTIVE: CapabilitySet = CapabilitySet::BPF;

/// The capabilities that root needs to read and write any file, to reach a container's files
/// through `/proc/PID/root`, to see the addresses in `/proc/kallsyms`, and to act as the user who ran sudo.
const ROOT_FILE_CAPABILITIES: CapabilitySet = CapabilitySet::DAC_OVERRIDE
    .union(CapabilitySet::DAC_READ_SEARCH)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::CHOWN)
    .union(CapabilitySet::SYS_PTRACE)
    .union(CapabilitySet::SYSLOG)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETGID);

static ARE_LENT: AtomicBool = AtomicBool::new(false);

/// Whether this process holds capabilities that the user who started it must not be able to use.
pub fn are_lent() -> bool {
    ARE_LENT.load(Ordering::Relaxed)
}

/// Makes any lent capabilities ineffective. Call this first, while the process has only one thread.
pub fn restrict_to_user() -> Result<()> {
    let (uid, gid) = (getuid(), getgid());
    if (geteuid(), getegid()) != (uid, gid) {
        // A set-user-ID binary returns to the real user's ids, and keeps root's capabilities as
        // lent ones.
        set_keep_capabilities(true)?;
        set_thread_res_gid(gid, gid, gid)?;
        set_thread_res_uid(uid, uid, uid)?;
    }
    let permitted = capabilities(None)?.permitted;
    if uid.is_root() || permitted.is_empty() {
        return Ok(());
    }
    ARE_LENT.store(true, Ordering::Relaxed);
    // This process's memory holds other users' stacks, so the user must not get a core dump of it.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    set_effective_and_permitted(permitted & ALWAYS_EFFECTIVE, permitted)
}

/// Sets the effective and permitted capabilities. This also clears the inheritable set, and with it
/// the ambient set, so that a launched command inherits no capabilities.
fn set_effective_and_permitted(effective: CapabilitySet, permitted: CapabilitySet) -> Result<()> {
    let inheritable = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective, permitted, inheritable })
}

/// Drops the capabilities that only sampling needs, for a subcommand that does not sample. Root
/// keeps its usual access to files.
pub fn drop_permanently() -> Result<()> {
    let allowed = if getuid().is_root() { ROOT_FILE_CAPABILITIES } else { CapabilitySet::empty() };
    let kept = capabilities(None)?.permitted & allowed;
    set_effective_and_permitted(kept, kept)?;
    ARE_LENT.store(false, Ordering::Relaxed);
    Ok(())
}

/// Drops every capability, even when running as root. Worker processes call this.
pub fn drop_all() -> Result<()> {
    set_effective_and_permitted(CapabilitySet::empty(), CapabilitySet::empty())
}

/// A guard that restores the calling thread's effective capabilities when it is dropped.
#[must_use]
pub struct CapabilityGuard {
    previous: Option<CapabilitySets>,
    /// Capabilities belong to a thread, so the guard must be dropped on the thread that made it.
    not_send: PhantomData<*const ()>,
}

/// Makes lent capabilities effective on this thread. No path that the user gave may be opened while
/// the guard lives.
pub fn raise() -> CapabilityGuard {
    enter_scope(CapabilitySet::all())
}

/// Makes lent capabilities ineffective on this thread, which then has only the user's own
/// permissions.
pub fn lower() -> CapabilityGuard {
    enter_scope(ALWAYS_EFFECTIVE)
}

fn enter_scope(wanted: CapabilitySet) -> CapabilityGuard {
    let previous = are_lent().then(|| capabilities(None).expect("capget succeeded at startup"));
    if let Some(sets) = previous {
        set_effective(CapabilitySets { effective: sets.permitted & wanted, ..sets });
    }
    CapabilityGuard { previous, not_send: PhantomData }
}

fn set_effective(sets: CapabilitySets) {
    // A panic is safer than continuing with more privilege than was intended.
    set_capabilities(None, sets).expect("a thread may choose among its permitted capabilities");
}

impl Drop for CapabilityGuard {
    fn drop(&mut self) {
        self.previous.into_iter().for_each(set_effective);
    }
}
