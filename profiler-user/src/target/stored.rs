//! The target options, applied to the labels of a stored profile.

use anyhow::Result;
use bpfprof_profile::{Profile, Task, merge};

use super::Request;
use super::containers::Choice;

/// A stored profile does not know who started whom, so a pid or a name comes without its children.
pub fn select(profile: &Profile, request: &Request) -> Result<Profile> {
    let containers = profile.tasks.iter().filter_map(|task| task.container.clone());
    let choice = Choice::pick(request, containers.collect(), "stored")?;
    let wanted = |task: &Task| {
        let in_cgroup = |path: &std::path::PathBuf| {
            std::path::Path::new(&task.cgroup).starts_with(std::path::Path::new("/").join(path))
        };
        (!request.selects_ids()
            || request.pids.contains(&task.pid)
            || request.tids.contains(&task.tid))
            && (request.names.is_empty()
                || request
                    .names
                    .iter()
                    .any(|name| [&task.process, &task.executable].contains(&name)))
            && (request.cgroups.is_empty() || request.cgroups.iter().any(in_cgroup))
            && choice.allows(task.container.as_slice())
    };
    let tasks: Vec<bool> = profile.tasks.iter().map(wanted).collect();
    anyhow::ensure!(
        request.cpus.is_empty() || profile.rows.iter().all(|row| row.cpu.is_some()),
        "this profile does not tell CPUs apart\n  leave out --cpu, or record with it"
    );
    let mut kept = merge::keep(profile, |row| {
        tasks[row.task.index()] && row.cpu.is_none_or(|cpu| request.allows_cpu(cpu))
    });
    // These were measured for the whole recording.
    let recording = &mut kept.recording;
    (recording.handlers, recording.throttled_seconds) = (None, None);
    recording.has_target |= request.selects_tasks();
    recording.target =
        format!("{} in {}", request.describe().unwrap_or_default(), recording.target);
    Ok(kept)
}
