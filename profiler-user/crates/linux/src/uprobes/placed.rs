//! The probes that each process has, and the CPU time of those processes.

use std::io;
use std::num::NonZeroUsize;
use std::os::fd::AsFd;
use std::thread::JoinHandle;

use anyhow::Result;
use bpfprof_binary::probes::Role;
use lru::LruCache;
use rustc_hash::FxHashMap;

use super::finder::ProbedFile;
use crate::capture::{Uprobe, UprobePrograms};
use crate::os::threads;
use crate::procfs::{self, PidFd};

/// The most descriptors that probes may take. The limit for perf events keeps their closing to some seconds.
const MAX_LINKS: usize = 4096;
const MAX_EVENTS: usize = 512;
const MAX_PROCESSES: usize = 1024;
const MAX_CLOSING_THREADS: usize = 32;

struct ProbedProcess {
    pidfd: PidFd,
    cpu_seconds: f64,
    files: Vec<(ProbedFile, Vec<(Role, Uprobe)>)>,
}

pub struct PlacedProbes {
    pub programs: UprobePrograms,
    processes: FxHashMap<u32, ProbedProcess>,
    /// The latest pids that have been removed from `processes`, or were gone before they could be added.
    exited: LruCache<u32, ()>,
    everywhere: Vec<Uprobe>,
    /// Which roles are to be in place.
    is_wanted: fn(Role) -> bool,
    closing: Vec<JoinHandle<()>>,
    /// The CPU time of the processes since each was added.
    cpu_seconds: f64,
    /// Why the first process that lacks some of its probes does so.
    pub failure: Option<String>,
}

impl PlacedProbes {
    pub fn new(programs: UprobePrograms) -> Self {
        let (processes, everywhere, closing) = Default::default();
        Self {
            programs,
            processes,
            exited: LruCache::sparse(const { NonZeroUsize::new(MAX_PROCESSES).unwrap() }),
            everywhere,
            is_wanted: |_| true,
            closing,
            cpu_seconds: 0.0,
            failure: None,
        }
    }

    /// Loads the programs that a file's sites need.
    pub fn prepare(&mut self, file: &ProbedFile) -> Result<()> {
        self.programs.load(file.sites.iter().map(|site| site.role))
    }

    pub fn place_everywhere(&mut self, file: &ProbedFile) -> io::Result<()> {
        let mut probes = Vec::new();
        attach(&self.programs, file, None, |_| true, &mut probes)?;
        self.everywhere.extend(probes.into_iter().map(|(_, probe)| probe));
        Ok(())
    }

    fn has_room_for(&self, file: &ProbedFile) -> bool {
        let files = self
            .processes
            .values()
            .flat_map(|process| &process.files)
            .map(|(file, _)| file)
            .chain([file]);
        match self.programs.has_links() {
            true => {
                files
                    .map(|file| file.sites.chunk_by(|a, b| a.role == b.role).count())
                    .sum::<usize>()
                    <= MAX_LINKS
            }
            false => files.map(|file| file.sites.len()).sum::<usize>() <= MAX_EVENTS,
        }
    }

    /// Places a file's probes in a process. Returns whether the process has run without them until now.
    pub fn place(&mut self, pid: u32, file: &ProbedFile) -> bool {
        let known = self.processes.get(&pid);
        if !known.is_some_and(|known| known.pidfd.is_running()) && procfs::has_exited(pid) {
            return known.is_none() && self.exited.put(pid, ()).is_none();
        } else if known.is_some_and(|known| !known.pidfd.is_running()) || !self.has_room_for(file) {
            self.remove_exited();
        }
        let has_file = |known: &ProbedProcess| {
            known.files.iter().any(|(placed, _)| placed.identity == file.identity)
        };
        if self.processes.get(&pid).is_some_and(has_file) {
            return false;
        } else if let Err(error) = self.add(pid, file) {
            self.failure.get_or_insert(format!("{error:#}"));
        }
        true
    }

    fn add(&mut self, pid: u32, file: &ProbedFile) -> Result<()> {
        anyhow::ensure!(
            self.has_room_for(file) && self.processes.len() < MAX_PROCESSES,
            "the target has more than the {} processes that there is room for; select fewer",
            self.processes.len()
        );
        self.prepare(file)?;
        let Some((pidfd, cpu_seconds)) = PidFd::open(pid).zip(procfs::cpu_seconds(pid)) else {
            anyhow::ensure!(
                procfs::has_exited(pid),
                "no more files can be opened; raise `ulimit -n`"
            );
            return Ok(());
        };
        let process = self.processes.entry(pid).or_insert(ProbedProcess {
            pidfd,
            cpu_seconds,
            files: Vec::new(),
        });
        let (_, probes) = process.files.push_mut((file.clone(), Vec::new()));
        Ok(attach(&self.programs, file, Some(pid), self.is_wanted, probes)?)
    }

