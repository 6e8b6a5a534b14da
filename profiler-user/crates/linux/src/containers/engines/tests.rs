//! Tests container names against state files that have the paths and keys that each engine writes.

use super::*;

fn id_of_digit(digit: char) -> String {
    digit.to_string().repeat(64)
}

/// Returns the label of the container at `cgroup`, given one state file. The container's id replaces
/// `ID` in the paths, and `<ID>` in the JSON.
fn label(file: &str, json: &str, cgroup: &str) -> Option<String> {
    label_with_owner(None, file, json, cgroup)
}

fn label_with_owner(user: Option<u32>, file: &str, json: &str, cgroup: &str) -> Option<String> {
    let start = Instant::now();
    let index = scan_one_file(user, file, json);
    index
        .containers_on_path(&cgroup.replace("ID", &id_of_digit('a')), start)
        .last()
        .map(Container::label)
}

/// Scans a state folder that holds one file, and that belongs to `user` or else to the system.
fn scan_one_file(user: Option<u32>, file: &str, json: &str) -> ContainerIndex {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join(file.replace("ID", &id_of_digit('a')));
    std::fs::create_dir_all(file.parent().unwrap()).unwrap();
    std::fs::write(&file, json.replace("<ID>", &id_of_digit('a'))).unwrap();
    // When the test runs as root, the file must be given to `user`. Otherwise it is theirs already.
    let _ = std::os::unix::fs::chown(file, user, None);
    let trust = user.map_or(Trust::System, Trust::User);
    let dir = StateDir { trust, fs_root: FsRoot::Own, path: folder.path().into() };
    let mut index = ContainerIndex::with_scanner(StateScanner::new(vec![dir], &[]));
    index.scan_and_wait();
    index
}

/// Returns a uid other than root's, for which the test can create files.
fn non_root_uid() -> u32 {
    Some(rustix::process::getuid().as_raw()).filter(|uid| *uid != 0).unwrap_or(1000)
}

