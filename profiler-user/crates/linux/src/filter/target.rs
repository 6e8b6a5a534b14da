//! Checks the requested pids, threads and CPUs against the running host.

use std::ffi::OsString;

use anyhow::{Result, bail, ensure};
use bpfprof_profile::text::printable;

use super::TargetRequest;
use super::cpus::{self, CpuList};
use crate::procfs;

/// What a recording samples: a request whose pids, threads and CPUs exist on this host.
pub struct Target {
    pub request: TargetRequest,
    /// The file name of the command after `--`, if that command is what is sampled.
    pub command: Option<String>,
    /// The pids that `--pid` selects now, and those of the processes that own the threads given to `--tid`.
    pub processes: Vec<u32>,
}

impl Target {
    /// Fails if a requested task or CPU does not exist. Pass `command` only if the command after
    /// `--` is to be sampled, which is when no other option selects a target.
    pub fn resolve(request: TargetRequest, command: Option<&OsString>) -> Result<Self> {
        let mut processes = Vec::new();
        for &pid in &request.pids {
            match procfs::tgid(pid) {
                None => bail!("no process has pid {pid}\n  `ps -e` lists the running ones"),
                Some(owner) if owner != pid => bail!(
                    "{pid} is a thread of process {owner}\n  use `--pid {owner}` or `--tid {pid}`"
                ),
                Some(_) => processes.push(pid),
            }
        }
        let mut processes = request.with_children(&processes);
        for &tid in &request.tids {
            let Some(owner) = procfs::tgid(tid) else {
                bail!("no thread has id {tid}\n  `ps -eL` lists the running ones");
            };
            processes.push(owner);
        }
        let (possible, online) = (cpus::possible()?, cpus::online()?);
        if let Some(cpu) =
            request.cpus.iter().flat_map(CpuList::iter).find(|cpu| !possible.contains(*cpu))
        {
            bail!("there is no CPU {cpu}\n  online CPUs: {online}");
        }
        ensure!(
            online.iter().any(|cpu| request.allows_cpu(cpu)),
            "every CPU given to --cpu is offline\n  online CPUs: {online}"
        );
        let file_name = |program: &OsString| {
            printable(program.to_string_lossy().rsplit('/').next().unwrap_or_default())
        };
        Ok(Self { request, command: command.map(file_name), processes })
    }

    /// Whether the pid filter is needed, for `--pid`, `--tid` or a sampled command.
    pub fn selects_ids(&self) -> bool {
        self.command.is_some() || self.request.selects_ids()
    }

    /// Whether only some tasks are sampled, rather than all that run on the selected CPUs.
    pub fn selects_tasks(&self) -> bool {
        self.command.is_some() || self.request.selects_tasks()
    }

    pub fn describe(&self) -> String {
        match (&self.command, self.request.describe()) {
            (Some(command), Some(cpus)) => format!("command {command}; {cpus}"),
            (Some(command), None) => format!("command {command}"),
            (None, Some(selection)) => selection,
            (None, None) => "the whole machine".to_owned(),
        }
    }
}
