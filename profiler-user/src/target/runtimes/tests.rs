//! Each fixture has the paths and keys that its runtime writes.

use super::*;

fn hex(digit: char) -> String {
    digit.to_string().repeat(64)
}

/// The label of the container at `cgroup`, given one state file. `ID` stands for its id.
fn label(file: &str, json: &str, cgroup: &str) -> Option<String> {
    label_by(None, file, json, cgroup)
}

fn label_by(user: Option<u32>, file: &str, json: &str, cgroup: &str) -> Option<String> {
    let root = tempfile::tempdir().unwrap();
    let file = root.path().join(file.replace("ID", &hex('a')));
    std::fs::create_dir_all(file.parent().unwrap()).unwrap();
    std::fs::write(&file, json.replace("<ID>", &hex('a'))).unwrap();
    // Only root needs this, and only root can do it.
    let _ = std::os::unix::fs::chown(file, user, None);
    let (trust, start) = (user.map_or(Trust::System, Trust::User), Instant::now());
    let mut catalog = Catalog::of(Reader::new(
        vec![Root { trust, top: Top::Own, folder: root.path().into() }],
        &[],
    ));
    catalog.refresh();
    catalog.containers_along(&cgroup.replace("ID", &hex('a')), start).last().map(Container::label)
}

/// Someone other than root, whose files this test can make.
fn some_user() -> u32 {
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
fn a_users_state_names_only_their_own_cgroups() {
    let claim = |cgroup: &str| {
        let json = format!(r#"{{"id":"web","cgroup_paths":{{"":"/sys/fs/cgroup{cgroup}"}}}}"#);
        label_by(Some(some_user()), "web/state.json", &json, cgroup)
    };
    let [own, other] =
        [0, 1].map(|more| format!("/user.slice/user-{}.slice/web", some_user() + more));
    assert_eq!([&own, "/system.slice", &other].map(claim), [Some("web".into()), None, None]);
}

#[test]
fn a_users_state_has_a_lower_limit_of_size() {
    let json = r#"{"ID":"<ID>","Name":"/web"}"#.to_owned() + &" ".repeat(3 << 20);
    let by = |user| label_by(user, "containers/ID/config.v2.json", &json, "/docker/ID").unwrap();
    assert_eq!([by(None), by(Some(some_user()))], ["web", "aaaaaaaaaaaa"]);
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
    let path = format!("/docker/{}/docker/{}/{}", hex('a'), hex('b'), hex('b'));
    let ids: Vec<_> = Catalog::of(Reader::new(vec![], &[]))
        .containers_along(&path, Instant::now())
        .into_iter()
        .map(|it| it.id)
        .collect();
    assert_eq!(ids, [hex('a'), hex('b')]);
}
