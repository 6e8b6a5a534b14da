//! The target options, applied to the labels of a stored profile.

use std::collections::BTreeSet;

use anyhow::Result;

use super::Request;
use super::containers::{Selector, pick_pod};
use crate::profile::{Container, Profile, Task, merge};

/// A stored profile does not know who started whom, so a pid or a name comes without its children.
pub fn select(profile: &Profile, request: &Request) -> Result<Profile> {
    let among = "stored";
    let mut containers: BTreeSet<Container> =
        profile.tasks.iter().filter_map(|task| task.container.clone()).collect();
    let pods: Vec<_> = request
        .pods
        .iter()
        .map(|text| pick_pod(text, &containers, among))
        .collect::<Result<_>>()?;
    let in_pod =
        |it: &Container| pods.is_empty() || it.pod.as_ref().is_some_and(|pod| pods.contains(pod));
    containers.retain(in_pod);
    let selectors: Vec<_> = request
        .containers
        .iter()
        .map(|text| Selector::pick(text, &containers, among))
        .collect::<Result<_>>()?;

    let wanted = |task: &Task| {
        let container = task.container.as_ref();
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
            && (pods.is_empty() || container.is_some_and(in_pod))
            && (selectors.is_empty()
                || container
                    .is_some_and(|it| selectors.iter().any(|selector| selector.matches(it))))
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
