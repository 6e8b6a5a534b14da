//! Turns what the user asked for into a filter, and cgroups into labels. Reads procfs and the
//! container runtimes' state, and imports only `os` and `profile`.

mod cgroupfs;
mod cgroups;
mod command;
mod container_id;
mod containers;
pub mod cpus;
pub mod procfs;
mod runtimes;
pub mod stored;
mod throttling;
mod user;

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};

pub use cgroupfs::{Hierarchy, mounts as cgroup_mounts};
pub use cgroups::{Cgroups, Verdict};
pub use command::{LaunchError, launch};
pub use throttling::Throttling;
pub use user::{User, can_write};

use bpfprof_profile::text::printable;

use cpus::CpuList;

/// The values of one option form a union, and different options must all match.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "What to sample")]
pub struct Request {
    /// These processes, with their threads and the children that they start later
    #[arg(short, long = "pid", value_name = "LIST", value_delimiter = ',', value_parser = task_id())]
    pub pids: Vec<u32>,
    /// These threads
    #[arg(short, long = "tid", value_name = "LIST", value_delimiter = ',', value_parser = task_id())]
    pub tids: Vec<u32>,
    /// Processes with this whole process or executable name, now or later (repeatable)
    #[arg(long = "name", value_name = "NAME", value_parser = name)]
    pub names: Vec<String>,
    /// This container, by name, id or id prefix (repeatable)
    #[arg(long = "container", value_name = "ID_OR_NAME", value_parser = name)]
    pub containers: Vec<String>,
    /// This Kubernetes pod (repeatable)
    #[arg(long = "pod", value_name = "[NAMESPACE/]NAME", value_parser = name)]
    pub pods: Vec<String>,
    /// This cgroup and those beneath it (repeatable)
    #[arg(long = "cgroup", value_name = "PATH")]
    pub cgroups: Vec<PathBuf>,
    /// These CPUs, as in 0,2-3
    #[arg(short = 'C', long = "cpu", value_name = "LIST")]
    pub cpus: Vec<CpuList>,
}

fn task_id() -> impl clap::builder::TypedValueParser<Value = u32> {
    clap::value_parser!(u32).range(1..=i64::from(i32::MAX))
}

fn name(text: &str) -> Result<String, &'static str> {
    (1..=255).contains(&text.len()).then(|| text.to_owned()).ok_or("a name has 1 to 255 bytes")
}

impl Request {
    /// Whether some option selects tasks, rather than CPUs.
    pub fn selects_tasks(&self) -> bool {
        self.selects_ids() || !self.names.is_empty() || self.selects_cgroups()
    }

    pub fn selects_ids(&self) -> bool {
        !(self.pids.is_empty() && self.tids.is_empty())
    }

    pub fn selects_cgroups(&self) -> bool {
        !(self.containers.is_empty() && self.pods.is_empty() && self.cgroups.is_empty())
    }

    pub fn allows_cpu(&self, cpu: u32) -> bool {
        self.cpus.is_empty() || self.cpus.iter().any(|list| list.contains(cpu))
    }

    /// The selection in words, or `None` if it selects everything.
    pub fn describe(&self) -> Option<String> {
        fn part<T>(kind: &str, values: &[T], show: impl Fn(&T) -> String) -> Option<String> {
            let values: Vec<String> = values.iter().map(show).collect();
            (!values.is_empty()).then(|| format!("{kind} {}", values.join(", ")))
        }
        let parts = [
            part("pid", &self.pids, u32::to_string),
            part("thread", &self.tids, u32::to_string),
            part("processes named", &self.names, String::clone),
            part("container", &self.containers, String::clone),
            part("pod", &self.pods, String::clone),
            part("cgroup", &self.cgroups, |path| path.display().to_string()),
            part("CPU", &self.cpus, CpuList::to_string),
        ];
        let parts: Vec<String> = parts.into_iter().flatten().collect();
        (!parts.is_empty()).then(|| parts.join("; "))
    }
}

/// A request that has been checked against this host.
pub struct Target {
    pub request: Request,
    /// The file name of the command, if it is the thing to sample.
    pub command: Option<String>,
    /// The processes that `--pid` names and that hold the threads of `--tid`.
    pub processes: Vec<u32>,
}

impl Target {
    /// `command` is the program to sample, if there is one and nothing else is selected.
    pub fn resolve(request: Request, command: Option<&OsString>) -> Result<Self> {
        let mut processes = Vec::new();
        for &pid in &request.pids {
            match procfs::process_of(pid) {
                None => bail!("no process has pid {pid}\n  `ps -e` lists the running ones"),
                Some(owner) if owner != pid => bail!(
                    "{pid} is a thread of process {owner}\n  use `--pid {owner}` or `--tid {pid}`"
                ),
                Some(_) => processes.push(pid),
            }
        }
        for &tid in &request.tids {
            let Some(owner) = procfs::process_of(tid) else {
                bail!("no thread has id {tid}\n  `ps -eL` lists the running ones");
            };
            processes.push(owner);
        }
        let (present, online) = (cpus::possible()?, cpus::online()?);
        if let Some(cpu) =
            request.cpus.iter().flat_map(CpuList::iter).find(|cpu| !present.contains(*cpu))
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

    pub fn selects_ids(&self) -> bool {
        self.command.is_some() || self.request.selects_ids()
    }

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
