//! Recognises a container by the name of its cgroup.

/// The container id in one component of a cgroup's path.
pub fn in_cgroup_name(name: &str) -> Option<&str> {
    let name = name.strip_suffix(".scope").unwrap_or(name);
    let (prefix, id) = name.split_at_checked(name.len().checked_sub(64)?)?;
    let is_id = id.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    let stands_alone = prefix.is_empty() || prefix.ends_with(['-', ':']);
    // A container's monitor has the same id, in a cgroup beside it.
    (is_id && stands_alone && !prefix.ends_with("conmon-")).then_some(id)
}

#[test]
fn every_runtimes_spelling_is_recognised_and_no_monitors() {
    let id = "3f2a91c04b7e".repeat(6)[..64].to_owned();
    for name in [
        "ID",
        "docker-ID.scope",
        "cri-containerd-ID.scope",
        "crio-ID.scope",
        "crio-ID",
        "libpod-ID.scope",
        "libpod-ID",
        "nerdctl-ID.scope",
        "kubepods-burstable-pod1_2.slice:cri-containerd:ID",
    ] {
        assert_eq!(in_cgroup_name(&name.replace("ID", &id)), Some(id.as_str()), "{name}");
    }
    for name in [
        "libpod-conmon-ID.scope",
        "crio-conmon-ID.scope",
        "crio-conmon-ID",
        "aID",
        "ID.mount",
        "é",
        "IDé",
        "docker.service",
    ] {
        assert_eq!(in_cgroup_name(&name.replace("ID", &id)), None, "{name}");
    }
}
