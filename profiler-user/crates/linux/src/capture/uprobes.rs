//! Attaches the BPF program's functions as uprobes. Each lasts until its descriptor is closed, as it is when bpfprof is killed.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use anyhow::Result;
use bpfprof_binary::probes::Role;

use super::linker::Linker;
use super::perf::{self, PerfEvent};
use super::probes::EntryPoint;
use super::syscall::{self, Instruction, ProgramKind};
use crate::os::files::proc_fd_path;
use crate::preflight::PreflightError;
use crate::procfs;

/// Tests set this to have a new kernel do without uprobe links.
const TEST_VARIABLE: &str = "BPFPROF_TEST_UPROBE_EVENTS";

/// What keeps probes in place. Closing one waits for other CPUs, for tens of milliseconds.
pub enum Uprobe {
    /// Any number of probes in one file. Links can be closed side by side.
    Link(#[expect(dead_code, reason = "it is held until it is closed")] OwnedFd),
    /// One probe. The kernel closes one event at a time.
    Event(PerfEvent),
}

/// Returns the kind of program for this kernel's best way to attach a uprobe.
pub(super) fn program_kind() -> ProgramKind {
    // Links came with Linux 6.6, and at first served only a process's first thread. The change that mended that also
    // refuses a negative pid, and does so before it finds that the path is no file.
    let refusal = |pid| {
        let code = [Instruction::RETURN_ZERO, Instruction::EXIT];
        let program = syscall::load_instructions(ProgramKind::UprobeLink, &code).ok()?;
        syscall::link_uprobes(program.as_fd(), c"/", &[0], pid).err()?.raw_os_error()
    };
    match [0, -1].map(refusal) {
        [Some(libc::EBADF), Some(libc::EINVAL)] if std::env::var_os(TEST_VARIABLE).is_none() => {
            ProgramKind::UprobeLink
        }
        _ => ProgramKind::UprobeEvent,
    }
}

pub struct UprobePrograms {
    linker: Arc<Linker>,
    entry: EntryPoint,
    /// The type of the `uprobe` PMU, if probes are perf events.
    pmu: Option<u32>,
    loaded: BTreeMap<Role, OwnedFd>,
}

impl UprobePrograms {
    pub(super) fn new(linker: Arc<Linker>, entry: EntryPoint, kind: ProgramKind) -> Result<Self> {
        let pmu = procfs::read("/sys/bus/event_source/devices/uprobe/type")
            .and_then(|text| text.trim().parse().ok());
        let missing = || {
            PreflightError::new(
                "this kernel has no uprobes",
                "boot one built with CONFIG_UPROBE_EVENTS=y, and mount /sys",
            )
        };
        let pmu =
            (kind == ProgramKind::UprobeEvent).then(|| pmu.ok_or_else(missing)).transpose()?;
        Ok(Self { linker, entry, pmu, loaded: BTreeMap::new() })
    }

    pub fn has_links(&self) -> bool {
        self.pmu.is_none()
    }

    fn load_functions(&self, names: &[String]) -> Result<Vec<OwnedFd>> {
        let kind =
            if self.has_links() { ProgramKind::UprobeLink } else { ProgramKind::UprobeEvent };
        self.linker.load(&Vec::from_iter(names.iter().map(|name| (name.as_str(), kind))))
    }

    /// Loads the programs of those roles that have none yet.
    pub fn load(&mut self, roles: impl Iterator<Item = Role>) -> Result<()> {
        let function = |role| match role {
            Role::Return => "on_return".into(),
            Role::ReturnOfArgument => "on_return_of_argument".into(),
            Role::Free => "on_free".into(),
            Role::Realloc => self.entry.of("on_realloc"),
            Role::ReallocArray => self.entry.of("on_reallocarray"),
            Role::Malloc => self.entry.of("on_malloc"),
            Role::Calloc => self.entry.of("on_calloc"),
            Role::Memalign => self.entry.of("on_memalign"),
            Role::PosixMemalign => self.entry.of("on_posix_memalign"),
            Role::Call => self.entry.of("sample_uprobe"),
        };
        let new = BTreeMap::from_iter(
            roles.filter(|role| !self.loaded.contains_key(role)).map(|role| (role, function(role))),
        );
        let programs = self.load_functions(&Vec::from_iter(new.values().cloned()))?;
        self.loaded.extend(new.into_keys().zip(programs));
        Ok(())
    }

    /// Places probes in one process, or without a pid in every process. Their role's program must have been loaded.
    pub fn attach(
        &self,
        role: Role,
        file: BorrowedFd,
        offsets: &[u64],
        pid: Option<u32>,
    ) -> io::Result<Vec<Uprobe>> {
        self.attach_program(
            self.loaded.get(&role).ok_or(io::ErrorKind::NotFound)?.as_fd(),
            file,
            offsets,
            pid,
        )
    }

    /// Places probes in our own process that cost what an allocator's do, and count nothing.
    pub fn attach_for_calibration(&self, file: BorrowedFd, offsets: &[u64]) -> Result<Vec<Uprobe>> {
        let programs = self.load_functions(&["on_calibration".into()])?;
        Ok(self.attach_program(programs[0].as_fd(), file, offsets, Some(std::process::id()))?)
    }

    fn attach_program(
        &self,
        program: BorrowedFd,
        file: BorrowedFd,
        offsets: &[u64],
        pid: Option<u32>,
    ) -> io::Result<Vec<Uprobe>> {
        let path = CString::new(proc_fd_path(file))?;
        let Some(pmu) = self.pmu else {
            return Ok(vec![Uprobe::Link(syscall::link_uprobes(
                program,
                &path,
                offsets,
                pid.unwrap_or(0) as i32,
            )?)]);
        };
        let open = |offset: &u64| {
            let attributes =
                perf::with_config(perf::attributes(pmu, 0), [0, path.as_ptr() as u64, *offset]);
            // The program runs on every CPU, whichever one the event has.
            let any_cpu = || PerfEvent::open(attributes, rustix::thread::sched_getcpu() as u32);
            let event =
                pid.map_or_else(any_cpu, |pid| PerfEvent::open_for_task(attributes, pid))?;
            event.run_on_each_sample(program).map(|()| Uprobe::Event(event))
        };
        offsets.iter().map(open).collect()
    }
}
