use std::process::Command;

use bpfprof_tests::programs::{ALPHA, FRAMES, Go, Program};
use bpfprof_tests::{Folded, Recorder, Running, record, scratch, sh, succeed, wait_until, within};

use super::stored;

#[test]
fn processes_that_live_for_milliseconds_get_complete_stacks() {
    let script = format!("for round in $(seq 300); do {} sort 0.004; done", FRAMES.path());
    let folded = record(&["-U", "--", "sh", "-c", &script]).folded.only(&["frames"]);
    assert!(folded.share_under(&["[broken stack]"]) < 0.01, "{}", folded.only(&["[broken stack]"]));
    assert_eq!(folded.only(&["compare"]).share_under(&["main", "outer", "inner"]), 1.0);
}

#[test]
fn a_first_stack_is_complete_across_large_frames() {
    let program = Program::new("untouched", "untouched.c", "").path();
    let folded =
        record(&["--", "sh", "-c", "for round in $(seq 50); do $0; done", &program]).folded;
    assert!(folded.only(&["brief"]).share_under(&["_start", "main"]) > 0.97, "{folded}");
}

bpfprof_tests::test_with_each_go!(go_keeps_its_callers_in_leaves_and_through_c);
fn go_keeps_its_callers_in_leaves_and_through_c(go: Go) {
    let recorded =
        record(&["-U", "--", &Program::new("go-calls", "calls.go", "").built_by(go).path()]);
    let folded = &recorded.folded;
    // A sample in the runtime's signal handler is on another stack, and may be broken.
    folded.only(&["main.leaf"]).assert_mostly(
        0.9,
        &["runtime.goexit", "runtime.main", "main.main", "main.brief", "main.leaf"],
    );
    folded.only(&["main.brief"]).assert_mostly(0.98, &["main.main", "main.brief"]);
    // Go reads the clock on another stack. Compilers differ in which of its callers they inline.
    let clock =
        Folded { text: folded.only(&["main.main", "runtime.nanotime1"]).text.replace("_[i]", "") };
    assert!(clock.total() > 100, "{folded}");
    assert_eq!(
        clock.share_under(&["main.inClock", "runtime.nanotime", "runtime.nanotime1"]),
        1.0,
        "{clock}"
    );
    // Until the BPF program has the unwind tables, it sends a snapshot of only C's stack and not
    // the goroutine's.
    assert!(
        folded.only(&["c_leaf"]).share_under(&["main.main", "main.inC", "c_work", "c_leaf"]) > 0.9,
        "{folded}"
    );
}

#[test]
fn tables_in_debug_frame_serve_too() {
    let program = Program::new(
        "frames-debug",
        "frames.c",
        "-O2 -g -fomit-frame-pointer -fno-asynchronous-unwind-tables -pthread",
    );
    record(&["--", &program.path(), "edges", "0.3"])
        .folded
        .only(&["leaf"])
        .assert_mostly(1.0, &["main", "edges", "brief", "leaf"]);
}

#[test]
fn code_with_frame_pointers_and_no_tables_is_complete() {
    let program = Program::new("no-tables", "deep.c", "-fno-asynchronous-unwind-tables");
    let folded = record(&["--", &program.path(), "0.3", "2"]).folded.only(&["bottom"]);
    assert_eq!(
        folded.share_under(&["_start", "main", "descend", "descend", "bottom"]),
        1.0,
        "{folded}"
    );
}

#[test]
fn musls_start_code_is_a_root() {
    let folder = scratch();
    sh(&folder, "seq -f 'main;step%.0f 1' 300000 > many.folded", &[]);
    let own = bpfprof_tests::recording::binary().to_string_lossy();
    let folded = record(&[
        "-U",
        "--",
        &own,
        "report",
        "-q",
        &within(&folder, "many.folded"),
        "-o",
        &within(&folder, "many.txt"),
    ])
    .folded
    .only(&["main"]);
    assert!(folded.total() > 20 && folded.share_under(&["[broken stack]"]) == 0.0, "{folded}");
}

#[test]
fn code_whose_tables_are_damaged_gets_inferred_rules() {
    let folder = scratch();
    let script = "objcopy -O binary --only-section=.eh_frame $0 frames; tr '\\000-\\037' '\\340-\\377' < frames > damaged
        objcopy --update-section .eh_frame=damaged $0 app";
    sh(&folder, script, &[&FRAMES.path()]);
    let folded =
        record(&["--", "sh", "-c", "$0 edges 0.3; $1 0.3", &within(&folder, "app"), &ALPHA.path()])
            .folded;
    folded.only(&["leaf"]).assert_mostly(1.0, &["main", "edges", "brief", "leaf"]);
    assert_eq!(folded.only(&["alpha_work"]).share_under(&["_start", "main"]), 1.0, "{folded}");
}

