//! A real program on each of Node, .NET and Erlang, with the runtime's own perf map as the oracle.

use std::process::Command;

use bpfprof_tests::builds::{Build, QUIET_BEAM};
use bpfprof_tests::java::plain;
use bpfprof_tests::programs::source;
use bpfprof_tests::shares::assert_hottest_agree;
use bpfprof_tests::{Folded, Recorded, Recorder, Running, record, scratch, sh, within};
use tempfile::TempDir;

/// A leaf in one of the `stripped` files cannot have a name.
fn assert_complete_and_symbolized(recorded: &Recorded, stripped: &[&str]) {
    let folded = recorded.view(&["-U"]);
    let leaves = |is_wanted: &dyn Fn(&str) -> bool| {
        folded.weight_where(|frames| is_wanted(frames.last().unwrap()))
    };
    let unnamed =
        leaves(&|leaf| leaf.starts_with('[') && leaf.ends_with(']') && !leaf.ends_with("_[j]"));
    let stubs = leaves(&|leaf| leaf == "[stub]_[j]");
    let excused = leaves(&|leaf| stripped.contains(&leaf));
    let symbolized = 1.0 - (unnamed - excused) as f64 / (folded.total() - excused) as f64;
    let (complete, total) = (recorded.figure("complete_stacks"), folded.total());
    println!(
        "{complete:.4} complete and {symbolized:.4} symbolized, of {total}, of which {stubs} are stubs and {excused} in {stripped:?}"
    );
    recorded.assert_complete(0.97);
    assert!(symbolized >= 0.97, "{}\n{}", recorded.messages, folded.only(&["[unknown]"]));
}

/// Records a command that runs in `folder`.
fn record_in(folder: &TempDir, command: &str) -> Recorded {
    record(&[
        "-F",
        "499",
        "--",
        "sh",
        "-c",
        &format!("cd $0; exec {command} > log"),
        &within(folder, "."),
    ])
}

/// Records a command twice at once: as users would, and by frame pointers with the names of its perf map.
fn record_beside_perf_map(folder: &TempDir, command: &str) -> [Recorded; 2] {
    let script = format!("echo; read go; exec {command} > log");
    let mut running = Running::spawn(Command::new("sh").args(["-c", &script]).current_dir(folder));
    let pid = running.pid();
    let start =
        |options: &[&str]| Recorder::start(&[options, &["--attach", "none", "-p", &pid]].concat());
    let recorders = [start(&["-F", "499"]), start(&["-F", "503", "--unwind", "fp"])];
    running.release();
    running.wait();
    let recorded = recorders.map(Recorder::wait);
    sh("/", "rm /tmp/perf-$0.map; rm -f /tmp/perfinfo-$0.map", &[&pid]);
    recorded
}

/// Returns each stack's innermost frame, if that is in generated code. The callers that frame pointers give are not exact.
fn leaves(recorded: &Recorded) -> Folded {
    let folded = recorded.view(&["-U", "--no-inline"]);
    let leaves = folded.stacks().filter(|(frames, _)| frames.last().unwrap().ends_with("_[j]"));
    plain(&Folded {
        text: leaves
            .map(|(frames, weight)| format!("{} {weight}\n", frames.last().unwrap()))
            .collect(),
    })
}

#[test]
#[ignore = "runs with `cargo xtask test --matrix`"]
fn matrix_the_typescript_compiler_agrees_with_its_perf_map() {
    let viewer = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../profiler-user/crates/formats/src/write/html/viewer"
    );
    let (folder, modules) = (scratch(), format!("{viewer}/node_modules"));
    // It checks its own declarations, and compiles the rules of eslint.
    let compile = |flags: &str| {
        let (node, library) =
            (Build::Node(24).home() + "/bin/node", format!("{modules}/typescript/lib"));
        let options = "--allowJs --lib esnext,dom --module commonjs --target es2015 --outDir out";
        format!(
            "{node} {flags} {library}/tsc.js {options} {library}/typescript.d.ts {modules}/eslint/lib/rules/*.js"
        )
    };
    assert_complete_and_symbolized(&record_in(&folder, &compile("")), &[]);
    let [ours, theirs] =
        record_beside_perf_map(&folder, &compile("--perf-basic-prof")).each_ref().map(leaves);
    let key = |frame: &str| (!frame.contains([' ', ':'])).then(|| frame.to_owned());
    assert_hottest_agree((&ours, &key), (&theirs, &key));
}

#[test]
#[ignore = "runs with `cargo xtask test --matrix`"]
fn matrix_the_c_sharp_compiler_agrees_with_its_perf_map() {
    let (csc, folder) = (Build::DotNet(10).csc(), scratch());
    let text = std::fs::read_to_string(source("dotnet/Calls.cs")).unwrap();
    for copy in 0..150 {
        let renamed = text.replace("namespace Market", &format!("namespace Market{copy}"));
        std::fs::write(folder.path().join(format!("{copy}.cs")), renamed).unwrap();
    }
    let compile = format!("{csc} -target:library -out:All.dll *.cs");
    // Methods can be read only while their process runs. On a saturated machine, the compiler's threads would outrun ours.
    assert_complete_and_symbolized(
        &record_in(&folder, &format!("nice -n 5 {compile}")),
        &["[libcoreclr.so]", "[libclrjit.so]"],
    );
    // A perf map does not name ReadyToRun code, so the JIT compiles everything here.
    let variables = "DOTNET_PerfMapEnabled=3 DOTNET_ReadyToRun=0 DOTNET_TieredPGO=0";
    let [ours, theirs] = record_beside_perf_map(&folder, &format!("env {variables} {compile}"))
        .each_ref()
        .map(leaves);
    // The map has other forms for generic and nested types, so only the names of the methods are compared.
    let key = |frame: &str| {
        let name = frame.rsplit(['.', ':']).next()?.split('<').next()?;
        (name.starts_with(char::is_alphabetic) && !frame.contains(' ')).then(|| name.to_owned())
    };
    assert_hottest_agree((&ours, &key), (&theirs, &key));
}

#[test]
#[ignore = "runs with `cargo xtask test --matrix`"]
fn matrix_dialyzer_agrees_with_its_perf_map() {
    let (home, folder) = (Build::Erlang(28).home(), scratch());
    let analyze = |flags: &str| {
        let options = "--quiet --build_plt --output_plt plt -Wno_unknown --apps erts crypto sasl";
        format!("env ERL_FLAGS='{flags} {QUIET_BEAM}' {home}/bin/dialyzer {options}")
    };
    assert_complete_and_symbolized(&record_in(&folder, &analyze("")), &[]);
    let [ours, theirs] =
        record_beside_perf_map(&folder, &analyze("+JPperf map")).each_ref().map(leaves);
    let key =
        |frame: &str| (frame.contains('/') && !frame.contains("::")).then(|| frame.to_owned());
    assert_hottest_agree((&ours, &key), (&theirs, &key));
}
