//! HotSpot's attach mechanism. Starting it takes a SIGQUIT, which ends a process that does not
//! expect it and makes any other JVM print its threads, so everything is checked first.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, Mode, OFlags, openat, unlinkat};
use rustix::process::Signal;

use super::{Outcome, PATIENCE, as_user_of, connect, hotspot};
use crate::jit::home::Identity;
use crate::profile::Segment;
use crate::symbols::Image;
use crate::target::procfs;

const REQUEST: &[u8] = b"1\0jcmd\0Compiler.perfmap\0\0\0";

pub fn write_map(
    owner: &Identity,
    tmp: &OwnedFd,
    library: &OwnedFd,
    file_offset: u64,
    address: u64,
) -> Outcome {
    let name = format!(".java_pid{}", owner.inner_pid);
    let listener = || connect(owner, tmp, &name);
    let socket = listener().ok_or(()).or_else(|()| {
        check(owner, library, file_offset, address)?;
        start_listener(owner, tmp, listener)
    });
    let mut reply = String::new();
    match socket
        .map(|mut it| it.write_all(REQUEST).and_then(|()| it.take(4096).read_to_string(&mut reply)))
    {
        Err(outcome) => outcome,
        Ok(Ok(_)) if reply.starts_with("0\n") && !reply.contains("Unknown diagnostic") => {
            Outcome::Done
        }
        Ok(Ok(_)) if !reply.is_empty() => too_old(),
        Ok(_) => Outcome::NotYet,
    }
}

fn too_old() -> Outcome {
    Outcome::Refused("this JVM cannot list its code, which takes HotSpot 17 or later".into())
}

fn check(
    owner: &Identity,
    library: &OwnedFd,
    file_offset: u64,
    address: u64,
) -> Result<(), Outcome> {
    let pid = owner.pid;
    let file = std::fs::File::open(format!("/proc/{pid}/mem")).map_err(|_| Outcome::NotYet)?;
    let library = Image::open(library).map_err(|_| too_old())?;
    // A mapping starts with its page, which may be a little before its segment.
    let segment = library
        .segments()
        .into_iter()
        .find(|it| file_offset < it.file_offset.saturating_add(it.size));
    let Segment { file_offset: start, linked_address, .. } = segment.ok_or_else(too_old)?;
    let bias = address.wrapping_sub(linked_address.wrapping_add(file_offset).wrapping_sub(start));
    let flags = hotspot::Memory { file, library: &library, bias }.flags().unwrap_or_default();
    if !flags.contains_key("DumpPerfMapAtExit") {
        return Err(if owner.is_alive() { too_old() } else { Outcome::NotYet });
    } else if flags.get("DisableAttachMechanism") != Some(&false) {
        let fix = "the JVM refuses to be asked: start it without -XX:+DisableAttachMechanism";
        return Err(Outcome::Refused(fix.into()));
    }
    let caught = procfs::status(pid, "SigCgt").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    let is_dispatcher = |tid| {
        procfs::read(&format!("/proc/{pid}/task/{tid}/comm"))
            .is_some_and(|name| name == "Signal Dispatch\n")
    };
    let is_ready = flags.get("ReduceSignalUsage") == Some(&false)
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