#[test]
fn docker_names_are_found() {
    let (file, json) =
        ("containers/ID/config.v2.json", r#"{"ID":"<ID>","Name":"/web","Config":{}}"#);
    assert_eq!(label(file, json, "/system.slice/docker-ID.scope").unwrap(), "web");
    assert_eq!(label(file, json, "/docker/ID/child").unwrap(), "web");
    assert_eq!(label(file, json, "/system.slice/docker.service"), None);
    let json = r#"{"ID":"<ID>","Name":"/k8s_app_shop-1_prod_0f3c_2"}"#;
    assert_eq!(label(file, json, "/kubepods/burstable/pod0f3c/ID").unwrap(), "prod/shop-1/app");
}

#[test]
fn containerd_names_are_found() {
    let file = "io.containerd.runtime.v2.task/k8s.io/ID/config.json";
    let sandbox =
        r#""io.kubernetes.cri.sandbox-name":"shop-1","io.kubernetes.cri.sandbox-namespace":"prod""#;
    let json =
        format!(r#"{{"annotations":{{{sandbox},"io.kubernetes.cri.container-name":"app"}}}}"#);
    let cgroup = "/system.slice/containerd.service/kubepods-pod1.slice:cri-containerd:ID";
    assert_eq!(label(file, &json, cgroup).unwrap(), "prod/shop-1/app");
    let json = format!(r#"{{"annotations":{{{sandbox}}}}}"#);
    assert_eq!(label(file, &json, "/k/cri-containerd-ID.scope").unwrap(), "prod/shop-1/POD");
    assert_eq!(
        label(file, r#"{"annotations":{"nerdctl/name":"db"}}"#, "/default/ID").unwrap(),
        "db"
    );

    let file = "io.containerd.runtime.v2.task/default/db/config.json";
    assert_eq!(
        label(file, r#"{"linux":{"cgroupsPath":"/default/db"}}"#, "/default/db").unwrap(),
        "db"
    );
    let json = r#"{"linux":{"cgroupsPath":"system.slice:ctr:db"}}"#;
    assert_eq!(label(file, json, "/system.slice/ctr-db.scope").unwrap(), "db");
}

#[test]
fn podman_and_crio_names_are_found() {
    let json = r#"[{"id":"<ID>","names":["web"],"image":"1"},{"id":"2"}]"#;
    let rootless =
        "/user.slice/user-1000.slice/user@1000.service/user.slice/libpod-ID.scope/container";
    assert_eq!(label("overlay-containers/containers.json", json, rootless).unwrap(), "web");
    let file = "vfs-containers/volatile-containers.json";
    assert_eq!(label(file, json, "/machine.slice/libpod-ID.scope").unwrap(), "web");
    assert_eq!(label(file, json, "/machine.slice/libpod-conmon-ID.scope"), None);
    let json = r#"[{"id":"<ID>","names":["k8s_app_shop-1_prod_0f3c_0"]}]"#;
    assert_eq!(label(file, json, "/kubepods.slice/crio-ID.scope").unwrap(), "prod/shop-1/app");
}

#[test]
fn a_runc_container_is_found_by_its_cgroup() {
    for paths in [
        r#"{"":"/sys/fs/cgroup/jobs/one"}"#,
        r#"{"":"/sys/fs/cgroup/unified/jobs/one"}"#,
        r#"{"cpu":"/sys/fs/cgroup/cpu,cpuacct/jobs/one"}"#,
    ] {
        let json =
            format!(r#"{{"id":"web","config":{{"labels":["bundle=/b"]}},"cgroup_paths":{paths}}}"#);
        assert_eq!(label("web/state.json", &json, "/jobs/one/child").unwrap(), "web");
        assert_eq!(label("web/state.json", &json, "/jobs/one-more"), None);
    }
}

#[test]
fn a_users_state_claims_only_their_own_cgroups() {
    let claim = |cgroup: &str| {
        let json = format!(r#"{{"id":"web","cgroup_paths":{{"":"/sys/fs/cgroup{cgroup}"}}}}"#);
        label_with_owner(Some(non_root_uid()), "web/state.json", &json, cgroup)
    };
    let [own, other] =
        [0, 1].map(|offset| format!("/user.slice/user-{}.slice/web", non_root_uid() + offset));
    assert_eq!([&own, "/system.slice", &other].map(claim), [Some("web".into()), None, None]);
}

#[test]
fn a_users_state_has_a_lower_size_limit() {
    let json = r#"{"ID":"<ID>","Name":"/web"}"#.to_owned() + &" ".repeat(3 << 20);
    let label_for =
        |user| label_with_owner(user, "containers/ID/config.v2.json", &json, "/docker/ID").unwrap();
    assert_eq!([label_for(None), label_for(Some(non_root_uid()))], ["web", "aaaaaaaaaaaa"]);
}

#[test]
fn damaged_state_costs_only_the_name() {
    for json in ["", "{", "[]", r#"{"ID":1,"Name":[]}"#, &"[".repeat(100_000)] {
        assert_eq!(
            label("containers/ID/config.v2.json", json, "/docker/ID").unwrap(),
            "aaaaaaaaaaaa"
        );
    }
}

#[test]
fn nested_containers_are_all_on_the_path() {
    let path =
        format!("/docker/{}/docker/{}/{}", id_of_digit('a'), id_of_digit('b'), id_of_digit('b'));
    let ids: Vec<_> = ContainerIndex::with_scanner(StateScanner::new(vec![], &[]))
        .containers_on_path(&path, Instant::now())
        .into_iter()
        .map(|container| container.id)
        .collect();
    assert_eq!(ids, [id_of_digit('a'), id_of_digit('b')]);
}

#[test]
fn state_that_cannot_be_used_is_counted_by_reason() {
    let errors = |user, json: &str| {
        scan_one_file(user, "containers/ID/config.v2.json", json).describe_errors()
    };
    assert_eq!(errors(None, r#"{"ID":"<ID>","Name":"/web"}"#), None);
    assert_eq!(errors(None, "{").unwrap(), "malformed: 1");
    assert_eq!(errors(Some(non_root_uid()), &" ".repeat(3 << 20)).unwrap(), "too large: 1");
}
