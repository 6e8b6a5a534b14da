//! The unit that the `.deb` has, under systemd, and the DaemonSet's pod, under a kubelet and containerd.

use std::path::Path;
use std::time::{Duration, Instant};

use bpfprof_tests::agent::kept;
use bpfprof_tests::programs::{ALPHA, BETA};
use bpfprof_tests::pyroscope::{Series, Server};
use bpfprof_tests::{Folded, bpfprof, succeed, text};

use super::shell;

const STATE: &str = "/var/lib/bpfprof";

#[track_caller]
fn run(script: &str) -> String {
    succeed(&mut shell(script))
}

fn write(path: &str, content: &str) {
    super::assert_in_guest();
    std::fs::create_dir_all(Path::new(path).parent().unwrap()).unwrap();
    std::fs::write(path, content).unwrap();
}

/// Waits for a series of this service in which a function is busy.
fn wait_for_series(server: &Server, service: &str, function: &str) -> Series {
    let deadline = Instant::now() + Duration::from_secs(240);
    loop {
        let is_wanted = |series: &Series| {
            series.labels["service_name"] == service && series.folded().text.contains(function)
        };
        if let Some(series) = server.taken_series().into_iter().find(is_wanted) {
            return series;
        }
        let logs = || {
            text(
                &shell("journalctl --no-pager -n 60; tail /var/log/pods/*/*/*")
                    .output()
                    .unwrap()
                    .stdout,
            )
        };
        assert!(Instant::now() < deadline, "no series of {service} came\n{}", logs());
        std::thread::sleep(Duration::from_millis(500));
    }
}

#[test]
#[ignore = "runs with `cargo xtask test --only servers`"]
fn the_unit_starts_profiles_restarts_and_stops() {
    let server = Server::start();
    write("/etc/systemd/system/bpfprof.service", include_str!("../../../deploy/bpfprof.service"));
    write(
        "/etc/default/bpfprof",
        &format!(
            "OPTIONS=--output-dir {STATE} --interval 2s --off-cpu --name app\nBPFPROF_PUSH={}\n",
            server.url
        ),
    );
    // Another user's program, which only that user can reach, takes the capabilities that the unit keeps.
    run(&format!(
        "mkdir -p -m 700 /home/user; cp {} /home/user/app; chown -R 1000 /home/user",
        ALPHA.path()
    ));
    write(
        "/etc/systemd/system/shop.service",
        "[Service]\nUser=1000\nGroup=1000\nPrivateTmp=yes\nExecStart=/home/user/app 600\n",
    );
    run(
        "echo user:x:1000: >> /etc/group; cp /bpfprof /usr/bin; systemctl daemon-reload; systemctl start shop bpfprof",
    );
    wait_for_series(&server, "shop", "alpha_work");

    let property =
        |name: &str| run(&format!("systemctl show --value -p {name} bpfprof")).trim().to_owned();
    let first_pid = property("MainPID");
    write(
        "/etc/systemd/system/shop.service.d/name.conf",
        "[Service]\nEnvironment=OTEL_SERVICE_NAME=declared\n",
    );
    run("systemctl daemon-reload; systemctl restart shop bpfprof");
    wait_for_series(&server, "declared", "alpha_work");
    assert_ne!(property("MainPID"), first_pid);

    run("systemctl stop bpfprof; systemctl stop shop; journalctl --sync");
    assert_eq!(["Result", "ExecMainStatus", "NRestarts"].map(property), ["success", "0", "0"]);
    let journal = run("journalctl --no-pager -o cat -u bpfprof");
    println!("{journal}{}", run("systemd-analyze security --no-pager bpfprof | grep -v ✓"));
    assert_eq!(journal.matches("0 left in the spool, 0 dropped").count(), 2, "{journal}");
    assert_eq!(server.taken().len(), kept(Path::new(STATE)).len());
    let folded = Folded { text: succeed(&mut bpfprof(&["report", STATE, "-o", "-"])) };
    assert!(
        folded.under(&["app", "_start", "main", "alpha_work"]) > 0
            && folded.under(&["do_syscall_64_[k]"]) > 0,
        "{folded}"
    );
    assert_eq!(folded.under(&["app", "[broken stack]"]), 0, "{folded}");
}

