//! `--alloc`, on programs whose allocations are known.

use std::os::unix::fs::FileExt;

use bpfprof_tests::container::{Bundle, Runtime};
use bpfprof_tests::heap::{
    EVERY_ALLOCATION, allocated_and_retained, assert_each_form_counts_once, assert_ten_and_four,
};
use bpfprof_tests::programs::{Go, HEAP, Program};
use bpfprof_tests::{
    Recorded, Recorder, Running, assert_refused, bpfprof, random_id, record, scratch, sh, succeed,
    wait_until, within,
};
use rustix::process::Signal;

const DYNAMIC_HEAP: Program = Program::new("heap-dynamic", "heap.c", "");
const OBJECTS: Program = Program::new("objects", "objects.cpp", "-std=c++17");
const FORMS_OF_NEW: &[&str] = &["by_new", "by_nothrow_new", "by_array_new", "by_aligned_new"];
/// `heap leak` keeps this many bytes, and frees three times as many.
const LEAKED: f64 = 2000.0 * 16384.0;
/// With these options, `heap leak` gets 1,000 samples of its leak.
const SAMPLED: &[&str] = &["--alloc=32K", "--alloc-limit", "none"];

fn record_command(options: &[&str], command: &[&str]) -> Recorded {
    record(&[options, &["--"], command].concat())
}

/// Has a waiting program do its work while it is recorded. Returns the bytes that it requested.
fn record_work(options: &[&str], running: &mut Running) -> (Recorded, f64) {
    let recorder = Recorder::start(options);
    running.release();
    let requested = running.read_line().parse().unwrap();
    (recorder.stop(), requested)
}

#[track_caller]
fn assert_three_to_one(recorded: &Recorded) {
    let [allocated, retained] = allocated_and_retained(recorded);
    let found = [
        allocated.under(&["main", "churn"]),
        allocated.under(&["main", "leak"]),
        retained.under(&["main", "leak"]),
    ];
    for (found, expected) in found.into_iter().zip([3.0 * LEAKED, LEAKED, LEAKED]) {
        assert!(
            (found as f64 / expected - 1.0).abs() < 0.1,
            "{found}\n{allocated}{}",
            recorded.messages
        );
    }
    assert_eq!(retained.under(&["churn"]), 0, "{retained}");
}

#[test]
fn a_running_program_that_churns_three_bytes_for_each_that_it_leaks_retains_only_the_leak() {
    let mut running = Running::start(&DYNAMIC_HEAP.path(), &["leak"]);
    let (recorded, _) = record_work(&[SAMPLED, &["-p", &running.pid()]].concat(), &mut running);
    assert_three_to_one(&recorded);
    assert_eq!(recorded.figure("heap/allocated_bytes"), recorded.folded.total() as f64);
    assert_eq!(recorded.figure("heap/complete_stacks"), 1.0);
    assert!(
        recorded.figure("heap/probe_hits") > 21_000.0
            && recorded.figure("heap/probe_seconds") > 0.0,
        "{}",
        recorded.summary
    );

    let profile = recorded.profile();
    let pprof = |words: &[&str]| {
        succeed(Go::Old.command().args(["tool", "pprof"]).args(words).arg(&profile))
    };
    assert!(pprof(&["-raw"]).contains(
        "alloc_objects/count alloc_space/bytes[dflt] inuse_objects/count inuse_space/bytes"
    ));
    let top = pprof(&["-top", "-inuse_space"]);
    assert!(top.lines().any(|line| line.contains("MB   100%") && line.ends_with(" leak")), "{top}");

    let shown = |words: &[&str]| succeed(bpfprof(words).args(["--value", "retained"]));
    for (format, words) in
        [("text", "MiB retained"), ("text", "MiB  leak"), ("svg", "MiB, 100.00%)</title>")]
    {
        assert!(shown(&["report", &profile, "--format", format]).contains(words), "{format}");
    }
    let comparison = shown(&["diff", "--absolute", &profile, &profile]);
    assert!(comparison.contains("MiB before and") && comparison.contains("leak"), "{comparison}");
    let objects = recorded.view(&["--value", "retained-objects"]).under(&["leak"]);
    assert!((1800..2200).contains(&objects), "{objects}");
}

