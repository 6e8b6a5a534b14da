use bpfprof_tests::programs::{ALPHA, Program};
use bpfprof_tests::record;

#[test]
fn cpp_names_are_demangled() {
    let recorded = record(&["--", &Program::new("mangled-cpp", "mangled.cpp", "").path(), "0.3"]);
    recorded.folded.assert_mostly(0.9, &["main", "shop::Cart<int>::total"]);
}

#[test]
fn rust_names_are_demangled_in_both_manglings() {
    for (program, function) in [
        (Program::new("mangled-legacy", "mangled.rs", ""), "mangled::shop::checksum"),
        (
            Program::new("mangled-v0", "mangled.rs", "-Csymbol-mangling-version=v0"),
            "mangled::shop::checksum::<[u8: 32]>",
        ),
    ] {
        record(&["--", &program.path()]).folded.assert_mostly(0.8, &["mangled::main", function]);
    }
}

#[test]
fn processes_that_live_twenty_milliseconds_are_symbolized() {
    let script = format!("for round in $(seq 200); do {} 0.02; done", ALPHA.path());
    let folded = record(&["--", "sh", "-c", &script]).folded.only(&["alpha"]);
    folded.assert_mostly(0.9, &["main", "alpha_work"]);
    assert_eq!(folded.under(&["[unknown]"]), 0, "{folded}");
}

#[test]
fn a_stripped_program_shows_as_its_file() {
    let stripped = Program::new("stripped", "hot.c", "-DHOT=work -s");
    let recorded = record(&["--", &stripped.path(), "0.3"]);
    recorded.folded.assert_mostly(0.9, &["[stripped]", "[stripped]"]);
    assert!(
        recorded.warning("no-symbols").unwrap().contains("stripped")
            && recorded.figure("named_frames") < 0.7
    );
}

#[test]
fn a_parallel_c_build_has_a_name_or_a_file_for_its_addresses() {
    let sources = bpfprof_tests::programs::source("");
    let script = "for round in 1 2; do ls $0/[d-f]*.c $0/s*.c; done | xargs -P 4 -n 1 gcc -O2 -c -o /dev/null";
    let recorded =
        record(&["-a", "-F", "999", "--", "sh", "-c", script, sources.to_str().unwrap()]);
    let user = recorded.view(&["-U", "--no-inline", "--group-by", "process"]);
    let build = |frames: &[&str]| ["gcc", "cc1", "as"].contains(&frames[0]);
    assert!(user.weight_where(build) > 300, "{user}");
    assert_eq!(
        user.weight_where(|frames| build(frames) && frames.contains(&"[unknown]")),
        0,
        "{user}"
    );
}