/// Imports an image that has one program, as `deploy/Dockerfile` makes one.
fn import_image(name: &str, program: &str, entry_point: &str) {
    run(&format!(
        r#"cd $(mktemp -d); mkdir root; cp {program} root; tar -C root -cf layer.tar .
        printf '{{"os":"linux","architecture":"amd64","config":{{"Entrypoint":{entry_point}}},"rootfs":{{"type":"layers","diff_ids":["sha256:%s"]}}}}' \
            $(sha256sum layer.tar | cut -c-64) > config.json
        echo '[{{"Config":"config.json","RepoTags":["{name}:latest"],"Layers":["layer.tar"]}}]' > manifest.json
        tar -c layer.tar config.json manifest.json | ctr -n k8s.io images import -"#
    ));
}

/// Returns the DaemonSet's template as a static pod. That has no API server for its secret, and the guest has no
/// network for pods.
fn daemon_pod(url: &str) -> String {
    let (_, template) =
        include_str!("../../../deploy/daemonset.yaml").split_once("\n    spec:\n").unwrap();
    let (before, rest) = template.split_once("            - name: BPFPROF_TOKEN").unwrap();
    let spec = format!("{before}{}", &rest[rest.find("          ports:").unwrap()..]);
    let spec = spec.replace("http://pyroscope:4040", url).replace("0.0.0.0", "127.0.0.1");
    format!(
        "apiVersion: v1\nkind: Pod\nmetadata: {{name: bpfprof}}\nspec:\n      hostNetwork: true\n{spec}"
    )
}

#[test]
#[ignore = "runs with `cargo xtask test --only servers`"]
fn the_daemon_sets_pod_gives_another_pods_samples_their_names() {
    let server = Server::start();
    write(
        "/etc/containerd/config.toml",
        r#"version = 2
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "pause:latest"
        containerd.runtimes.runc = { runtime_type = "io.containerd.runc.v2", options = { SystemdCgroup = true } }"#,
    );
    run("systemctl start dbus containerd");
    import_image("pause", "/bin/busybox", r#"["/busybox","sleep","3600"]"#);
    import_image("shop", &BETA.path(), r#"["/beta","600"]"#);
    import_image("bpfprof", "/bpfprof", r#"["/bpfprof"]"#);
    write("/etc/pods/bpfprof.yaml", &daemon_pod(&server.url));
    // A static pod's name ends with its node's, which here looks like the random part that a ReplicaSet adds.
    write("/etc/pods/shop.yaml", "---\n{apiVersion: v1, kind: Pod, metadata: {name: cart-7d4b9c8f6d, namespace: prod}, spec: {hostNetwork: true,
        containers: [{name: web, image: shop, imagePullPolicy: Never, resources: {limits: {cpu: 200m}}}]}}");
    write("/etc/kubelet.yaml", "---\n{apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration, staticPodPath: /etc/pods,
        cgroupDriver: systemd, enableServer: false, healthzPort: 0, localStorageCapacityIsolation: false, makeIPTablesUtilChains: false,
        authentication: {webhook: {enabled: false}}, authorization: {mode: AlwaysAllow}}");
    run("systemd-run --unit kubelet kubelet --config /etc/kubelet.yaml --hostname-override x2x9z");
    let series = wait_for_series(&server, "prod/cart", "beta_work");
    let labels = ["namespace", "pod", "container", "host"].map(|name| series.labels[name].as_str());
    assert_eq!(labels, ["prod", "cart-7d4b9c8f6d-x2x9z", "web", "x2x9z"]);
    assert!(series.folded().under(&["_start", "main", "beta_work"]) > 0, "{}", series.folded());
    println!("{}", run("cat /var/log/pods/*/bpfprof/*"));
    run("systemctl stop kubelet kubepods.slice containerd");
}
