//! Recognises a container by the name of its cgroup.

/// Returns the 64-digit container id in one component of a cgroup path, as in `docker-ID.scope`.
pub fn from_cgroup_name(name: &str) -> Option<&str> {
    let name = name.strip_suffix(".scope").unwrap_or(name);
    let (prefix, id) = name.split_at_checked(name.len().checked_sub(64)?)?;
    let is_id = id.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    let follows_separator = prefix.is_empty() || prefix.ends_with(['-', ':']);
    // conmon, the monitor process of Podman and CRI-O, runs outside the container, in a sibling
    // cgroup whose name has the same id.
    (is_id && follows_separator && !prefix.ends_with("conmon-")).then_some(id)
}

#[test]
fn each_engines_cgroup_name_is_recognised_but_not_conmons() {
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
        assert_eq!(from_cgroup_name(&name.replace("ID", &id)), Some(id.as_str()), "{name}");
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
        assert_eq!(from_cgroup_name(&name.replace("ID", &id)), None, "{name}");
    }
}