    /// Removes the probes of the other roles, and places those of these that are missing.
    pub fn keep_roles(&mut self, is_wanted: fn(Role) -> bool) {
        let mut unwanted = Vec::new();
        self.is_wanted = is_wanted;
        for (pid, process) in &mut self.processes {
            for (file, probes) in &mut process.files {
                unwanted.extend(
                    probes.extract_if(.., |(role, _)| !is_wanted(*role)).map(|(_, probe)| probe),
                );
                if let Err(error) = attach(&self.programs, file, Some(*pid), is_wanted, probes) {
                    self.failure.get_or_insert(error.to_string());
                }
            }
        }
        self.close(unwanted);
    }

    pub fn remove_exited(&mut self) {
        self.cpu_seconds();
        let exited = self.processes.extract_if(|_, process| !process.pidfd.is_running());
        let exited = exited.inspect(|(pid, _)| _ = self.exited.put(*pid, ()));
        let probes = exited.flat_map(|(_, process)| process.files).flat_map(|(_, probes)| probes);
        let probes = Vec::from_iter(probes.map(|(_, probe)| probe));
        self.close(probes);
    }

    /// Returns a process that runs on after its first thread has exited. The kernel knows a probe's process by that thread.
    pub fn one_without_first_thread(&self) -> Option<u32> {
        let is_zombie =
            |pid: u32| procfs::status(pid, "State").is_some_and(|state| state.starts_with('Z'));
        self.processes
            .iter()
            .find(|(pid, process)| is_zombie(**pid) && process.pidfd.is_running())
            .map(|(pid, _)| *pid)
    }

    pub fn cpu_seconds(&mut self) -> f64 {
        for (pid, process) in &mut self.processes {
            let now = procfs::cpu_seconds(*pid).unwrap_or(0.0).max(process.cpu_seconds);
            self.cpu_seconds += now - std::mem::replace(&mut process.cpu_seconds, now);
        }
        self.cpu_seconds
    }

    /// Whether some probes that were removed may still be hit.
    pub fn is_closing(&mut self) -> bool {
        self.closing.retain(|thread| !thread.is_finished());
        !self.closing.is_empty()
    }

    /// Closes probes in the background. Perf events go one after another, so the most costly come first.
    pub fn close(&mut self, mut probes: Vec<Uprobe>) {
        probes.sort_by_cached_key(|probe| {
            std::cmp::Reverse(if let Uprobe::Event(event) = probe { event.read().count } else { 0 })
        });
        self.is_closing();
        let threads = if self.programs.has_links() {
            MAX_CLOSING_THREADS.saturating_sub(self.closing.len()).max(1)
        } else {
            1
        };
        let each = probes.len().div_ceil(threads);
        while !probes.is_empty() {
            let some = probes.split_off(probes.len().saturating_sub(each));
            // If no thread can be started, they are closed here.
            self.closing.extend(threads::spawn("close", move || drop(some)));
        }
    }
}

impl Drop for PlacedProbes {
    fn drop(&mut self) {
        self.keep_roles(|_| false);
        let everywhere = std::mem::take(&mut self.everywhere);
        self.close(everywhere);
    }
}

/// Adds to `probes` those of the wanted roles that it lacks. It stops at a failure, since the later roles rely on the earlier.
fn attach(
    programs: &UprobePrograms,
    file: &ProbedFile,
    pid: Option<u32>,
    is_wanted: fn(Role) -> bool,
    probes: &mut Vec<(Role, Uprobe)>,
) -> io::Result<()> {
    for sites in file.sites.chunk_by(|a, b| a.role == b.role) {
        let role = sites[0].role;
        if !is_wanted(role) || probes.iter().any(|(placed, _)| *placed == role) {
            continue;
        }
        let path =
            file.file.path_fd().or(Err(io::Error::other("the file can no longer be opened")))?;
        match programs.attach(
            role,
            path.as_fd(),
            &Vec::from_iter(sites.iter().map(|site| site.file_offset)),
            pid,
        ) {
            Ok(new) => probes.extend(new.into_iter().map(|probe| (role, probe))),
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => break,
            // The allocations whose results are not seen are counted.
            Err(_) if role.is_return() => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
