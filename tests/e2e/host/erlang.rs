//! The frames of Erlang and Elixir, with no flag.

use bpfprof_tests::builds::{
    Build, QUIET_BEAM, assert_annotated, assert_generations_stay_apart, assert_true_callers,
    busy_stacks,
};
use bpfprof_tests::java::{plain, record_running};
use bpfprof_tests::programs::source;
use bpfprof_tests::{Running, target_dir, test_with_each_build, within};

const CHAIN: [&str; 4] = ["calls:chain/1", "calls:report/1", "calls:total/1", "calls:spin/2"];

test_with_each_build!(Erlang, a_chain_has_every_function_and_line);
fn a_chain_has_every_function_and_line(erlang: Build) {
    erlang.assert_chain(&erlang.record("chain", ""), CHAIN);
}

test_with_each_build!(Erlang, a_frame_that_is_not_filled_in_gives_no_false_caller);
fn a_frame_that_is_not_filled_in_gives_no_false_caller(erlang: Build) {
    let mut busy = busy_stacks(&erlang.record("edges", ""));
    busy.text = busy.text.replace("calls:", "");
    let callers = [
        ("edges/2", "edges/1"),
        ("lefts/2", "edges/2"),
        ("left/1", "lefts/2"),
        ("inner/1", "left/1"),
        ("rights/2", "edges/2"),
        ("right/1", "rights/2"),
    ];
    assert_true_callers(&busy, &callers);
}

test_with_each_build!(Erlang, c_code_stands_on_the_function_that_it_works_for);
fn c_code_stands_on_the_function_that_it_works_for(erlang: Build) {
    for (mode, native, share) in [
        ("bif", "crc32_1", 0.05),
        ("allocate", "erts_garbage_collect_nobump", 0.1),
        ("nif", "burn", 0.9),
        ("dirty", "burn", 0.9),
    ] {
        let busy = busy_stacks(&erlang.record(mode, ""));
        let path = ["calls:repeat/2", &format!("calls:{mode}/1"), native];
        let under_caller = busy.share_under(&path);
        assert!(
            under_caller > share && under_caller > 0.97 * busy.share_under(&[native]),
            "{path:?}\n{busy}"
        );
    }
}

test_with_each_build!(Erlang, a_schedulers_own_work_is_complete);
fn a_schedulers_own_work_is_complete(erlang: Build) {
    let busy = busy_stacks(&erlang.record("switch", ""));
    assert!(busy.share(busy.along(&["[scheduler]", "erts_schedule"])) > 0.3, "{busy}");
    assert_eq!(busy.under(&["calls:repeat/2", "erts_schedule"]), 0, "{busy}");
}

test_with_each_build!(Erlang, a_reloaded_module_has_its_new_names);
fn a_reloaded_module_has_its_new_names(erlang: Build) {
    // While the first unwind tables are being compiled, a module may be purged before it has been read. On a busy
    // machine that is much of a recording of one second.
    let running = erlang.start("reload", "");
    let sampling = ["-e", "cpu-clock", "-F", "999", "-d", "4", "--attach", "none", "-p"];
    let recorded = bpfprof_tests::record(&[&sampling[..], &[&running.pid()]].concat());
    assert_generations_stay_apart(&busy_stacks(&recorded), ["calls:even/1", "calls:odd/1"]);
}

#[test]
fn a_deep_recursion_keeps_its_callers() {
    let busy = busy_stacks(&Build::Erlang(0).record("deep", "")).only(&["calls:spin/2"]);
    assert!(busy.share_under(&["calls:repeat/2", "calls:deep/1", "lists:map/2"]) > 0.99, "{busy}");
    assert!(busy.share_under(&["[frames not read]"]) > 0.5, "{busy}");
}

#[test]
fn a_process_that_has_returned_gets_no_frames_of_another() {
    // Only two samples in a hundred are of the exit, so this takes more than other tests do.
    let running = Build::Erlang(0).start("brief", "");
    let sampling = ["-e", "cpu-clock", "-U", "-F", "4999", "-d", "2", "--attach", "none", "-p"];
    let recorded = bpfprof_tests::record(&[&sampling[..], &[&running.pid()]].concat());
    let exiting = busy_stacks(&recorded).only(&["erts_do_exit_process"]);
    exiting.assert_mostly(1.0, &["[scheduler]", "erts_do_exit_process"]);
}

#[test]
fn annotate_shows_the_line_of_each_instruction() {
    assert_annotated(Build::Erlang(0), "", CHAIN[3], "spin");
}

#[test]
#[ignore = "runs with `cargo xtask test --matrix`"]
fn matrix_elixir_has_its_functions_and_lines() {
    let bin = within(target_dir(), "elixir/bin");
    let mut elixir = std::process::Command::new(format!("{bin}/elixir"));
    elixir.args(["--erl", QUIET_BEAM]).arg(source("erlang/calls.exs"));
    elixir.envs([("PATH", format!("{bin}:/usr/bin:/bin")), ("LC_ALL", "C.UTF-8".into())]);
    let recorded = record_running(&Running::spawn(&mut elixir), &[]);
    recorded.assert_complete(0.98);
    let calls = [
        "'Elixir.Market.Shop':report/1 (calls.exs:3)",
        "'Elixir.Market.Shop':total/1 (calls.exs:4)",
    ];
    plain(&recorded.view(&["-U", "--lines"])).assert_mostly(0.97, &calls);
}
