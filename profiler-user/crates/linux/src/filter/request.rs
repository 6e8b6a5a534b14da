//! Describes what the user asked to sample.

use std::path::PathBuf;

use super::cpus::CpuList;
use crate::procfs;

/// The target options as the user gave them. A sample must match every option that is given, and
/// any one of that option's values.
#[derive(Clone, Debug, Default)]
pub struct TargetRequest {
    pub pids: Vec<u32>,
    pub tids: Vec<u32>,
    /// Process names, each of which matches a comm or the file name of an executable.
    pub names: Vec<String>,
    /// Containers, each given by its name, its id or a prefix of its id.
    pub containers: Vec<String>,
    /// Kubernetes pods, each written as `NAME` or `NAMESPACE/NAME`.
    pub pods: Vec<String>,
    pub cgroups: Vec<PathBuf>,
    pub cpus: Vec<CpuList>,
    /// Whether `pids` and `names` also select the descendants that already run.
    pub children: bool,
}

impl TargetRequest {
    /// Whether any option other than `--cpu` was given.
    pub fn selects_tasks(&self) -> bool {
        self.selects_ids() || !self.names.is_empty() || self.selects_cgroups()
    }

    /// Whether `--pid` or `--tid` was given.
    pub fn selects_ids(&self) -> bool {
        !(self.pids.is_empty() && self.tids.is_empty())
    }

    /// Whether `--container`, `--pod` or `--cgroup` was given.
    pub fn selects_cgroups(&self) -> bool {
        !(self.containers.is_empty() && self.pods.is_empty() && self.cgroups.is_empty())
    }

    /// Returns the processes that have one of `names` now.
    pub fn running_with_name(&self) -> Vec<u32> {
        let all = if self.names.is_empty() { Vec::new() } else { procfs::pids() };
        all.into_iter().filter(|pid| procfs::has_name(*pid, &self.names)).collect()
    }

    /// Returns `roots`, and with `--children` their descendants.
    pub fn with_children(&self, roots: &[u32]) -> Vec<u32> {
        [roots, &super::children::descendants(if self.children { roots } else { &[] })].concat()
    }

    pub fn allows_cpu(&self, cpu: u32) -> bool {
        self.cpus.is_empty() || self.cpus.iter().any(|list| list.contains(cpu))
    }

    /// Describes the request for messages, as in "pid 7; CPU 0-1". Returns `None` if no option was
    /// given.
    pub fn describe(&self) -> Option<String> {
        fn part<T>(kind: &str, values: &[T], show: impl Fn(&T) -> String) -> Option<String> {
            let values: Vec<String> = values.iter().map(show).collect();
            (!values.is_empty()).then(|| format!("{kind} {}", values.join(", ")))
        }
        let parts = [
            part("pid", &self.pids, u32::to_string),
            part("thread", &self.tids, u32::to_string),
            part("processes named", &self.names, String::clone),
            self.children.then(|| "with children".into()),
            part("container", &self.containers, String::clone),
            part("pod", &self.pods, String::clone),
            part("cgroup", &self.cgroups, |path| path.display().to_string()),
            part("CPU", &self.cpus, CpuList::to_string),
        ];
        let parts: Vec<String> = parts.into_iter().flatten().collect();
        (!parts.is_empty()).then(|| parts.join("; "))
    }
}
