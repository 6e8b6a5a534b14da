//! Asks a running JVM or .NET process to write its names. This takes signals and sockets, so it
//! is not done in a worker. Of what the process says, only a short status is read.

pub mod dotnet;
pub mod hotspot;
pub mod jvm;

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::sockopt::{Timeout, set_socket_timeout, socket_peercred};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, socket_with};
use rustix::process::{Gid, Uid, getegid, geteuid};
use rustix::thread::{set_thread_res_gid, set_thread_res_uid};

use super::home::{Home, Identity};
use crate::os::files::{locate_entry, path_of};
use crate::os::threads;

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

#[derive(Debug, PartialEq)]
pub enum Outcome {
    Done,
    /// It writes its names already, and was not spoken to.
    Needless,
    /// It may be ready later.
    NotYet,
    /// With what the user can do about it.
    Refused(String),
}

/// A process controls its own folders, which may hang. `None` if they do.
fn on_own_thread<T: Send + 'static>(
    home: &Arc<Home>,
    work: impl FnOnce(&Home) -> T + Send + 'static,
) -> Option<T> {
    let home = home.clone();
    threads::with_deadline("attach", 4 * PATIENCE, move || work(&home))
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
        let located = locate_entry(folder, name).ok()?;
        let socket =
            socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)
                .ok()?;
        // Connecting waits for as long as the listener's queue is full.
        set_socket_timeout(&socket, Timeout::Send, Some(PATIENCE)).ok()?;
        rustix::net::connect(&socket, &SocketAddrUnix::new(path_of(&located)).ok()?).ok()?;
        Some(UnixStream::from(socket))
    })?;
    let peer = socket_peercred(&socket).ok()?;
    socket.set_read_timeout(Some(PATIENCE)).ok()?;
    (peer.pid.as_raw_pid() as u32 == owner.pid).then_some(socket)
}
