//! bpfprof's memory and open files stay bounded, whatever the profiled program does. `cargo xtask
//! stress` measures the same loads for longer.

use bpfprof_tests::disk::SmallDisk;
use bpfprof_tests::programs::{CHURN, FIRST_PLUGIN};
use bpfprof_tests::{Recorder, Running, record, scratch, wait_until};

#[test]
fn thousands_of_new_mappings_a_second_lose_nothing_and_take_little_memory() {
    for mode in ["unmap", "keep"] {
        let recorded = record(&["--", &CHURN.path(), mode, "4"]);
        assert!(recorded.mebibytes() < 100.0, "{}", recorded.messages);
        assert_eq!((recorded.total("dropped"), recorded.warning("lost-mappings")), (0, None));
        assert!(
            recorded.folded.share_under(&["_start", "main", "mappings"]) > 0.97,
            "{}",
            recorded.folded
        );
    }
}

#[test]
fn a_program_that_deletes_its_plugins_keeps_its_disk_and_they_keep_their_names() {
    let folder = scratch();
    let disk = SmallDisk::mount(folder.path(), "4m");
    let recorded =
        record(&["-U", "--", &CHURN.path(), "plugins", &FIRST_PLUGIN.path(), &disk.path, "4"]);
    let in_plugins = recorded.folded.only(&["call"]);
    assert!(in_plugins.total() > 300, "{in_plugins}");
    in_plugins.assert_mostly(0.9, &["call", "run", "first_work"]);
}

#[test]
fn a_deleted_library_is_let_go_though_nothing_takes_its_place() {
    let folder = scratch();
    let disk = SmallDisk::mount(folder.path(), "4m");
    let mut program = Running::start(&CHURN.path(), &["unload", &FIRST_PLUGIN.path(), &disk.path]);
    let recorder = Recorder::start(&["-F", "499", "-p", &program.pid()]);
    program.release();
    wait_until("the library takes up disk", || disk.used_bytes() > 0);
    program.read_line();
    wait_until("the library is let go", || disk.used_bytes() == 0);
    recorder.stop().folded.assert_mostly(0.9, &["call", "run", "first_work"]);
}

#[test]
fn ended_threads_are_merged_and_keep_their_time_off_the_cpu() {
    let [few, many] = ["6000", "60000"].map(|count| {
        record(&["--off-cpu", "--memory-limit", "4M", "--", &CHURN.path(), "threads", count])
    });
    assert!(many.mebibytes() < few.mebibytes() + 12.0, "{}\n{}", few.messages, many.messages);
    assert!(
        many.warning("detail-merged").is_some_and(|message| message.contains("threads")),
        "{}",
        many.messages
    );
    // Each thread sleeps for at least its timer's slack, which is 50 µs.
    let asleep = many.view(&["--value", "off-cpu"]).under(&["doze", "[sleeping]"]);
    assert!(
        (60_000 * 30..(many.figure("duration_seconds") * 1e6) as u64).contains(&asleep),
        "{asleep}"
    );
}
