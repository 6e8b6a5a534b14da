//! Keeps our capabilities from doing anything for the user but sampling.
//!
//! A user other than root has them only on loan, from `setcap` or a service manager. They are then
//! switched off on every thread, and [`raise`] switches them on around the work that needs them.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::io::Result;
use rustix::process::{DumpableBehavior, getegid, geteuid, getgid, getuid, set_dumpable_behavior};
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, set_capabilities, set_keep_capabilities,
    set_thread_res_gid, set_thread_res_uid,
};

/// Older kernels ask for this at each update of a map, and it opens no file.
const ALWAYS_EFFECTIVE: CapabilitySet = CapabilitySet::BPF;

/// What makes root's own rights to files: to read and write any, to reach a container's through
/// `/proc/PID/root`, and to act as the user who ran sudo.
const ROOTS_FILE_RIGHTS: CapabilitySet = CapabilitySet::DAC_OVERRIDE
    .union(CapabilitySet::DAC_READ_SEARCH)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::CHOWN)
    .union(CapabilitySet::SYS_PTRACE)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETGID);

static ARE_LENT: AtomicBool = AtomicBool::new(false);

/// Whether we hold capabilities that the user who started us must not be able to use.
pub fn are_lent() -> bool {
    ARE_LENT.load(Ordering::Relaxed)
}

/// Runs first, while the process has one thread.
pub fn restrict_to_user() -> Result<()> {
    let (uid, gid) = (getuid(), getgid());
    if (geteuid(), getegid()) != (uid, gid) {
        // A set-user-ID copy becomes its user again, with root's capabilities on loan.
        set_keep_capabilities(true)?;
        set_thread_res_gid(gid, gid, gid)?;
        set_thread_res_uid(uid, uid, uid)?;
    }
    let permitted = capabilities(None)?.permitted;
    if uid.is_root() || permitted.is_empty() {
        return Ok(());
    }
    ARE_LENT.store(true, Ordering::Relaxed);
    // Our memory holds other users' stacks, so the user may not have a core dump of it.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    keep_only(permitted & ALWAYS_EFFECTIVE, permitted)
}

/// With no inheritable capabilities there are no ambient ones, so a command gets none from us.
fn keep_only(effective: CapabilitySet, permitted: CapabilitySet) -> Result<()> {
    let inheritable = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective, permitted, inheritable })
}

/// For a subcommand that does not sample. Root keeps the rights to files that are root's own.
pub fn drop_for_good() -> Result<()> {
    let own = if getuid().is_root() { ROOTS_FILE_RIGHTS } else { CapabilitySet::empty() };
    let kept = capabilities(None)?.permitted & own;
    keep_only(kept, kept)?;
    ARE_LENT.store(false, Ordering::Relaxed);
    Ok(())
}

/// For a worker, whoever started it.
pub fn drop_all() -> Result<()> {
    keep_only(CapabilitySet::empty(), CapabilitySet::empty())
}

/// Puts the calling thread's effective capabilities back as they were, when it is dropped.
#[must_use]
pub struct Scope {
    before: Option<CapabilitySets>,
    on_one_thread: PhantomData<*const ()>,
}

/// Switches lent capabilities on for this thread. Nothing that the user names may be opened
/// meanwhile.
pub fn raise() -> Scope {
    switch_to(CapabilitySet::all())
}

/// Switches lent capabilities off for this thread, which then has the user's own rights.
pub fn lower() -> Scope {
    switch_to(ALWAYS_EFFECTIVE)
}

fn switch_to(wanted: CapabilitySet) -> Scope {
    let before = are_lent().then(|| capabilities(None).expect("it worked at the start"));
    if let Some(sets) = before {
        set_effective(CapabilitySets { effective: sets.permitted & wanted, ..sets });
    }
    Scope { before, on_one_thread: PhantomData }
}

fn set_effective(sets: CapabilitySets) {
    // Going on with more rights than we meant to have would be worse than ending.
    set_capabilities(None, sets).expect("a thread may choose among its permitted capabilities");
}

impl Drop for Scope {
    fn drop(&mut self) {
        self.before.into_iter().for_each(set_effective);
    }
}
