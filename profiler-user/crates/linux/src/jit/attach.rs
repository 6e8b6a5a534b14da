//! Gives a runtime's attacher the sockets and signals that it needs to reach a live process.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use bpfprof_runtimes::attach::{AttachOutcome, AttachTarget, Attacher, RuntimeFlags, STEP_TIMEOUT};
use rustix::fs::{AtFlags, Mode, OFlags, openat, statat, unlinkat};
use rustix::net::sockopt::{Timeout, set_socket_timeout, socket_peercred};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, socket_with};
use rustix::process::{Gid, Signal, Uid, getegid, geteuid};
use rustix::thread::{set_thread_res_gid, set_thread_res_uid};

use super::process_root::ProcessRoot;
use crate::os::files::{open_path_nofollow, proc_fd_path};
use crate::os::threads;
use crate::procfs::{self, ClockOffsets, PidFd};

/// Attaches to a process. `read_flags` is called only if the attacher needs the runtime's flags.
pub fn attach(
    attacher: &'static dyn Attacher,
    root: &Arc<ProcessRoot>,
    read_flags: impl FnOnce() -> Option<RuntimeFlags>,
) -> AttachOutcome {
    let attempt = |flags: Option<RuntimeFlags>| {
        on_own_thread(root, move |target| attacher.attach(target, flags.as_ref()))
    };
    match attempt(None) {
        AttachOutcome::NeedsFlags => {
            read_flags().map_or(AttachOutcome::NotReady, |flags| attempt(Some(flags)))
        }
        outcome => outcome,
    }
}

pub fn detach(attacher: &'static dyn Attacher, root: &Arc<ProcessRoot>) -> AttachOutcome {
    on_own_thread(root, |target| attacher.detach(target))
}

/// A process controls its own folders, which may hang, so the work runs on a thread that can be
/// abandoned.
fn on_own_thread(
    root: &Arc<ProcessRoot>,
    work: impl FnOnce(&AttachedProcess) -> AttachOutcome + Send + 'static,
) -> AttachOutcome {
    let root = root.clone();
    let work = move || work(&AttachedProcess { pidfd: root.identity.pidfd(), root });
    threads::run_with_timeout("attach", 4 * STEP_TIMEOUT, work).unwrap_or(AttachOutcome::NotReady)
}

struct AttachedProcess {
    root: Arc<ProcessRoot>,
    /// This is `None` if the process has exited.
    pidfd: Option<PidFd>,
}

impl AttachedProcess {
    fn pid(&self) -> u32 {
        self.root.identity.pid
    }

    fn tmp(&self) -> io::Result<&OwnedFd> {
        self.root.tmp.as_ref().ok_or(io::ErrorKind::NotFound.into())
    }

    /// Runs `act` as the process's user. A runtime talks only to its own user, and in a user
    /// namespace root is not that. This also keeps us from doing more in its folders than it could.
    fn as_its_user<T>(&self, act: impl FnOnce() -> T) -> T {
        let (own_uid, own_gid, identity) = (geteuid(), getegid(), &self.root.identity);
        // Without the privilege these calls fail, and then only our own user's processes respond.
        let _ = set_thread_res_gid(None, Gid::from_raw(identity.gid), None);
        let _ = set_thread_res_uid(None, Uid::from_raw(identity.uids[1]), None);
        let result = act();
        let _ = set_thread_res_uid(None, own_uid, None);
        let _ = set_thread_res_gid(None, own_gid, None);
        result
    }

