use std::process::Command;

use bpfprof_tests::cgroup::Cgroup;
use bpfprof_tests::folded::assert_share;
use bpfprof_tests::programs::UDP;
use bpfprof_tests::{Recorder, Running, record, scratch, succeed};

#[test]
fn the_inline_view_agrees_with_perf() {
    let (sender, folder) = (Running::start(&UDP.path(), &["600"]), scratch());
    let recorder = Recorder::start(&[
        "-e",
        "cpu-clock",
        "-p",
        &sender.pid(),
        "-F",
        "997",
        "--interrupts",
        "inline",
    ]);
    let perf =
        |words: &str| succeed(Command::new("perf").args(words.split(' ')).current_dir(&folder));
    perf(&format!(
        "record -o perf.data --no-buildid-cache -e cpu-clock -g -F 1009 -p {} -- sleep 3",
        sender.pid()
    ));
    let ours = recorder.stop().folded;
    let script = perf("script -i perf.data -F ip,sym");
    let samples: Vec<&str> =
        script.split("\n\n").filter(|sample| !sample.trim().is_empty()).collect();
    for function in ["net_rx_action", "udp_sendmsg", "udp_recvmsg"] {
        let has = |sample: &&&str| {
            sample.lines().any(|line| line.split_whitespace().nth(1) == Some(function))
        };
        let theirs = samples.iter().filter(has).count() as f64 / samples.len() as f64;
        let share = ours.share_under(&["udp", &format!("{function}_[k]")]);
        println!("{function}: {share:.3}, and by perf {theirs:.3}");
        // Both tools have sampling error, so the tolerance is that of half as many samples.
        assert_share(function, share, theirs, samples.len() as u64 / 2);
    }
}

#[test]
fn a_cgroup_that_is_no_container_has_its_interrupts_timed() {
    for cgroup in Cgroup::in_each_version(&format!("timed-{}", std::process::id())) {
        let _sender = Running::spawn(&mut cgroup.command(&UDP.path(), &["600"]));
        let recorded = record(&["--cgroup", cgroup.path(), "--irq-times", "-d", "1"]);
        let handlers = recorded.summary["interrupts"].as_array().unwrap();
        let receive = handlers.iter().find(|handler| handler["name"] == "NET_RX");
        assert!(
            receive.is_some_and(|handler| handler["count"].as_u64() > Some(1000)),
            "{handlers:?}"
        );
    }
}