#[test]
fn each_allocator_counts_each_function_once_shared_or_linked_in() {
    let linked = [
        DYNAMIC_HEAP,
        Program::new("heap-musl", "heap.c", "-O1"),
        Program::new("heap-static-musl", "heap.c", "-O1 -static"),
        Program::new("heap-jemalloc", "heap.c", "-l:libjemalloc.a -l:libm.so.6 -l:libstdc++.so.6"),
    ];
    for program in linked {
        assert_each_form_counts_once(&record_command(
            EVERY_ALLOCATION,
            &[&program.path(), "forms"],
        ));
    }
    for library in ["libjemalloc.so.2", "libtcmalloc_minimal.so.4", "libmimalloc.so.2"] {
        let record_with_library = |command: &[&str]| {
            let mut recorder = bpfprof(&[]);
            recorder.env("LD_PRELOAD", library);
            Recorder::start_with(recorder, &[EVERY_ALLOCATION, &["--"], command].concat()).wait()
        };
        let recorded = record_with_library(&[&DYNAMIC_HEAP.path(), "forms"]);
        assert!(
            recorded.summary["heap"]["allocators"].to_string().contains(library),
            "{}",
            recorded.summary
        );
        assert_each_form_counts_once(&recorded);
        let objects = OBJECTS.path();
        let command = &[&objects, "no-failures"][..2 - usize::from(!library.contains("mimalloc"))];
        assert_ten_and_four(&record_with_library(command), FORMS_OF_NEW, 1024);
    }
}

/// The program fails unless its exception and its `longjmp` get past the probed functions.
#[test]
fn new_counts_once_and_can_still_be_left_by_an_exception_or_longjmp() {
    let with_tcmalloc =
        Program::new("objects-tcmalloc", "objects.cpp", "-std=c++17 -l:libtcmalloc_minimal.a");
    for program in [OBJECTS, with_tcmalloc] {
        assert_ten_and_four(
            &record_command(EVERY_ALLOCATION, &[&program.path()]),
            FORMS_OF_NEW,
            1024,
        );
    }
}

#[test]
fn rust_allocates_through_malloc() {
    let recorded =
        record_command(EVERY_ALLOCATION, &[&Program::new("heap-rust", "heap.rs", "").path()]);
    let [allocated, retained] = allocated_and_retained(&recorded);
    let by_function = |view: &bpfprof_tests::Folded| {
        ["heap::keep", "heap::discard"].map(|function| view.under(&[function]))
    };
    assert_eq!(
        [&allocated, &retained].map(by_function),
        [[400_000, 1_200_000], [400_000, 0]],
        "{allocated}"
    );
}

#[test]
fn go_keeps_its_moving_stacks_and_the_summary_says_that_its_heap_is_not_seen() {
    let program = Program::new("grows", "grows.go", "").path();
    let recorded = record_command(EVERY_ALLOCATION, &[&program]);
    assert_eq!(recorded.folded.under(&["from_c"]), 20_000, "{}", recorded.folded);
    assert!(
        recorded.warning("runtime-heap").is_some_and(|message| message.contains("Go has a heap")),
        "{}",
        recorded.messages
    );
    assert_eq!(
        record_command(&["-e", &format!("uprobe:{program}:main.descend")], &[&program]).samples(),
        2020
    );
}

#[test]
fn script_frames_stand_above_a_runtimes_native_allocations() {
    let script = "def keep(): return bytearray(99999)\nprint(flush=True); input()\nkept = [keep() for _ in range(50)]\nprint(0, flush=True); input()";
    let mut running = Running::start("/usr/bin/python3", &["-c", script]);
    let (recorded, _) =
        record_work(&[EVERY_ALLOCATION, &["-p", &running.pid()]].concat(), &mut running);
    let [_, retained] = allocated_and_retained(&recorded);
    assert_eq!(retained.under(&["<module>_[j]", "keep_[j]"]), 50 * 100_000, "{retained}");
    assert!(
        recorded.warning("runtime-heap").is_some_and(|message| message.contains("PYTHONMALLOC"))
    );
}

#[test]
fn a_container_is_probed_and_so_is_a_child_that_comes_later() {
    let runtime = Runtime::default();
    let start = |mode| runtime.run(mode, Bundle::new(HEAP, mode, &random_id()[..12]));
    let selecting = |name| ["--runtime-root", runtime.root(), "--container", name];
    let recorded =
        record_work(&[SAMPLED, &selecting("fork")].concat(), &mut start("fork").process).0;
    assert_three_to_one(&recorded);
    assert!(recorded.warning("late-probes").is_some(), "{}", recorded.messages);

    let (recorded, _) = record_work(
        &[&["-e", "uprobe:/app:save_often"], &selecting("fsync")[..]].concat(),
        &mut start("fsync").process,
    );
    assert_eq!(recorded.folded.along(&["main", "save_often"]), 1, "{}", recorded.folded);
}

/// Returns all the code that a process has mapped from files.
fn code_of(running: &Running) -> Vec<u8> {
    let memory = std::fs::File::open(format!("/proc/{}/mem", running.pid())).unwrap();
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", running.pid())).unwrap();
    let read = |line: &str| {
        let mut ends = line.split(['-', ' ']).map(|hex| u64::from_str_radix(hex, 16).unwrap());
        let start = ends.next().unwrap();
        let mut code = vec![0; (ends.next().unwrap() - start) as usize];
        memory.read_exact_at(&mut code, start).map(|()| code).unwrap()
    };
    maps.lines()
        .filter(|line| line.contains(" r-xp ") && line.contains('/'))
        .flat_map(read)
        .collect()
}

