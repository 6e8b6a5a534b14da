//! Applies the target options to a stored profile, by the labels of its samples.

use std::path::{Path, PathBuf};

use anyhow::Result;
use bpfprof_profile::{Profile, Task, merge};

use super::TargetRequest;
use super::containers::ContainerFilter;

/// Returns the part of `profile` that `request` selects. A stored profile does not record parent
/// pids, so `--pid` and `--name` do not include child processes here, as they do in a recording.
pub fn select(profile: &Profile, request: &TargetRequest) -> Result<Profile> {
    let containers = profile.tasks.iter().filter_map(|task| task.container.clone());
    let container_filter = ContainerFilter::new(request, containers.collect(), "stored")?;
    let is_selected = |task: &Task| {
        let in_cgroup =
            |path: &PathBuf| Path::new(&task.cgroup).starts_with(Path::new("/").join(path));
        (!request.selects_ids()
            || request.pids.contains(&task.pid)
            || request.tids.contains(&task.tid))
            && (request.names.is_empty()
                || request
                    .names
                    .iter()
                    .any(|name| [&task.process, &task.executable].contains(&name)))
            && (request.cgroups.is_empty() || request.cgroups.iter().any(in_cgroup))
            && container_filter.allows(task.container.as_slice())
    };
    let selected_tasks: Vec<bool> = profile.tasks.iter().map(is_selected).collect();
    anyhow::ensure!(
        request.cpus.is_empty() || profile.rows.iter().all(|row| row.cpu.is_some()),
        "this profile does not tell CPUs apart\n  leave out --cpu, or record with it; perf needs --sample-cpu"
    );
    let mut kept = merge::keep(profile, |row| {
        selected_tasks[row.task.index()] && row.cpu.is_none_or(|cpu| request.allows_cpu(cpu))
    });
    // Interrupt handler times and throttled time are totals for the whole recording, which cannot be
    // divided among tasks.
    let recording = &mut kept.recording;
    (recording.handlers, recording.throttled_seconds) = (None, None);
    recording.has_target |= request.selects_tasks();
    recording.target =
        format!("{} in {}", request.describe().unwrap_or_default(), recording.target);
    Ok(kept)
}