#[test]
fn tens_of_thousands_of_distinct_stacks_stay_distinct() {
    let program = Program::new("branches", "branches.c", "");
    let recorded = record(&["-e", "context-switches", "-c", "1", "-U", "--", &program.path()]);
    let is_full = |frames: &[&str]| {
        frames.iter().filter(|frame| ["left", "right"].contains(frame)).count() == 16
    };
    let distinct = recorded.folded.stacks().filter(|(frames, _)| is_full(frames)).count();
    // A sleep whose time is up before it begins causes no switch.
    assert!(
        distinct as f64 + recorded.figure("lost_samples") > 32_000.0 && distinct <= 32_768,
        "{distinct}"
    );
}

#[test]
fn stacks_stay_complete_while_tables_are_evicted() {
    let program = Program::new("wide", "wide.c", "").path();
    let recorded = record(&["-e", "context-switches", "-c", "1", "-U", "--", &program]);
    assert!(recorded.messages.contains("the oldest are evicted"), "{}", recorded.messages);
    let naps = recorded.folded.only(&["nap"]);
    assert!(naps.total() > 10_000, "{naps}");
    naps.assert_mostly(0.99, &["main", "pages", "nap"]);
}

/// Asserts that bpfprof and gdb find the same frames. The command must print a line and wait for
/// one, twice.
fn assert_walk_agrees_with_gdb(command: &mut Command) {
    let mut process = Running::spawn(command);
    let recorder = Recorder::start(&["-e", "context-switches", "-c", "1", "-t", &process.pid()]);
    process.release();
    process.read_line();
    let is_asleep = || sh("/", "cat /proc/$0/stat", &[&process.pid()]).contains(") S ");
    wait_until("it waits for input", is_asleep);
    let profile = stored::read(&recorder.stop());

    // Only a frame's offset in its page is compared, since that does not depend on the load
    // address. bpfprof's addresses lie within a call or system call instruction, and gdb's come
    // after it.
    let script = "python f = gdb.newest_frame()\npython exec(\"while f:\\n if f.type() not in (gdb.INLINE_FRAME, gdb.TAILCALL_FRAME): print('frame', (f.pc() - 1) % 4096)\\n f = f.older()\")";
    let mut gdb = Command::new("gdb");
    gdb.args([
        "-batch",
        "-nx",
        "-iex",
        "set debuginfod enabled off",
        "-ex",
        "set backtrace past-main on",
        "-p",
        &process.pid(),
    ]);
    let output = succeed(gdb.args(script.lines().flat_map(|line| ["-ex", line])));
    let theirs: Vec<u64> =
        output.lines().filter_map(|line| line.strip_prefix("frame ")?.parse().ok()).collect();
    let is_native_user = |location: &&stored::proto::Location| {
        let mapping = profile.mappings.iter().find(|mapping| mapping.id == location.mapping);
        mapping.is_none_or(|mapping| {
            let file = &profile.strings[mapping.file_name as usize];
            !file.starts_with(b"[kernel") && !file.starts_with(b"[interpreted]")
        })
    };
    let stacks = profile.samples.iter().map(|sample| {
        let locations = sample.locations.iter().map(|id| &profile.locations[*id as usize - 1]);
        Vec::from_iter(locations.filter(is_native_user).map(|location| location.address % 4096))
    });
    let ours = Vec::from_iter(stacks);
    println!("{} frames", theirs.len());
    assert!(theirs.len() > 5 && ours.contains(&theirs), "gdb {theirs:?}\nours {ours:?}");
}

#[test]
fn walks_of_real_programs_agree_with_gdb() {
    let python = "import json, sys\ndef ask(depth):\n  if depth: return sorted([1], key=lambda _: json.loads('1', parse_int=lambda _: ask(depth - 1)))\n  print(flush=True); return sys.stdin.readline()\nask(1); ask(6)";
    assert_walk_agrees_with_gdb(Command::new("/usr/bin/python3").args(["-c", python]));
    let bash = "ask() { if (($1)); then for once in 1; do eval ask $(($1 - 1)); done; else echo; read line; fi; }; ask 0; ask 8";
    assert_walk_agrees_with_gdb(Command::new("bash").args(["-c", bash]));
    let perl =
        r#"$| = 1; sub ask { print "\n"; scalar <STDIN> } ask(0); @all = sort { ask(0) } 1, 2"#;
    assert_walk_agrees_with_gdb(Command::new("perl").args(["-e", perl]));
}
