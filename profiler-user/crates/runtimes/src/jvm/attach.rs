//! HotSpot's attach mechanism. A JVM opens its attach socket when it gets a SIGQUIT while a trigger
//! file exists. That signal kills a process that does not expect it, and makes any other JVM print
//! its threads, so it is sent only after every check has passed.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use crate::attach::{
    AttachMode, AttachOutcome, AttachTarget, Attacher, RuntimeFlags, STEP_TIMEOUT,
};
use crate::inspect::MappedBinary;

/// The request that `jcmd PID Compiler.perfmap` sends.
const PERF_MAP_REQUEST: &[u8] = b"1\0jcmd\0Compiler.perfmap\0\0\0";
/// The name of the thread that handles SIGQUIT, as the kernel shortens it, and as JDK 26 and later do.
const SIGNAL_THREAD: &[&str] = &["Signal Dispatch", "Signal ..atcher"];

pub struct HotSpotAttacher;

impl Attacher for HotSpotAttacher {
    fn mode(&self) -> AttachMode {
        AttachMode::Listing
    }

    fn attach(&self, target: &dyn AttachTarget, flags: Option<&RuntimeFlags>) -> AttachOutcome {
        let socket = match flags {
            None => connect(target).ok_or(AttachOutcome::NeedsFlags),
            Some(flags) => {
                check_signal_is_safe(target, flags).and_then(|()| start_listener(target))
            }
        };
        socket.map_or_else(|outcome| outcome, request_perf_map)
    }

    fn read_flags(&self, library: &mut MappedBinary) -> RuntimeFlags {
        super::flags::read(library).unwrap_or_default()
    }
}

fn connect(target: &dyn AttachTarget) -> Option<UnixStream> {
    target.connect(None, &format!(".java_pid{}", target.namespace_pid()))
}

fn request_perf_map(mut socket: UnixStream) -> AttachOutcome {
    let mut response = String::new();
    let sent = socket.write_all(PERF_MAP_REQUEST);
    match sent.and_then(|()| socket.take(4096).read_to_string(&mut response)) {
        Ok(_) if response.starts_with("0\n") && !response.contains("Unknown diagnostic") => {
            AttachOutcome::Done
        }
        Ok(_) if !response.is_empty() => too_old(),
        _ => AttachOutcome::NotReady,
    }
}

fn too_old() -> AttachOutcome {
    AttachOutcome::Refused("this JVM cannot list its code, which takes HotSpot 17 or later".into())
}

fn check_signal_is_safe(
    target: &dyn AttachTarget,
    flags: &RuntimeFlags,
) -> Result<(), AttachOutcome> {
    let is_off = |name: &str| flags.get(name) == Some(&false);
    // This flag came to HotSpot together with `Compiler.perfmap`.
    if !flags.contains_key("DumpPerfMapAtExit") {
        return Err(if target.is_alive() { too_old() } else { AttachOutcome::NotReady });
    }
    if !is_off("DisableAttachMechanism") {
        let fix = "the JVM refuses to be asked: start it without -XX:+DisableAttachMechanism";
        return Err(AttachOutcome::Refused(fix.into()));
    }
    if !is_off("ReduceSignalUsage") || !target.can_handle_sigquit(SIGNAL_THREAD) {
        return Err(AttachOutcome::NotReady);
    }
    Ok(())
}

fn start_listener(target: &dyn AttachTarget) -> Result<UnixStream, AttachOutcome> {
    if !target.is_alive() {
        return Err(AttachOutcome::NotReady);
    }
    let trigger = format!(".attach_pid{}", target.namespace_pid());
    // Another recording may be attaching too, and then its signal is enough.
    let was_triggered = target.has_empty_tmp_file(&trigger);
    if !was_triggered {
        // The JVM ignores a trigger file that belongs to another user, so the file has to be new.
        target.create_tmp_file(&trigger).map_err(|error| {
            AttachOutcome::Refused(format!("the JVM needs a /tmp that it can write to ({error})"))
        })?;
        if connect(target).is_none() {
            target.send_sigquit();
        }
    }
    let deadline = Instant::now() + STEP_TIMEOUT;
    while Instant::now() < deadline && target.is_alive() {
        if let Some(socket) = connect(target) {
            target.remove_tmp_file(&trigger);
            return Ok(socket);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    // Our own trigger file stays for a JVM that has yet to see our signal. Without the file, that
    // JVM would print its threads.
    if was_triggered || !target.is_alive() {
        target.remove_tmp_file(&trigger);
    }
    Err(AttachOutcome::NotReady)
}
