//! Asks a running JVM or .NET process to write its names. Runs only in the worker.

pub mod dotnet;
mod hotspot;
pub mod jvm;

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::fs::{Mode, OFlags, openat};
use rustix::process::{Gid, Uid, getegid, geteuid};
use rustix::thread::{set_thread_res_gid, set_thread_res_uid};
use serde::{Deserialize, Serialize};

use super::home::Identity;

/// How long a runtime may take over each step.
const PATIENCE: Duration = Duration::from_secs(4);

/// Which processes `--attach` allows us to ask.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Attach {
    /// Those that a target option or a command selects
    Targets,
    /// Also in a recording of the whole machine
    All,
    /// Only read the names that runtimes write by themselves
    None,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    Done,
    /// It writes its names already, and was not spoken to.
    Needless,
    /// It may be ready later.
    NotYet,
    /// With what the user can do about it.
    Refused(String),
}

/// A runtime talks only to its own user, and in a user namespace root is not that. This also keeps
/// us from doing more in its folders than it could.
fn as_user_of<T>(owner: &Identity, act: impl FnOnce() -> T) -> T {
    let (uid, gid) = (geteuid(), getegid());
    // Without the privilege these fail, and then only our own user's processes answer.
    let _ = set_thread_res_gid(None, Gid::from_raw(owner.gid), None);
    let _ = set_thread_res_uid(None, Uid::from_raw(owner.uids[1]), None);
    let result = act();
    let _ = set_thread_res_uid(None, uid, None);
    let _ = set_thread_res_gid(None, gid, None);
    result
}

/// Connects to a socket in `folder`, if it is that very process that listens there.
fn connect(owner: &Identity, folder: &OwnedFd, name: &str) -> Option<UnixStream> {
    let socket = as_user_of(owner, || {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let located = openat(folder, name, flags, Mode::empty()).ok()?;
        UnixStream::connect(format!("/proc/self/fd/{}", located.as_raw_fd())).ok()
    })?;
    let peer = rustix::net::sockopt::socket_peercred(&socket).ok()?;
    socket.set_read_timeout(Some(PATIENCE)).ok()?;
    (peer.pid.as_raw_pid() as u32 == owner.pid).then_some(socket)
}
