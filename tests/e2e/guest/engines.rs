//! Debian's Docker, containerd and Podman. They run in a guest because they make cgroups and
//! firewall rules of their own.

use std::process::{Child, Stdio};

use bpfprof_tests::programs::{ALPHA, BETA};
use bpfprof_tests::{Folded, Running, record, scratch, succeed, wait_until};

use super::shell;

struct Daemon(Child);

impl Daemon {
    fn start(script: &str, probe: &str) -> Self {
        let daemon =
            Self(shell(script).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        wait_until(probe, || shell(probe).output().unwrap().status.success());
        daemon
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        bpfprof_tests::running::signal(&self.0, rustix::process::Signal::TERM);
        let _ = self.0.wait();
    }
}

/// Creates a root file system that holds a busy program as `/app`.
fn root() -> (tempfile::TempDir, String) {
    let folder = scratch();
    std::fs::copy(ALPHA.path(), folder.path().join("app")).unwrap();
    let path = folder.path().display().to_string();
    (folder, path)
}

fn assert_only(folded: &Folded, name: &str) {
    assert_eq!(folded.share_under(&[&format!("[container {name}]")]), 1.0, "{folded}");
    folded.assert_mostly(0.8, &["alpha_work"]);
}

fn assert_found(name: &str) {
    let _host = Running::start(&BETA.path(), &["600"]);
    assert_only(&record(&["-d", "1", "--container", name, "--interrupts", "inline"]).folded, name);
}

#[test]
#[ignore = "runs in the engines guest"]
fn docker_containers_are_found_by_name_from_the_host_and_from_our_image() {
    let _daemon = Daemon::start("exec dockerd --bridge=none --iptables=false", "docker version");
    let ((_folder, root), (_context, context)) = (root(), root());
    succeed(&mut shell(&format!("tar -C {root} -c . | docker import - app")));
    let mut web =
        Running::spawn(&mut shell("exec docker run --network none --name web app /app 600"));
    assert_found("web");

    std::fs::write(format!("{context}/Dockerfile"), include_str!("../../../deploy/Dockerfile"))
        .unwrap();
    succeed(&mut shell(&format!("cp /bpfprof {context}; docker build --tag bpfprof {context}")));
    let run = "docker run --rm --network none --privileged --pid=host bpfprof -d 1 --container web --interrupts inline -o -";
    assert_only(&Folded { text: succeed(&mut shell(run)) }, "web");
    succeed(&mut shell("docker kill web"));
    web.child.wait().unwrap();
}

#[test]
#[ignore = "runs in the engines guest"]
fn containerd_containers_are_found_by_name() {
    let _daemon = Daemon::start("exec containerd", "ctr version");
    let (_folder, root) = root();
    let mut db =
        Running::spawn(&mut shell(&format!("exec ctr run --rm --rootfs {root} db /app 600")));
    assert_found("db");
    succeed(&mut shell("ctr task kill --signal KILL db"));
    db.child.wait().unwrap();
}

const PODMAN: &str = "podman --cgroup-manager cgroupfs --events-backend file --storage-driver vfs";

/// Asserts that a Podman container is found by its name. `podman` is the command line that runs
/// Podman.
fn assert_podman_finds(podman: &str, options: &str, name: &str, root: &str) {
    let run =
        format!("{podman} run --network none {options} --name {name} --rootfs {root} /app 600");
    let mut container = Running::spawn(&mut shell(&run));
    assert_found(name);
    succeed(&mut shell(&format!("{podman} kill {name}")));
    container.child.wait().unwrap();
}

#[test]
#[ignore = "runs in the engines guest"]
fn podman_containers_are_found_by_name() {
    let (_folder, root) = root();
    assert_podman_finds(PODMAN, "", "cache", &root);
}

#[test]
#[ignore = "runs in the engines guest"]
fn rootless_podman_containers_are_found_by_name() {
    let (_folder, root) = root();
    // This sets up what systemd would for a user who logs in.
    succeed(&mut shell(&format!(
        "mkdir -p /sys/fs/cgroup/user/shell /run/user/1000 /home/user
         chown -R 1000:1000 /sys/fs/cgroup/user /run/user/1000 /home/user {root}"
    )));
    let podman = format!(
        r#"echo $$ > /sys/fs/cgroup/user/shell/cgroup.procs; export XDG_RUNTIME_DIR=/run/user/1000
           exec su user -c 'exec "$0" "$@"' -- {PODMAN}"#
    );
    assert_podman_finds(&podman, "--cgroup-parent /user --pids-limit -1", "mine", &root);
}
