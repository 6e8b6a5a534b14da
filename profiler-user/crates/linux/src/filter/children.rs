//! The descendants of a target that already run: `--children` samples them, and otherwise the busy ones are named.

use std::collections::BTreeMap;

use bpfprof_profile::Warning;
use bpfprof_profile::text::printable;
use rustc_hash::{FxHashMap, FxHashSet};

use super::TargetRequest;
use crate::procfs;

/// Descendants that together used less of a CPU than this are not worth a warning.
const MIN_CPUS_FOR_WARNING: f64 = 0.05;
const MAX_NAMES: usize = 3;

/// Returns the running descendants of `roots`, without the roots, and without bpfprof and its own descendants.
pub fn descendants(roots: &[u32]) -> Vec<u32> {
    if roots.is_empty() {
        return Vec::new();
    }
    let mut children = FxHashMap::<u32, Vec<u32>>::default();
    for pid in procfs::pids().into_iter().filter(|pid| *pid != std::process::id()) {
        if let Some(parent) = procfs::status(pid, "PPid").and_then(|text| text.parse().ok()) {
            children.entry(parent).or_default().push(pid);
        }
    }
    let (mut found, mut pending) = (Vec::new(), roots.to_vec());
    while let Some(parent) = pending.pop() {
        let own = children.remove(&parent).unwrap_or_default();
        found.extend(&own);
        pending.extend(own);
    }
    let roots = FxHashSet::from_iter(roots);
    found.retain(|pid| !roots.contains(pid));
    found
}

/// The descendants that a recording leaves out, each with the CPU time that it had at the start.
pub struct LeftOut(Vec<(u32, f64)>);

impl LeftOut {
    pub fn of(request: &TargetRequest) -> Self {
        let roots = match request {
            TargetRequest { children: true, .. } => Vec::new(),
            TargetRequest { pids, .. } if !pids.is_empty() => pids.clone(),
            _ => request.running_with_name(),
        };
        let timed = |pid| Some((pid, procfs::cpu_seconds(pid)?));
        Self(descendants(&roots).into_iter().filter_map(timed).collect())
    }

    /// Names those that have been busy in the `seconds` since, and still run.
    pub fn warning(&self, seconds: f64) -> Option<Warning> {
        let mut by_name = BTreeMap::<String, f64>::new();
        for (pid, before) in &self.0 {
            if let Some((now, name)) = procfs::cpu_seconds(*pid).zip(procfs::status(pid, "Name")) {
                *by_name.entry(name).or_default() += (now - before).max(0.0) / seconds.max(0.1);
            }
        }
        let cpus: f64 = by_name.values().sum();
        let mut busy =
            Vec::from_iter(by_name.into_iter().filter(|(_, used)| *used >= cpus / 100.0));
        busy.sort_by(|a, b| b.1.total_cmp(&a.1));
        let names = Vec::from_iter(busy.iter().take(MAX_NAMES).map(|(name, _)| printable(name)));
        let message = format!(
            "children that the target had already started ({}) used {cpus:.2} CPUs, and were not sampled; add --children",
            names.join(", ")
        );
        (cpus >= MIN_CPUS_FOR_WARNING).then(|| Warning::new(Warning::CHILDREN_LEFT_OUT, message))
    }
}
