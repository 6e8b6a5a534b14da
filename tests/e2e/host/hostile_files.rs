//! A damaged or hostile file loses its own symbols, and affects nothing else.

use std::os::unix::fs::FileExt;

use bpfprof_tests::container::{Bundle, Runtime};
use bpfprof_tests::programs::{ALPHA, FIRST_PLUGIN, Program, TRICKS};
use bpfprof_tests::{random_id, record, scratch, sh, within};

use super::debug_files::{SPLIT, prepared, record_app};

#[test]
fn a_library_that_is_cut_short_again_and_again_costs_only_its_names() {
    let folder = scratch();
    let script = "cd $0; cp $1 lib.so; $2 reload ./lib.so ./lib.so; $3 1.5 &
        while kill -0 $! 2> /dev/null; do cp $1 lib.so; $2 reload ./lib.so ./lib.so; : > lib.so; done";
    let folded = record(&[
        "--",
        "bash",
        "-c",
        script,
        &within(&folder, ""),
        &FIRST_PLUGIN.path(),
        &TRICKS.path(),
        &ALPHA.path(),
    ])
    .folded;
    folded.only(&["alpha"]).assert_mostly(0.9, &["main", "alpha_work"]);
    assert!(folded.under(&["tricks", "with_first"]) > 100, "{folded}");
}

#[test]
fn damage_outside_the_code_never_ends_a_recording() {
    let folder = prepared("");
    let whole = std::fs::read(folder.path().join("app")).unwrap();
    let sections = sh(&folder, "readelf -SW app | sed -n 's/.*\\.comment *PROGBITS *0* //p'", &[]);
    let start = usize::from_str_radix(sections.split(' ').next().unwrap(), 16).unwrap();
    let mut state = 1usize;
    for copy in 0..40 {
        let mut bytes = whole.clone();
        for _ in 0..60 {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            bytes[start + (state >> 33) % (whole.len() - start)] = (state >> 25) as u8;
        }
        std::fs::write(folder.path().join(format!("bytes-{copy}")), bytes).unwrap();
    }
    let script =
        "cd $0; for file in bytes-*; do install $file run-$file; ./run-$file 0.02; done; $1 0.2";
    let folded = record(&["--", "sh", "-c", script, &within(&folder, ""), &ALPHA.path()]).folded;
    folded.only(&["alpha"]).assert_mostly(0.9, &["main", "alpha_work"]);
    assert!((0..40).all(|copy| folded.under(&[&format!("run-bytes-{copy}")]) > 0));
}

#[test]
fn a_special_file_where_a_debug_file_should_be_is_passed_over() {
    for special in [
        "mkfifo app.debug",
        "ln -s /dev/zero app.debug",
        "mkdir app.debug",
        "truncate -s 1T app.debug",
    ] {
        let folder = prepared(&format!(
            "{SPLIT}; objcopy --add-gnu-debuglink=app.debug app; rm app.debug; {special}; mkfifo app.dwp"
        ));
        record_app(&folder, &[]).folded.assert_mostly(0.9, &["[app]", "[app]"]);
    }
}

#[test]
fn no_link_leads_out_of_a_container() {
    let (runtime, outside) = (Runtime::default(), scratch());
    for link in [
        within(&outside, "app.debug"),
        format!("../../../../../..{}", within(&outside, "app.debug")),
    ] {
        let id = random_id();
        let bundle =
            Bundle::new(Program::new("inlined-static", "inlined.c", "-g -static"), "600", &id);
        let script = format!(
            "{SPLIT}; objcopy --add-gnu-debuglink=app.debug app; mv app.debug $0; ln -s $1 app.debug"
        );
        sh(bundle.root(), &script, &[&within(&outside, ""), &link]);
        let _container = runtime.run(&id, bundle);
        record(&["-d", "500ms", "-F", "499", "--container", &id])
            .folded
            .assert_mostly(0.9, &["[app]", "[app]"]);
    }
}

#[test]
fn enormous_dwarf_costs_lines_and_keeps_names_and_memory() {
    let folder = prepared("");
    // This grows `.debug_info` to 2 GiB of a sparse file, by changing its size in the section
    // table.
    let path = folder.path().join("app");
    let index: u64 =
        sh(&folder, r"readelf -SW app | sed -n 's/ *\[ *\([0-9]*\)\] \.debug_info .*/\1/p'", &[])
            .trim()
            .parse()
            .unwrap();
    let table = u64::from_le_bytes(std::fs::read(&path).unwrap()[40..48].try_into().unwrap());
    let file = std::fs::File::options().write(true).open(&path).unwrap();
    file.write_all_at(&(2u64 << 30).to_le_bytes(), table + index * 64 + 32).unwrap();
    file.set_len(3 << 30).unwrap();
    drop(file);
    sh(&folder, "cp --sparse=always app copy; mv copy app", &[]);
    let recorded = record_app(&folder, &[]);
    recorded.folded.assert_mostly(0.9, &["main", "digest"]);
    assert!(recorded.warning("debug-info-budget").unwrap().contains("app"));
    let counted = recorded.figure("unwind_errors/debug_info_over_budget") as u64;
    assert!(counted >= recorded.folded.under(&["digest"]), "{}", recorded.summary);
    assert!(recorded.figure("overhead/peak_rss_bytes") < 200e6);
}

#[test]
fn damaged_dwarf_keeps_names_and_is_counted() {
    let garbage = "head -c 4000 /dev/zero | tr '\\0' '\\177' > garbage";
    for section in [".debug_info", ".debug_abbrev", ".debug_line"] {
        let folder =
            prepared(&format!("{garbage}; objcopy --update-section {section}=garbage app"));
        let recorded = record_app(&folder, &[]);
        recorded.folded.assert_mostly(0.9, &["main", "digest"]);
        let counted = recorded.figure("unwind_errors/damaged_debug_info") as u64;
        assert!(counted >= recorded.folded.under(&["digest"]), "{section}\n{}", recorded.summary);
    }
    let sound = record_app(&prepared(""), &[]);
    assert!(sound.summary["unwind_errors"].get("damaged_debug_info").is_none());
}
