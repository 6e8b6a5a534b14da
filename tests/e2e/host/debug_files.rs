//! Each source of symbols and debug info.

use bpfprof_tests::container::{Bundle, Runtime};
use bpfprof_tests::programs::{Go, INLINED, Program, source};
use bpfprof_tests::{Recorded, random_id, record, scratch, sh, within};
use tempfile::TempDir;

const CALLS: [&str; 4] = ["main", "digest", "hash_[i]", "mix_[i]"];
const LINES: [&str; 3] =
    ["digest (inlined.c:11)", "hash (inlined.c:9)_[i]", "mix (inlined.c:5)_[i]"];
pub const SPLIT: &str = "objcopy --only-keep-debug app app.debug; strip app";

#[track_caller]
pub fn assert_has_dwarf(recorded: &Recorded, options: &[&str]) {
    recorded.view(options).assert_mostly(0.85, &CALLS);
    recorded.view(&[options, &["--lines"]].concat()).assert_mostly(0.85, &LINES);
}

/// Copies the program into a new folder as `app`, and runs `script` there with the program's source
/// as `$0`.
pub fn prepared(script: &str) -> TempDir {
    let folder = scratch();
    sh(
        &folder,
        &format!("cp $1 app; {script}"),
        &[source("inlined.c").to_str().unwrap(), &INLINED.path()],
    );
    folder
}

pub fn record_app(folder: &TempDir, options: &[&str]) -> Recorded {
    record(&[options, &["--", &within(folder, "app"), "0.3"]].concat())
}

#[test]
fn inlined_frames_show_by_default_and_lines_on_request() {
    let recorded = record_app(&prepared(""), &[]);
    assert_has_dwarf(&recorded, &[]);
    let plain = recorded.view(&["--no-inline"]);
    assert!(!plain.text.contains("_[i]") && plain.total() == recorded.folded.total());
    assert!(recorded.figure("named_frames") > 0.98);
}

#[test]
fn dwarf_is_read_however_it_is_stored() {
    let build = "gcc -O1 -fno-omit-frame-pointer -o app $0";
    for script in [
        "objcopy --compress-debug-sections=zlib app",
        "objcopy --compress-debug-sections=zlib-gnu app",
        "objcopy --compress-debug-sections=zstd app",
        &format!("{SPLIT}; objcopy --add-gnu-debuglink=app.debug app"),
        &format!(
            "{SPLIT}; objcopy --add-gnu-debuglink=app.debug app; mkdir .debug; mv app.debug .debug"
        ),
        &format!(
            "{build} -g -Wl,--build-id=none; {SPLIT}; objcopy --add-gnu-debuglink=app.debug app"
        ),
        &format!(
            "{build} -gdwarf-4; cp app twin; dwz -m $PWD/common.debug app twin; test -f common.debug"
        ),
        &format!("{build} -g -gsplit-dwarf"),
        &format!("{build} -gdwarf-4 -gsplit-dwarf; dwp -e app; rm *.dwo"),
    ] {
        println!("{script}");
        assert_has_dwarf(&record_app(&prepared(script), &[]), &[]);
    }
}

#[test]
fn a_debug_file_of_another_build_is_not_used() {
    for id in ["sha1", "none"] {
        let build = format!("gcc -O1 -g -fno-omit-frame-pointer -Wl,--build-id={id} $0");
        let script = format!(
            "{build} -o app; {SPLIT}; objcopy --add-gnu-debuglink=app.debug app; {build} -Ddigest=wrong -o app.debug"
        );
        let folder = prepared(&script);
        let recorded = record_app(&folder, &["--debug-dir", &within(&folder, "")]);
        assert!(
            !recorded.folded.text.contains("wrong")
                && recorded.folded.share_under(&["[app]"]) > 0.9,
            "{}",
            recorded.folded
        );
        assert!(recorded.warning("no-symbols").unwrap().contains("app (give --debug-dir"));
    }
}

#[test]
fn mini_debug_info_names_functions() {
    let script = format!(
        "{SPLIT}; strip --strip-debug app.debug; xz app.debug; objcopy --add-section .gnu_debugdata=app.debug.xz app"
    );
    record_app(&prepared(&script), &[]).folded.assert_mostly(0.9, &["main", "digest"]);
}

#[test]
fn an_address_outside_every_symbol_gets_no_neighbours_name() {
    let folded = record_app(&prepared("strip --strip-debug --strip-symbol=digest app"), &[]).folded;
    folded.assert_mostly(0.9, &["main", "[app]"]);
}

#[test]
fn a_stored_profile_is_symbolized_offline_from_a_debug_dir() {
    let folder = prepared(&format!(
        "{SPLIT}; mkdir -p elsewhere/deep; mv app.debug elsewhere/deep/any-name"
    ));
    let options = ["--debug-dir", &within(&folder, "elsewhere")];
    assert_has_dwarf(&record_app(&folder, &options), &[]);
    let recorded = record_app(&folder, &[]);
    std::fs::remove_file(folder.path().join("app")).unwrap();
    recorded.view(&[]).assert_mostly(0.9, &["[app]", "[app]"]);
    assert_has_dwarf(&recorded, &options);
}

#[test]
fn a_containers_debug_file_is_found_inside_it() {
    let (runtime, id) = (Runtime::default(), random_id());
    let bundle = Bundle::new(Program::new("inlined-static", "inlined.c", "-g -static"), "600", &id);
    let script = format!(
        "{SPLIT}; id=$(readelf -n app | sed -n 's/.*Build ID: //p'); folder=usr/lib/debug/.build-id/$(echo $id | cut -c1-2)
         mkdir -p $folder; mv app.debug kept; ln -s /kept $folder/$(echo $id | cut -c3-).debug"
    );
    sh(bundle.root(), &script, &[]);
    let _container = runtime.run(&id, bundle);
    assert_has_dwarf(&record(&["-d", "1", "-F", "499", "--container", &id]), &[]);
}

bpfprof_tests::test_with_each_go!(a_stripped_go_program_has_names_lines_and_inlined_frames);
fn a_stripped_go_program_has_names_lines_and_inlined_frames(go: Go) {
    for program in [
        Program::new("go-stripped", "inlined.go", "-ldflags=-s"),
        Program::new("go-stripped-pie", "inlined.go", "-ldflags=-s -buildmode=pie"),
    ]
    .map(|program| program.built_by(go))
    {
        let recorded = record(&["--", &program.path()]);
        recorded.folded.assert_mostly(0.5, &["main.digest", "main.mix_[i]"]);
        recorded
            .view(&["--lines"])
            .assert_mostly(0.5, &["main.digest (inlined.go:11)", "main.mix (inlined.go:5)_[i]"]);
    }
}
