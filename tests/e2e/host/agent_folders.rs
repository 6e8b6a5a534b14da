//! The agent's folder and its spool, where others can write and where the disk is full.

use bpfprof_tests::agent::{Agent, drain_full_disk, kept};
use bpfprof_tests::programs::ALPHA;
use bpfprof_tests::pyroscope::Server;
use bpfprof_tests::{Running, assert_refused, bpfprof, scratch, sh, wait_until, within};

#[test]
fn an_agent_that_starts_on_a_full_disk_sends_its_spool() {
    let (spooled, arrived) = drain_full_disk();
    assert!(spooled >= 3 && arrived == spooled, "{arrived} of {spooled}");
}

#[test]
fn a_link_that_another_user_could_have_made_is_not_followed() {
    let folder = scratch();
    sh(
        &folder,
        "mkdir victim; mkdir -m 1777 shared; ln -s ../victim shared/link; ln -s victim theirs; chown -h 65534 theirs; ln -s victim ours",
        &[],
    );
    let agent = |options: &[&str]| {
        let words = [&["agent", "-d", "300ms", "--name", "no-such-name"], options].concat();
        bpfprof(&words).current_dir(&folder).output().unwrap()
    };
    let push = ["--push", "http://127.0.0.1:1", "--spool-dir"];
    for path in ["shared/link", "shared/link/below", "theirs", "theirs/below"] {
        assert_refused(&agent(&["--output-dir", path]), 1, &["is a link", "--output-dir"]);
        assert_refused(&agent(&[&push[..], &[path]].concat()), 1, &["is a link", "--spool-dir"]);
    }
    let spool = [&push[..], &["state"]].concat();
    assert!(agent(&spool).status.success());
    sh(&folder, "spool=$(echo state/spool-*); rm -r $spool; ln -s ../victim $spool", &[]);
    assert_refused(&agent(&spool), 1, &["is a link"]);
    assert_eq!(sh(&folder, "ls -A victim", &[]), "");
    assert!(agent(&["--output-dir", "ours"]).status.success());
    assert_eq!(kept(&folder.path().join("victim")).len(), 1);
}

#[test]
fn links_that_appear_while_the_agent_runs_are_not_followed() {
    let (server, folder, target) =
        (Server::start(), scratch(), Running::start(&ALPHA.path(), &["600"]));
    server.answer_with(503);
    let options = [
        "--interval",
        "200ms",
        "-F",
        "99",
        "-p",
        &target.pid(),
        "--push",
        &server.url,
        "--output-dir",
        &within(&folder, "kept"),
    ];
    let agent = Agent::start(bpfprof(&[]), &options);
    wait_until("some are spooled", || agent.metric("bpfprof_spooled_intervals") >= 3.0);
    // The link leads to a valid request, so the server would accept it if the agent followed the
    // link.
    let script = "mkdir victim; mv kept moved; ln -s victim kept; last=$(ls moved/spool-*/*.push | sed -n 3p); mv $last elsewhere; ln -s $PWD/elsewhere $last";
    sh(&folder, script, &[]);
    server.answer_with(200);
    wait_until("later ones have been sent", || {
        agent.metric("bpfprof_pushed_intervals_total") >= 6.0
    });
    assert_eq!(agent.metric("bpfprof_dropped_intervals_total{reason=\"disk\"}"), 1.0);
    agent.stop();
    assert_eq!(sh(&folder, "ls -A victim; ls elsewhere", &[]), "elsewhere\n");
    assert!(kept(&folder.path().join("moved")).len() >= 7);
}
