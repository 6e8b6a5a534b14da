//! What each runtime's state file says.

use std::path::Path;

use bpfprof_profile::{Container, Pod};
use serde_json::Value;

use crate::target::container_id;

#[derive(Clone, Copy)]
pub enum Layout {
    /// `config.v2.json`.
    Docker,
    /// The OCI `config.json` in a task's bundle.
    Containerd,
    /// The list of containers/storage, which Podman and CRI-O use.
    Storage,
    /// `state.json`.
    Runc,
}

pub struct Entry {
    pub container: Container,
    /// Paths within a hierarchy, or names of systemd units. Only needed where these hold no id.
    pub cgroups: Vec<String>,
}

impl Layout {
    pub fn parse(self, path: &Path, json: &str) -> Option<Vec<Entry>> {
        let state: Value = serde_json::from_str(json).ok()?;
        let by_id = |container| Entry { container, cgroups: Vec::new() };
        Some(match self {
            Self::Docker => {
                let name = state["Name"].as_str()?.trim_start_matches('/');
                vec![by_id(named(state["ID"].as_str()?, name))]
            }
            Self::Storage => {
                let entry =
                    |it: &Value| Some(by_id(named(it["id"].as_str()?, it["names"][0].as_str()?)));
                state.as_array()?.iter().filter_map(entry).collect()
            }
            Self::Containerd => {
                let id = path.parent()?.file_name()?.to_str()?;
                let cgroups = state["linux"]["cgroupsPath"].as_str().and_then(requested_cgroup);
                vec![Entry {
                    container: annotated(id, &state["annotations"]),
                    cgroups: Vec::from_iter(cgroups),
                }]
            }
            Self::Runc => {
                let labels = state["config"]["labels"].as_array().into_iter().flatten();
                let labels = labels.filter_map(|label| label.as_str()?.split_once('='));
                let folders = state["cgroup_paths"].as_object()?.iter();
                let cgroups = folders
                    .filter_map(|(controller, it)| within_hierarchy(controller, it.as_str()?));
                vec![Entry {
                    container: annotated(state["id"].as_str()?, &labels.collect()),
                    cgroups: cgroups.collect(),
                }]
            }
        })
    }
}

/// The kubelet names a container `k8s_CONTAINER_POD_NAMESPACE_UID_ATTEMPT`.
fn named(id: &str, name: &str) -> Container {
    match name.split('_').collect::<Vec<_>>()[..] {
        ["k8s", name, pod, namespace, _, _] => in_pod(id, name, Some((namespace, pod))),
        _ => in_pod(id, name, None),
    }
}

fn annotated(id: &str, annotations: &Value) -> Container {
    let any = |keys: &[&str]| keys.iter().find_map(|key| annotations[key].as_str());
    let namespace = any(&["io.kubernetes.cri.sandbox-namespace", "io.kubernetes.pod.namespace"]);
    let pod = namespace.zip(any(&["io.kubernetes.cri.sandbox-name", "io.kubernetes.pod.name"]));
    let name =
        any(&["io.kubernetes.cri.container-name", "io.kubernetes.container.name", "nerdctl/name"]);
    // With plain runc and ctr, a person chooses the id.
    let chosen_id = container_id::in_cgroup_name(id).is_none().then_some(id);
    in_pod(id, name.or(pod.map(|_| "POD")).or(chosen_id).unwrap_or_default(), pod)
}

fn in_pod(id: &str, name: &str, pod: Option<(&str, &str)>) -> Container {
    let pod = pod.map(|(namespace, name)| Pod { namespace: namespace.into(), name: name.into() });
    Container { id: id.into(), name: name.into(), pod }
}

/// An OCI `cgroupsPath` is a path, or `SLICE:PREFIX:NAME` for systemd.
fn requested_cgroup(request: &str) -> Option<String> {
    match request.split(':').collect::<Vec<_>>()[..] {
        [_, prefix, name] => Some(format!("{prefix}-{name}.scope")),
        _ => request.starts_with('/').then(|| request.to_owned()),
    }
}

fn within_hierarchy(controller: &str, folder: &str) -> Option<String> {
    let path = folder.strip_prefix("/sys/fs/cgroup")?;
    let has_mount_folder = !controller.is_empty() || path.starts_with("/unified/");
    let start = if has_mount_folder { path.get(1..)?.find('/')? + 1 } else { 0 };
    Some(path[start..].to_owned())
}