    fn try_connect(&self, folder: Option<&str>, name: &str) -> io::Result<UnixStream> {
        let other_folder =
            folder.map(|path| self.root.root.open_path(Path::new(path))).transpose()?;
        let folder = other_folder.as_ref().map_or_else(|| self.tmp(), Ok)?;
        let socket = self.as_its_user(|| {
            let path_fd = open_path_nofollow(folder, name)?;
            let socket =
                socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
            // Connecting waits for as long as the listener's queue is full.
            set_socket_timeout(&socket, Timeout::Send, Some(STEP_TIMEOUT))?;
            rustix::net::connect(&socket, &SocketAddrUnix::new(proc_fd_path(&path_fd))?)?;
            io::Result::Ok(UnixStream::from(socket))
        })?;
        if socket_peercred(&socket)?.pid.as_raw_pid() as u32 != self.pid() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        socket.set_read_timeout(Some(STEP_TIMEOUT))?;
        Ok(socket)
    }
}

impl AttachTarget for AttachedProcess {
    fn namespace_pid(&self) -> u32 {
        self.root.identity.namespace_pid
    }

    fn namespace_start_ticks(&self) -> u64 {
        let tick_nanoseconds = 1_000_000_000 / rustix::param::clock_ticks_per_second() as i64;
        let ahead = self.root.clocks.boot - ClockOffsets::of("self").boot;
        self.root.identity.start_ticks.wrapping_add_signed(ahead / tick_nanoseconds)
    }

    fn is_alive(&self) -> bool {
        self.pidfd.as_ref().is_some_and(PidFd::is_running)
    }

    fn variable(&self, name: &str) -> Option<String> {
        let variables = procfs::read(&format!("/proc/{}/environ", self.pid()))?;
        variables
            .split('\0')
            .find_map(|variable| Some(variable.strip_prefix(name)?.strip_prefix('=')?.into()))
    }

    fn writes_jit_symbols(&self) -> bool {
        let names = [self.root.identity.perf_map_name(), self.root.identity.jitdump_name()];
        let is_jit_file = |path: std::path::PathBuf| names.iter().any(|name| path.ends_with(name));
        let descriptors = std::fs::read_dir(format!("/proc/{}/fd", self.pid()));
        descriptors
            .into_iter()
            .flatten()
            .flatten()
            .any(|entry| entry.path().read_link().is_ok_and(is_jit_file))
    }

    fn connect(&self, folder: Option<&str>, name: &str) -> Option<UnixStream> {
        // Whatever the error is, the process is not listening yet. The attacher tries again later,
        // and the summary counts the frames that stay unsymbolized.
        self.try_connect(folder, name).ok()
    }

    fn can_handle_sigquit(&self, thread_names: &[&str]) -> bool {
        let pid = self.pid();
        let catches_sigquit = |mask: String| {
            u64::from_str_radix(&mask, 16).is_ok_and(|mask| mask & 1 << (libc::SIGQUIT - 1) != 0)
        };
        let has_name = |tid| {
            procfs::read(&format!("/proc/{pid}/task/{tid}/comm"))
                .is_some_and(|name| thread_names.contains(&name.trim_end_matches('\n')))
        };
        procfs::status(pid, "SigCgt").is_some_and(catches_sigquit)
            && procfs::threads(pid).into_iter().any(has_name)
            && procfs::status(pid, "State").is_some_and(|state| state.starts_with(['R', 'S']))
    }

    fn send_sigquit(&self) {
        self.pidfd.iter().for_each(|pidfd| pidfd.signal(Signal::QUIT));
    }

    fn has_empty_tmp_file(&self, name: &str) -> bool {
        let status = self.tmp().and_then(|tmp| Ok(statat(tmp, name, AtFlags::SYMLINK_NOFOLLOW)?));
        status
            .is_ok_and(|status| status.st_uid == self.root.identity.uids[1] && status.st_size == 0)
    }

    fn create_tmp_file(&self, name: &str) -> io::Result<()> {
        let (tmp, flags) =
            (self.tmp()?, OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC);
        Ok(self.as_its_user(|| openat(tmp, name, flags, Mode::RUSR | Mode::WUSR)).map(drop)?)
    }

    fn remove_tmp_file(&self, name: &str) {
        // The process, or another recording, may have removed it already.
        let _ = self.tmp().map(|tmp| self.as_its_user(|| unlinkat(tmp, name, AtFlags::empty())));
    }
}