#[test]
fn only_the_target_has_probes_and_none_is_left_after_a_kill() {
    let program = Program::new("heap-of-its-own", "heap.c", "-static").path();
    // The variable has the probes attached as a kernel before 6.10 needs them.
    for variable in ["UNUSED", "BPFPROF_TEST_UPROBE_EVENTS"] {
        let [mut target, bystander] = [(); 2].map(|()| Running::start(&program, &["leak"]));
        let (untouched, mut command) = (code_of(&bystander), bpfprof(&[]));
        command.env(variable, "1");
        let recorder = Recorder::start_with(command, &["--alloc", "-p", &target.pid()]);
        assert!(code_of(&target) != untouched && code_of(&bystander) == untouched);
        recorder.signal(Signal::KILL);
        wait_until("the probes are gone", || code_of(&target) == untouched);
        target.release();
        assert_eq!(target.read_line().parse(), Ok(4.0 * LEAKED));
    }
}

#[test]
fn past_the_limit_probes_pause_and_allocated_is_scaled_and_nothing_passes_for_a_leak() {
    let mut running = Running::start(&DYNAMIC_HEAP.path(), &["busy"]);
    let (recorded, requested) = record_work(&["--alloc=64K", "-p", &running.pid()], &mut running);
    let summary = &recorded.summary;
    assert!(
        recorded
            .warning("alloc-limit")
            .is_some_and(|message| message.contains("--alloc-limit none")),
        "{summary}"
    );
    assert!(
        summary["heap"]["retained_bytes"].is_null() && recorded.figure("heap/paused_seconds") > 1.0,
        "{summary}"
    );
    // The probes are in place for under a third of the time, so an unscaled total would be far outside this range.
    assert!(
        (0.5..2.0).contains(&(recorded.figure("heap/allocated_bytes") / requested)),
        "{requested} {summary}"
    );
    let report = bpfprof(&["report", &recorded.profile(), "--value", "retained"]).output().unwrap();
    assert_refused(&report, 2, &["--value retained", "every free", "--alloc-limit none"]);

    // Such a recording leaves no earlier graph beside its profile.
    let (folder, mut running) = (scratch(), Running::start(&DYNAMIC_HEAP.path(), &["busy"]));
    std::fs::write(folder.path().join("flamegraph.svg"), "earlier").unwrap();
    running.release();
    // The program then exits when its work is done, which ends the recording.
    running.child.stdin = None;
    let options = ["--alloc", "--value=retained", "-p", &running.pid()];
    let output = bpfprof(&options).current_dir(&folder).output().unwrap();
    let said = bpfprof_tests::text(&output.stderr);
    assert!(output.status.code() == Some(1) && said.contains("reached their limit"), "{said}");
    let exists = |name| folder.path().join(name).exists();
    assert_eq!(
        ["profile.pb.gz", "flamegraph.svg", "flamegraph.svg.old"].map(exists),
        [true, false, true]
    );
}

#[test]
fn the_totals_of_a_real_program_agree_with_heaptrack() {
    let folder = scratch();
    let command = [
        "/usr/bin/perl",
        "-e",
        "my %h; $h{$_} = 'x' x (200 + $_ % 900) for 1..20000; my $all = join ',', values %h",
    ];
    // The histogram has a line for each size, with the number of its allocations.
    sh(&folder, r#"heaptrack -o trace "$0" "$@"; heaptrack_print -f trace.* -H sizes"#, &command);
    let sizes = std::fs::read_to_string(within(&folder, "sizes")).unwrap();
    let theirs: f64 = sizes
        .lines()
        .map(|line| {
            line.split_whitespace().map(|number| number.parse::<f64>().unwrap()).product::<f64>()
        })
        .sum();
    let ours = record_command(&["--alloc=8K", "--alloc-limit", "none"], &command)
        .figure("heap/allocated_bytes");
    assert!((ours / theirs - 1.0).abs() < 0.1, "{ours} against {theirs}");
}

#[test]
fn what_cannot_be_probed_is_said() {
    let refusal = |words: &[&str]| bpfprof(words).args(["-d", "1", "-o", "-"]).output().unwrap();
    assert_refused(&refusal(&["--alloc"]), 2, &["needs a target", "--pid"]);
    assert_refused(&refusal(&["--value", "allocated"]), 2, &["record with --alloc"]);
    let stripped = Program::new("heap-stripped", "heap.c", "-static -s").path();
    assert!(record_command(&["--alloc"], &[&stripped, "leak"]).warning("no-allocator").is_some());
}
