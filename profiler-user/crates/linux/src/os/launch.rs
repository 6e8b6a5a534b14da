//! Starts the command that follows `--`.

use std::ffi::OsString;
use std::io::Read;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use bpfprof_profile::text::printable;
use rustix::process::{Gid, Resource, Rlimit, Uid, setrlimit};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};
use tokio::process::{Child, Command};

use super::files::{open_path, reopen_regular};
use super::limits::Limit;
use super::signals;
use super::user::User;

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
/// bpfprof inherited, and `limits` should be those that bpfprof inherited and has raised.
pub fn launch(
    argv: &[OsString],
    extra_env: &[(&str, OsString)],
    user: Option<&User>,
    limits: Vec<(Resource, Rlimit)>,
    output_to_stderr: bool,
) -> Result<Child, LaunchError> {
    let mut command = Command::new(&argv[0]);
    command.args(&argv[1..]).envs(extra_env.iter().cloned());
    if output_to_stderr {
        command.stdout(io::stderr());
    }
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
    let program = printable(&argv[0].to_string_lossy());
    command.spawn().map_err(|cause| LaunchError { program, cause })
}

/// Returns the file that a command runs, with its links followed, and the words of its `#!` line. A
/// command that cannot be found or read has none, and starting it reports that.
pub fn program_names(command: &Path) -> Vec<PathBuf> {
    let folders = std::env::var_os("PATH").filter(|_| command.components().count() == 1);
    let candidates = std::env::split_paths(folders.as_deref().unwrap_or_default());
    let found = candidates.flat_map(|folder| folder.join(command).canonicalize());
    let Some(path) = found.into_iter().next() else { return Vec::new() };
    let mut start = [0; 128];
    let mut read = || reopen_regular(open_path(&path)?.as_fd())?.read(&mut start);
    let _: std::io::Result<usize> = read();
    let start = String::from_utf8_lossy(&start);
    let line = start.strip_prefix("#!").and_then(|text| text.lines().next()).unwrap_or_default();
    [path].into_iter().chain(line.split_whitespace().map(PathBuf::from)).collect()
}
