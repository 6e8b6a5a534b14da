//! Parses each container engine's state file into containers and their cgroups.

use std::path::Path;

use bpfprof_profile::{Container, Pod};
use serde_json::Value;

use super::errors::StateError;
use crate::containers::container_id;

#[derive(Clone, Copy)]
pub enum StateFormat {
    /// Docker's `config.v2.json`, which describes one container.
    Docker,
    /// The OCI `config.json` in the bundle of a containerd task.
    Containerd,
    /// The `containers.json` of the containers/storage library, which lists all of Podman's or
    /// CRI-O's containers.
    ContainersStorage,
    /// runc's `state.json`, which describes one container.
    Runc,
}

pub struct ContainerRecord {
    pub container: Container,
    /// The container's cgroups, as paths within a hierarchy or as names of systemd units. They
    /// identify a container whose cgroup path does not contain its id.
    pub cgroups: Vec<String>,
}

impl StateFormat {
    pub fn parse(self, path: &Path, json: &str) -> Result<Vec<ContainerRecord>, StateError> {
        let state = serde_json::from_str(json).or(Err(StateError::Malformed))?;
        self.records_in(path, &state).ok_or(StateError::Malformed)
    }

    /// Returns `None` if `state` lacks a field that this format always has.
    fn records_in(self, path: &Path, state: &Value) -> Option<Vec<ContainerRecord>> {
        let without_cgroups = |container| ContainerRecord { container, cgroups: Vec::new() };
        Some(match self {
            Self::Docker => {
                let name = state["Name"].as_str()?.trim_start_matches('/');
                vec![without_cgroups(container_from_name(state["ID"].as_str()?, name))]
            }
            Self::ContainersStorage => {
                let record = |item: &Value| {
                    Some(without_cgroups(container_from_name(
                        item["id"].as_str()?,
                        item["names"][0].as_str()?,
                    )))
                };
                state.as_array()?.iter().filter_map(record).collect()
            }
            Self::Containerd => {
                let id = path.parent()?.file_name()?.to_str()?;
                let cgroups = state["linux"]["cgroupsPath"].as_str().and_then(parse_cgroups_path);
                vec![ContainerRecord {
                    container: container_from_annotations(id, &state["annotations"]),
                    cgroups: Vec::from_iter(cgroups),
                }]
            }
            Self::Runc => {
                let labels = state["config"]["labels"].as_array().into_iter().flatten();
                let labels = labels.filter_map(|label| label.as_str()?.split_once('='));
                let folders = state["cgroup_paths"].as_object()?.iter();
                let cgroups = folders.filter_map(|(controller, folder)| {
                    path_in_hierarchy(controller, folder.as_str()?)
                });
                vec![ContainerRecord {
                    container: container_from_annotations(state["id"].as_str()?, &labels.collect()),
                    cgroups: cgroups.collect(),
                }]
            }
        })
    }
}

/// Describes a container from its engine's name for it. The kubelet encodes the pod in that name,
/// as `k8s_CONTAINER_POD_NAMESPACE_UID_ATTEMPT`.
fn container_from_name(id: &str, name: &str) -> Container {
    match name.split('_').collect::<Vec<_>>()[..] {
        ["k8s", name, pod, namespace, _, _] => new_container(id, name, Some((namespace, pod))),
        _ => new_container(id, name, None),
    }
}

/// Describes a container from its OCI annotations. A pod's sandbox has no name, and is called `POD`.
fn container_from_annotations(id: &str, annotations: &Value) -> Container {
    let first_of = |keys: &[&str]| keys.iter().find_map(|key| annotations[key].as_str());
    let namespace =
        first_of(&["io.kubernetes.cri.sandbox-namespace", "io.kubernetes.pod.namespace"]);
    let pod =
        namespace.zip(first_of(&["io.kubernetes.cri.sandbox-name", "io.kubernetes.pod.name"]));
    let name = first_of(&[
        "io.kubernetes.cri.container-name",
        "io.kubernetes.container.name",
        "nerdctl/name",
    ]);
    // With plain runc and ctr the user chooses the id, so an id that is not 64 hex digits is a name.
    let chosen_id = container_id::from_cgroup_name(id).is_none().then_some(id);
    new_container(id, name.or(pod.map(|_| "POD")).or(chosen_id).unwrap_or_default(), pod)
}

fn new_container(id: &str, name: &str, pod: Option<(&str, &str)>) -> Container {
    let pod = pod.map(|(namespace, name)| Pod { namespace: namespace.into(), name: name.into() });
    Container { id: id.into(), name: name.into(), pod }
}

/// Turns an OCI `cgroupsPath` into a cgroup path or, if it is `SLICE:PREFIX:NAME`, into the name of
/// a systemd unit.
fn parse_cgroups_path(cgroups_path: &str) -> Option<String> {
    match cgroups_path.split(':').collect::<Vec<_>>()[..] {
        [_, prefix, name] => Some(format!("{prefix}-{name}.scope")),
        _ => cgroups_path.starts_with('/').then(|| cgroups_path.to_owned()),
    }
}

/// Strips the hierarchy's mount point from a folder under `/sys/fs/cgroup`. runc gives v2 an empty
/// `controller`.
fn path_in_hierarchy(controller: &str, folder: &str) -> Option<String> {
    let path = folder.strip_prefix("/sys/fs/cgroup")?;
    let has_mount_folder = !controller.is_empty() || path.starts_with("/unified/");
    let start = if has_mount_folder { path.get(1..)?.find('/')? + 1 } else { 0 };
    Some(path[start..].to_owned())
}
