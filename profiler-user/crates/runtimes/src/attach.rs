//! Asking a running process to write its JIT symbols. A runtime implements [`Attacher`] with its
//! protocol, and the caller implements [`AttachTarget`] with the sockets and signals that it needs.
//!
//! Attaching cannot run in a sandboxed worker, so an attacher reads no more than a short status from
//! the process.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use crate::inspect::MappedBinary;

/// How long a process may take over each step of an attach.
pub const STEP_TIMEOUT: Duration = Duration::from_secs(4);

/// A runtime's boolean options, by name.
pub type RuntimeFlags = BTreeMap<String, bool>;

pub trait Attacher: Sync {
    fn mode(&self) -> AttachMode;

    /// Asks the process for its symbols. `flags` is `None` unless the previous call returned
    /// [`AttachOutcome::NeedsFlags`].
    fn attach(&self, target: &dyn AttachTarget, flags: Option<&RuntimeFlags>) -> AttachOutcome;

    /// Turns off what an attach in [`AttachMode::Streaming`] turned on.
    fn detach(&self, _target: &dyn AttachTarget) -> AttachOutcome {
        AttachOutcome::Unneeded
    }

    /// Reads the runtime's flags from the process that has mapped its own code. This runs in a worker.
    fn read_flags(&self, _library: &mut MappedBinary) -> RuntimeFlags {
        RuntimeFlags::new()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AttachMode {
    /// Each attach makes the process write a new perf map of the code that it has at that moment, so
    /// it is attached to again and again. The process needs a `/tmp`.
    Listing,
    /// After one attach, the process reports code as it compiles it, until it is detached from.
    Streaming { max_tries: u32 },
}

#[derive(Debug, PartialEq)]
pub enum AttachOutcome {
    Done,
    /// The process writes its symbols already, and nothing was sent to it.
    Unneeded,
    /// The process did not respond, and may do so later.
    NotReady,
    /// The attacher must see [`Attacher::read_flags`] before it dares to go on.
    NeedsFlags,
    /// The process will never list its code. The text tells the user what to do about that.
    Refused(String),
}

/// The process that is being attached to. Paths are resolved inside its root, as its user.
pub trait AttachTarget {
    /// The process's id in its own pid namespace.
    fn namespace_pid(&self) -> u32;

    /// The clock ticks from boot to the process's start, as its own time namespace shows them.
    fn namespace_start_ticks(&self) -> u64;

    fn is_alive(&self) -> bool;

    /// A variable of the environment that the process was started with.
    fn variable(&self, name: &str) -> Option<String>;

    /// Whether the process has its perf map or its jitdump file open.
    fn writes_jit_symbols(&self) -> bool;

    /// Connects to a socket in `folder`, or else in `/tmp`. Returns `None` unless it is this very
    /// process that listens there.
    fn connect(&self, folder: Option<&str>, name: &str) -> Option<UnixStream>;

    /// Whether the process has a handler for SIGQUIT and a thread of one of these names, and is not stopped.
    fn can_handle_sigquit(&self, thread_names: &[&str]) -> bool;

    fn send_sigquit(&self);

    /// Whether `/tmp` has an empty file of this name that belongs to the process's user.
    fn has_empty_tmp_file(&self, name: &str) -> bool;

    /// Creates an empty file in `/tmp`, and fails if the name is taken.
    fn create_tmp_file(&self, name: &str) -> io::Result<()>;

    /// Removes a file from `/tmp`, if it is still there.
    fn remove_tmp_file(&self, name: &str);
}
