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
fn processes_that_live_twenty_milliseconds_are_named() {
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
