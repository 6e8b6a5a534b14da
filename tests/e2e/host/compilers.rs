//! The real compilers, and BOLT, take our profiles and act on them.

use bpfprof_tests::programs::{Go, source};
use bpfprof_tests::recording::binary;
use bpfprof_tests::{assert_refused, bpfprof, scratch, sh, text};
use tempfile::TempDir;

const CLANG: &str = "clang-22 -O2 -gline-tables-only -fdebug-info-for-profiling";

/// In the script, `$0` is bpfprof and `$1` the source of the C program.
#[track_caller]
fn run(folder: &TempDir, script: &str) -> String {
    sh(folder, script, &[binary().to_str().unwrap(), source("feedback.c").to_str().unwrap()])
}

/// Builds `program`, and records it into `profile.pb.gz` and its output into `expected`.
fn recorded(compiler: &str) -> TempDir {
    let folder = scratch();
    run(
        &folder,
        &format!(
            "{compiler} -o program $1; $0 -q -e cpu-clock -F 4999 -o profile.pb.gz -- ./program 60000 > expected"
        ),
    );
    folder
}

#[test]
fn go_inlines_a_hot_call_because_of_the_profile() {
    let folder = scratch();
    let go = |words: &str| {
        let output =
            Go::New.command().args(words.split(' ')).current_dir(&folder).output().unwrap();
        assert!(output.status.success(), "{}", text(&output.stderr));
        text(&[output.stdout, output.stderr].concat())
    };
    std::fs::copy(source("feedback.go"), folder.path().join("main.go")).unwrap();
    let inlined = "inlining call to scramble";
    assert!(!go("build -gcflags=-m -o program main.go").contains(inlined));
    // The shell's files are sampled first, and are not the main binary.
    run(
        &folder,
        "$0 -q -e cpu-clock -F 4999 -o profile.pb.gz -- sh -c 'ls -R /usr/share/doc; ./program' > output",
    );
    assert!(go("tool pprof -top profile.pb.gz").starts_with("File: program\n"));
    assert!(go("tool pprof -raw profile.pb.gz").contains("main.go:23:0 s=20"));
    let messages = go("build -gcflags=-m -pgo=profile.pb.gz -o faster main.go");
    assert!(messages.contains(inlined), "{messages}");
}

#[test]
fn clang_marks_the_hot_function_hot() {
    let folder = recorded(CLANG);
    run(&folder, "$0 report -o out.llvmprof");
    let shown = run(
        &folder,
        "llvm-profdata-22 merge --sample -o merged out.llvmprof; llvm-profdata-22 show --sample --function=scramble merged",
    );
    // The call is on the third line after the function's first, and the inlined function's body on its first.
    let inlined =
        shown.split_once("3: inlined callee: blend").unwrap_or_else(|| panic!("{shown}")).1;
    assert!(inlined.lines().any(|line| line.trim().starts_with("1: ")), "{shown}");

    let section_of = |flags: &str, function: &str| {
        let symbols = run(
            &folder,
            &format!("{CLANG} {flags} -ffunction-sections -c -o out.o $1; objdump -t out.o"),
        );
        let line = symbols.lines().find(|line| line.ends_with(&format!(" {function}"))).unwrap();
        line.split_whitespace().nth(3).unwrap().to_owned()
    };
    assert_eq!(section_of("", "scramble"), ".text.scramble");
    for profile in ["out.llvmprof", "merged"] {
        let flags = format!("-Werror -fprofile-sample-use={profile}");
        assert_eq!(section_of(&flags, "scramble"), ".text.hot.scramble");
        assert!(!section_of(&flags, "never_called").contains(".hot."));
    }
}

#[test]
fn bolt_reorders_a_binary_that_still_runs() {
    let folder = recorded("gcc -O2 -fno-reorder-blocks-and-partition -Wl,--emit-relocs");
    let log = run(&folder, "$0 report --format bolt > samples
        llvm-bolt-22 program -o faster -data=samples -reorder-blocks=ext-tsp -reorder-functions=exec-count -split-functions 2>&1");
    assert!(
        log.contains("reordering modified layout of") && !log.contains("BOLT-WARNING"),
        "{log}"
    );
    assert_eq!(run(&folder, "./faster 60000"), run(&folder, "cat expected"));
    let order = |file: &str| {
        run(
            &folder,
            &format!(
                "nm -n {file} | grep -oE ' (never_called|scramble|scramble.cold.0)$' | tr -d '\\n'"
            ),
        )
    };
    assert_eq!(
        [order("program"), order("faster")],
        [" never_called scramble", " never_called scramble scramble.cold.0"]
    );
}

#[test]
fn the_binary_is_the_one_that_was_asked_for_and_of_the_build_that_ran() {
    let folder = recorded(CLANG);
    let report = |words: &str| {
        bpfprof(&["report"]).args(words.split(' ')).current_dir(&folder).output().unwrap()
    };
    let expected = report("--format bolt").stdout;
    assert!(text(&expected).contains("\n1 scramble/1 "), "{}", text(&expected));
    assert_refused(
        &report("--format bolt --binary other"),
        1,
        &["no sample is in other", "/program"],
    );
    assert_refused(&report("--binary program"), 2, &["--format bolt"]);

    run(&folder, "mv program kept; gcc -o program $1; strip -o stripped kept");
    assert_refused(&report("--format llvm-profile"), 1, &["another build"]);
    assert_refused(&report("--format bolt --binary program"), 1, &["this build of program"]);
    assert_refused(&report("--format bolt --binary stripped"), 1, &["before it was stripped"]);
    assert_refused(&report("--format llvm-profile --binary stripped"), 1, &["-gline-tables-only"]);
    assert_eq!(report("--format bolt --binary kept").stdout, expected);
}

#[test]
fn an_agents_folder_gives_the_samples_of_all_its_intervals() {
    let folder = scratch();
    run(&folder, &format!("{CLANG} -o program $1"));
    let running = bpfprof_tests::Running::start(
        "sh",
        &["-c", "echo; exec $0/program 99999999", folder.path().to_str().unwrap()],
    );
    run(
        &folder,
        &format!(
            "timeout --preserve-status 3.5 $0 agent -q -e cpu-clock -p {} --interval 1 --output-dir kept",
            running.pid()
        ),
    );
    let samples = run(&folder, "$0 report kept --format bolt");
    let counts = samples
        .lines()
        .filter(|line| line.contains(" scramble/1 "))
        .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap());
    let folded = bpfprof_tests::Folded {
        text: run(&folder, "$0 report kept --no-inline --interrupts inline -o -"),
    };
    assert_eq!(
        counts.sum::<u64>(),
        folded.weight_where(|frames| frames.last() == Some(&"scramble"))
    );
    assert!(
        std::fs::read_dir(folder.path().join("kept")).unwrap().count() > 1 && folded.total() >= 20
    );
}
