//! Starts the command that follows `--`.

use std::ffi::{OsStr, OsString};
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fmt, io};

use bpfprof_profile::text::printable;
use rustix::process::{Gid, Resource, Rlimit, Uid, setrlimit};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};
use tokio::process::Child;

use super::files::{open_path, reopen_regular};
use super::limits::Limit;
use super::user::User;
use super::{signals, threads};

const HOLD_TIMEOUT: Duration = Duration::from_secs(90);
const LIST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct LaunchError {
    program: String,
    cause: io::Error,
}

impl LaunchError {
    /// Returns the exit status that a shell would give: 127 if the command was not found, and
    /// otherwise 126.
    pub fn status(&self) -> u8 {
        if self.cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
    }
}

impl std::error::Error for LaunchError {}

impl fmt::Display for LaunchError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { program, cause } = self;
        let under_sudo = std::env::var_os("SUDO_UID").is_some();
        if let Some(limit) = Limit::from_error(cause) {
            return write!(f, "cannot run {program}: {limit}");
        }
        match self.status() {
            127 if under_sudo && !program.contains('/') => write!(
                f,
                "command not found: {program}\n  sudo resets PATH; to keep yours: sudo env \"PATH=$PATH\" bpfprof -- {program}"
            ),
            127 => {
                write!(f, "command not found: {program}\n  check its name, or give its full path")
            }
            _ => write!(
                f,
                "cannot run {program}: {cause}\n  check that it is a program that {} may execute",
                if under_sudo { "the user who ran sudo (or, with --as-root, root)" } else { "you" }
            ),
        }
    }
}

/// Starts the command `argv`, as `user` if one is given. The command gets the signal settings that
/// bpfprof inherited, and `limits` should be those that bpfprof inherited and has raised. The new process waits for
/// `before_exec`, which is given its pid.
pub fn launch(
    argv: &[OsString],
    extra_env: &[(&str, OsString)],
    user: Option<&User>,
    limits: Vec<(Resource, Rlimit)>,
    output_to_stderr: bool,
    before_exec: Option<impl FnOnce(u32) + Send + 'static>,
) -> Result<Child, LaunchError> {
    let mut command = command_as(user, &argv[0], limits);
    command.args(&argv[1..]).envs(extra_env.iter().cloned());
    if output_to_stderr {
        command.stdout(io::stderr());
    }
    let held = before_exec.map_or(Ok(()), |work| hold_for(&mut command, work));
    let program = printable(&argv[0].to_string_lossy());
    held.and_then(|()| tokio::process::Command::from(command).spawn())
        .map_err(|cause| LaunchError { program, cause })
}

/// Has the command's process send its pid to a thread that runs `work`, and wait until that is done.
fn hold_for(command: &mut Command, work: impl FnOnce(u32) + Send + 'static) -> io::Result<()> {
    let (mut ours, mut childs) = UnixStream::pair()?;
    // The child has a copy of our end too, so it would not notice if we were killed.
    childs.set_read_timeout(Some(HOLD_TIMEOUT))?;
    threads::spawn("launch", move || {
        let mut pid = [0; 4];
        ours.read_exact(&mut pid).map(|()| work(u32::from_ne_bytes(pid)))?;
        ours.write_all(&[0])
    })?;
    // SAFETY: the closure only makes system calls, in a child that has one thread.
    unsafe {
        command.pre_exec(move || {
            childs.write_all(&std::process::id().to_ne_bytes())?;
            childs.read_exact(&mut [0])
        });
    }
    Ok(())
}

/// Returns the libraries that a program starts with, as its dynamic loader lists them without running it.
pub fn libraries(loader: &str, program: &Path, user: Option<&User>) -> Vec<PathBuf> {
    let mut command = command_as(user, loader.as_ref(), Vec::new());
    command.arg("--list").arg(program).stdin(Stdio::null());
    // If this fails, each library is found once it has been mapped.
    let output =
        threads::run_with_timeout("libraries", LIST_TIMEOUT, move || command.output().ok())
            .flatten();
    let text = String::from_utf8_lossy(output.as_ref().map_or(&[], |output| &output.stdout));
    let paths = text.lines().filter_map(|line| line.rsplit_once(" (")?.0.rsplit("=> ").next());
    paths.map(|path| PathBuf::from(path.trim())).collect()
}

fn command_as(user: Option<&User>, program: &OsStr, limits: Vec<(Resource, Rlimit)>) -> Command {
    let mut command = Command::new(program);
    if let Some(user) = user {
        command.envs(user.home().map(|home| ("HOME", home)));
        command.envs(user.name.iter().flat_map(|name| [("USER", name), ("LOGNAME", name)]));
    }
    let identity = user.map(|user| {
        let groups: Vec<Gid> = user.groups().into_iter().map(Gid::from_raw).collect();
        (Uid::from_raw(user.uid), Gid::from_raw(user.gid), groups)
    });
    // SAFETY: the closure only makes system calls, in a child that has one thread.
    unsafe {
        command.pre_exec(move || {
            limits.iter().try_for_each(|(resource, limit)| setrlimit(*resource, *limit))?;
            signals::restore_inherited();
            if let Some((uid, gid, groups)) = &identity {
                set_thread_groups(groups)?;
                set_thread_gid(*gid)?;
                set_thread_uid(*uid)?;
            }
            Ok(())
        });
    }
    command
}

/// Returns the file that a command runs, with its links followed.
pub fn find_program(command: &Path) -> Option<PathBuf> {
    let folders = std::env::var_os("PATH").filter(|_| command.components().count() == 1);
    let candidates = std::env::split_paths(folders.as_deref().unwrap_or_default());
    candidates.flat_map(|folder| folder.join(command).canonicalize()).next()
}

/// Returns the file that a command runs, with its links followed, and the words of its `#!` line. A
/// command that cannot be found or read has none, and starting it reports that.
pub fn program_names(command: &Path) -> Vec<PathBuf> {
    let Some(path) = find_program(command) else { return Vec::new() };
    let mut start = [0; 128];
    let mut read = || reopen_regular(open_path(&path)?.as_fd())?.read(&mut start);
    let _: std::io::Result<usize> = read();
    let start = String::from_utf8_lossy(&start);
    let line = start.strip_prefix("#!").and_then(|text| text.lines().next()).unwrap_or_default();
    [path].into_iter().chain(line.split_whitespace().map(PathBuf::from)).collect()
}
