//! Perf maps and jitdump files, written by a small JIT compiler among the test programs.

use bpfprof_tests::programs::{JIT, Program};
use bpfprof_tests::{Recorded, record, scratch, within};

/// Records `script`, which runs as pid 1 of a namespace whose `/tmp` holds only the program.
fn record_script(script: &str) -> Recorded {
    let (program, script) = (
        JIT.path(),
        format!(
            "exec 3< $0; mount -t tmpfs none /tmp; cat <&3 > /tmp/jit; chmod +x /tmp/jit; {script}"
        ),
    );
    record(&["-U", "--", "unshare", "--mount", "--pid", "--fork", "sh", "-ec", &script, &program])
}

#[test]
fn a_reused_address_has_the_name_of_its_time_though_the_process_and_its_tmp_are_gone() {
    let in_time_namespace = "unshare --time --monotonic 5000 --boottime 5000 --fork /tmp/jit dump";
    for mode in
        ["/tmp/jit dump", "/tmp/jit map", "/tmp/jit rewrite", "/tmp/jit unlink", in_time_namespace]
    {
        let folded = record_script(&format!("exec {mode} 0.4")).folded;
        for (caller, own, other) in
            [("early", "first_[j]", "second_[j]"), ("late", "second_[j]", "first_[j]")]
        {
            folded.only(&[caller]).assert_mostly(0.9, &["main", caller, "run", own]);
            assert_eq!(folded.under(&[caller, other]), 0, "{mode}\n{folded}");
        }
    }
}

#[test]
fn a_jitdump_file_serves_in_a_root_that_has_no_tmp() {
    let root = scratch();
    let program = Program::new("jit-static", "jit.c", "-static").path();
    std::fs::copy(program, within(&root, "jit")).unwrap();
    let folded =
        record(&["-U", "--", "/usr/sbin/chroot", &within(&root, ""), "/jit", "dump", "0.3"]).folded;
    folded.only(&["late"]).assert_mostly(0.9, &["late", "run", "second_[j]"]);
}

#[test]
fn a_map_that_is_stale_or_another_users_or_no_file_names_nothing() {
    // Without randomization, the first run's map has the right addresses for the second.
    let map = "setarch -R /tmp/jit map 0.01; mv /tmp/perf-*.map /tmp/perf-1.map";
    let recorded =
        |harm: &str| record_script(&format!("{map}; {harm}; exec setarch -R /tmp/jit silent 0.15"));
    assert!(recorded("true").folded.share_under(&["second_[j]"]) > 0.7);
    for harm in [
        "touch -d '1 minute ago' /tmp/perf-1.map",
        "chown 65534 /tmp/perf-1.map",
        "mv /tmp/perf-1.map /tmp/real; ln -s real /tmp/perf-1.map",
        "rm /tmp/perf-1.map; mkfifo /tmp/perf-1.map",
    ] {
        let recorded = recorded(harm);
        assert!(
            recorded.folded.share_under(&["run", "[unknown]"]) > 0.7,
            "{harm}\n{}",
            recorded.folded
        );
        assert!(
            recorded
                .warning("outside-any-file")
                .is_some_and(|message| message.contains("perf-PID.map"))
        );
    }
}

#[test]
fn past_the_limit_of_names_only_the_later_ones_are_lost() {
    let recorded = record_script("exec /tmp/jit big 0.4");
    let folded = &recorded.folded;
    folded.only(&["early"]).assert_mostly(0.9, &["early", "run", "first_[j]"]);
    folded.only(&["late"]).assert_mostly(0.9, &["late", "run", "[unknown]"]);
    assert_eq!(folded.under(&["late", "first_[j]"]), 0, "{folded}");
    assert!(
        recorded
            .warning("runtime-names")
            .is_some_and(|message| message.contains("limit of 128 MiB")),
        "{}",
        recorded.messages
    );
    assert_eq!(recorded.warning("outside-any-file"), None);
}

#[test]
fn once_a_map_cannot_be_read_its_old_names_are_not_used() {
    let recorded = record_script("exec /tmp/jit fail 0.4");
    let folded = &recorded.folded;
    folded.only(&["early"]).assert_mostly(0.9, &["early", "run", "first_[j]"]);
    assert!(folded.under(&["late"]) > 100 && folded.under(&["late", "first_[j]"]) == 0, "{folded}");
    assert!(
        recorded
            .warning("runtime-names")
            .is_some_and(|message| message.contains("could not be read")),
        "{}",
        recorded.messages
    );
}
