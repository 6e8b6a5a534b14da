//! Describes a process by the names of OpenTelemetry's semantic conventions.

use std::collections::BTreeMap;

use bpfprof_profile::text::printable;
use bpfprof_profile::{Recording, Service};
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::resource::v1::Resource;

use super::dictionary::{number, text};

pub const SERVICE_NAME: &str = "service.name";
const UID_LENGTH: usize = 36;

/// One of the user's `attributes` takes the place of ours, and of an earlier one. A service name does so only for
/// the processes that have none of their own.
pub fn of(recording: &Recording, service: Service, attributes: &[(String, String)]) -> Resource {
    let (task, (namespace, name)) = (service.task(), service.name());
    let container = task.and_then(|task| task.container.as_ref());
    let pod = container.and_then(|container| container.pod.as_ref());
    let container_name = container.map_or("", |container| &container.name);
    let cgroup = task.map_or("", |task| &task.cgroup);
    let architecture = match recording.architecture.as_str() {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    let uid = pod.and_then(|_| pod_uid(cgroup)).unwrap_or_default();
    let ours = [
        ("host.name", recording.host.as_str()),
        ("host.arch", architecture),
        (SERVICE_NAME, &name),
        ("service.namespace", namespace.unwrap_or_default()),
        ("process.executable.name", task.map_or("", |task| &task.executable)),
        ("process.linux.cgroup", cgroup),
        ("container.id", container.map_or("", |container| &container.id)),
        (if pod.is_some() { "k8s.container.name" } else { "container.name" }, container_name),
        ("k8s.pod.name", pod.map_or("", |pod| &pod.name)),
        ("k8s.pod.uid", &uid),
        ("k8s.namespace.name", pod.map_or("", |pod| &pod.namespace)),
    ];
    let takes_name = task.is_some_and(|task| task.service_name.is_empty());
    let users = attributes.iter().map(|(key, value)| (key.as_str(), value.as_str()));
    let texts = ours.into_iter().chain(users.filter(|(key, _)| takes_name || *key != SERVICE_NAME));
    let mut all = BTreeMap::from_iter(
        texts
            .filter(|(_, value)| !value.is_empty())
            .map(|(key, value)| (key, text(&printable(value)))),
    );
    all.extend(task.filter(|task| task.pid != 0).map(|task| ("process.pid", number(task.pid))));
    let pair =
        |(key, value): (&str, _)| KeyValue { key: key.into(), value: Some(value), key_strindex: 0 };
    Resource { attributes: all.into_iter().map(pair).collect(), ..Resource::default() }
}

/// The kubelet names a pod's cgroup `podUID`, or under systemd `kubepods-CLASS-podUID.slice` with `_` for each `-`.
fn pod_uid(cgroup: &str) -> Option<String> {
    cgroup.split('/').find_map(|part| {
        let (_, uid) = part.trim_end_matches(".slice").rsplit_once("pod")?;
        (uid.len() == UID_LENGTH).then(|| uid.replace('_', "-"))
    })
}

#[test]
fn a_pods_uid_is_read_under_either_cgroup_driver() {
    let uid = "0f3c1a52-7d1e-4c57-9a0b-5b1f6e2d8c44";
    let slice = format!("kubepods-burstable-pod{}.slice", uid.replace('-', "_"));
    for cgroup in [
        format!("/kubepods/burstable/pod{uid}/3f2a"),
        format!("/kubepods.slice/{slice}/3f2a.scope"),
    ] {
        assert_eq!(pod_uid(&cgroup).unwrap(), uid);
    }
    assert_eq!(pod_uid("/kubepods/burstable"), None);
}
