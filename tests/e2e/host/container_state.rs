//! Where the container runtimes' state is found, and that a folder which hangs does not hold up a
//! recording.

use std::process::Command;

use bpfprof_tests::container::Runtime;
use bpfprof_tests::programs::ALPHA;
use bpfprof_tests::recording::{binary, plain};
use bpfprof_tests::{Recorder, Running, scratch};

/// A shell function that writes Podman's state for container `$2` under the folder `$1`.
const WRITE_STATE: &str = r#"state() { mkdir -p $1/overlay-containers; echo "[{\"id\":\"$2\",\"names\":[\"moved-web\"]}]" > $1/overlay-containers/containers.json; }"#;

/// Returns a command that runs `script` and then bpfprof, in a mount namespace with an `/etc` of
/// its own. The script gets `id` as `$ID`.
fn after(script: &str, id: &str, unshare: &[&str]) -> Command {
    let script = format!(
        "{WRITE_STATE}; mkdir -p layers; mount -t tmpfs none layers; cd layers; mkdir upper work
        mount -t overlay -o lowerdir=/etc,upperdir=upper,workdir=work none /etc
        mkdir -p /etc/containers /etc/docker /etc/containerd; {script}; cd ..; $0 \"$@\""
    );
    let mut command = plain("unshare");
    command.arg("--mount").args(unshare).args(["sh", "-ec", &script]).arg(binary()).env("ID", id);
    command
}

#[test]
fn a_root_that_settings_or_a_daemons_options_have_moved_is_found() {
    let runtime = Runtime::default();
    let container = runtime.run_like_docker(ALPHA);
    for script in [
        r#"state data $ID; printf '[storage]\ngraphroot = "%s" # moved\n' $PWD/data > /etc/containers/storage.conf"#,
        r#"state data $ID; echo "{\"data-root\": \"$PWD/data\"}" > /etc/docker/daemon.json"#,
        "state data $ID; cp /bin/sh dockerd; mkfifo end; ./dockerd -c 'read line' --data-root=$PWD/data < end & exec 3> end; until grep -q dockerd /proc/$!/comm; do :; done",
    ] {
        let options = ["-d", "500ms", "-F", "499", "--container", "moved-web"];
        let recorded = Recorder::start_with(after(script, &container.id, &[]), &options).wait();
        recorded.folded.assert_mostly(0.9, &["[container moved-web]", "app"]);
    }
}

#[test]
fn an_absolute_link_under_the_hosts_root_stays_under_it() {
    let (runtime, folder) = (Runtime::default(), scratch());
    let container = runtime.run_like_docker(ALPHA);
    for (link, option) in
        [("storage", ""), ("other", "--runtime-root=/proc/1/root/var/lib/containers/other")]
    {
        // Here pid 1 has a different root from bpfprof, as it does when bpfprof runs in a
        // container.
        let script = format!(
        "{WRITE_STATE}; rm -rf host; mkdir -p host/var/lib/containers; cp $1 host/app
        state host/elsewhere $2; ln -s /elsewhere host/var/lib/containers/{link}
        (until [ /proc/1/root -ef host ]; do :; done; $0 -q {option} -d 500ms -F 499 --container moved-web -o - 2>&1; echo end) &
        exec unshare --root=host /app 600 > /dev/null"
    );
        let mut command = plain("unshare");
        command
            .args(["--mount", "--pid", "--kill-child", "--mount-proc", "sh", "-c", &script])
            .arg(binary());
        let mut namespace =
            Running::spawn(command.args([&ALPHA.path(), &container.id]).current_dir(&folder));
        let mut output = namespace.first_line.clone();
        while !output.ends_with("end") {
            output += &namespace.read_line();
        }
        assert!(output.contains("[container moved-web];app"), "{output}");
    }
}

#[test]
fn a_folder_that_hangs_costs_only_its_own_names() {
    let runtime = Runtime::default();
    let container = runtime.run_like_docker(ALPHA);
    // This FUSE file system has no server, so reading it hangs. It is the first root that is read.
    let script = r#"mkdir hung; exec 3<> /dev/fuse; mount -i -c -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 none $PWD/hung
        state data $ID; printf '[storage]\ngraphroot = "%s"\nrunroot = "%s"\n' $PWD/hung/storage $PWD/data > /etc/containers/storage.conf"#;
    let options = ["-d", "4", "-F", "4999", "--name", "app"];
    let recorded = Recorder::start_with(after(script, &container.id, &[]), &options).wait();
    assert!(recorded.messages.contains("does not answer"), "{}", recorded.messages);
    assert_eq!(recorded.total("dropped"), 0);
    assert!(
        recorded.folded.under(&["[container moved-web]", "alpha_work"]) > 1000,
        "{}",
        recorded.folded
    );
}
