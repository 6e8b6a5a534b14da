//! HotSpot's attach mechanism. Starting it takes a SIGQUIT, which ends a process that does not
//! expect it and makes any other JVM print its threads, so everything is checked first.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, Mode, OFlags, openat, unlinkat};
use rustix::process::Signal;

use super::hotspot::Flags;
use super::{Outcome, PATIENCE, as_user_of, connect, on_own_thread};
use crate::jit::home::{Home, Identity};
use crate::target::procfs;

const REQUEST: &[u8] = b"1\0jcmd\0Compiler.perfmap\0\0\0";

/// `flags` has the worker read them, which is needed only if the JVM does not listen yet.
pub fn write_map(home: &Arc<Home>, flags: impl FnOnce() -> Option<Flags>) -> Outcome {
    let outcome = on_own_thread(home, |home| listener(home).map(request_map)).and_then(|outcome| {
        outcome.or_else(|| match check(&home.identity, &flags()?) {
            Ok(()) => on_own_thread(home, |home| {
                let socket = start_listener(&home.identity, &home.tmp, || listener(home));
                socket.map_or_else(|outcome| outcome, request_map)
            }),
            Err(outcome) => Some(outcome),
        })
    });
    outcome.unwrap_or(Outcome::NotYet)
}

fn listener(home: &Home) -> Option<UnixStream> {
    connect(&home.identity, &home.tmp, &format!(".java_pid{}", home.identity.inner_pid))
}

fn request_map(mut socket: UnixStream) -> Outcome {
    let mut reply = String::new();
    match socket.write_all(REQUEST).and_then(|()| socket.take(4096).read_to_string(&mut reply)) {
        Ok(_) if reply.starts_with("0\n") && !reply.contains("Unknown diagnostic") => Outcome::Done,
        Ok(_) if !reply.is_empty() => too_old(),
        _ => Outcome::NotYet,
    }
}

fn too_old() -> Outcome {
    Outcome::Refused("this JVM cannot list its code, which takes HotSpot 17 or later".into())
}

fn check(owner: &Identity, flags: &Flags) -> Result<(), Outcome> {
    let pid = owner.pid;
    if !flags.can_list_code {
        return Err(if owner.is_alive() { too_old() } else { Outcome::NotYet });
    } else if !flags.allows_attach {
        let fix = "the JVM refuses to be asked: start it without -XX:+DisableAttachMechanism";
        return Err(Outcome::Refused(fix.into()));
    }
    let caught = procfs::status(pid, "SigCgt").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    let is_dispatcher = |tid| {
        procfs::read(&format!("/proc/{pid}/task/{tid}/comm"))
            .is_some_and(|name| name == "Signal Dispatch\n")
    };
    let is_ready = flags.handles_signals
        && caught.is_some_and(|mask| mask & 1 << (libc::SIGQUIT - 1) != 0)
        && procfs::threads(pid).into_iter().any(is_dispatcher)
        && procfs::status(pid, "State").is_some_and(|state| state.starts_with(['R', 'S']));
    is_ready.then_some(()).ok_or(Outcome::NotYet)
}

fn start_listener(
    owner: &Identity,
    tmp: &OwnedFd,
    listener: impl Fn() -> Option<UnixStream>,
) -> Result<UnixStream, Outcome> {
    let process =
        procfs::Process::open(owner.pid).filter(|_| owner.is_alive()).ok_or(Outcome::NotYet)?;
    let trigger = format!(".attach_pid{}", owner.inner_pid);
    let remove = || as_user_of(owner, || unlinkat(tmp, &trigger, AtFlags::empty()));
    // The JVM ignores one that is another user's, so it has to be new.
    let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
    let create = || as_user_of(owner, || openat(tmp, &trigger, flags, Mode::RUSR | Mode::WUSR));
    let is_theirs = |it: rustix::fs::Stat| it.st_uid == owner.uids[1] && it.st_size == 0;
    // Another recording may be asking too, and then one signal is enough.
    let is_asked =
        rustix::fs::statat(tmp, &trigger, AtFlags::SYMLINK_NOFOLLOW).is_ok_and(is_theirs);
    if !is_asked {
        create().map_err(|error| {
            Outcome::Refused(format!("the JVM needs a /tmp that it can write to ({error})"))
        })?;
        if listener().is_none() {
            process.signal(Signal::QUIT);
        }
    }
    let deadline = Instant::now() + PATIENCE;
    while Instant::now() < deadline && process.is_running() {
        if let Some(socket) = listener() {
            let _ = remove();
            return Ok(socket);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    // Our own trigger stays for a JVM that has yet to see the signal, or it would print its threads.
    if is_asked || !process.is_running() {
        let _ = remove();
    }
    Err(Outcome::NotYet)
}
