//! Real programs whose code has no unwind tables, or unusual ones: musl, assembly, fibers, small JIT compilers and
//! code that has been moved.

use std::process::Command;

use bpfprof_tests::programs::{FIRST_PLUGIN, FRAMES_WITHOUT_TABLES, Program};
use bpfprof_tests::recording::Recorded;
use bpfprof_tests::{Folded, Running, bpfprof, record, scratch, sh, succeed, within};

const ON_MUSL: Program = Program::new("frames-musl", "frames.c", "-O2 -fomit-frame-pointer");
const ASSEMBLY: Program = Program::new(
    "assembly",
    "assembly.c",
    "-fomit-frame-pointer -Wl,--no-as-needed -lgmp -l:libboost_context.so.1.74.0",
);

/// Records a command, of whose stacks 99% must be complete.
fn complete(command: &[&str]) -> Recorded {
    let recorded = record(&[&["-F", "999", "-U", "--no-inline", "--"], command].concat());
    recorded.assert_complete(0.99);
    recorded
}

#[test]
fn musl_has_its_callers_up_to_the_start_of_a_process_and_of_a_thread() {
    let sorted = complete(&[&ON_MUSL.path(), "sort", "1"]);
    assert!(
        sorted.folded.share_under(&["_start", "main", "outer", "inner"]) > 0.97,
        "{}",
        sorted.folded
    );
    assert!(sorted.total("deferred") < sorted.samples() / 2, "the kernel does the walking");
    complete(&[&ON_MUSL.path(), "thread", "0.5"]).folded.assert_mostly(0.95, &["thread", "work"]);
    let handling = complete(&[&ON_MUSL.path(), "signal", "0.5"]).folded.only(&["work"]);
    assert!(
        handling.share_under(&["main", "with_signal", "interrupted", "handler"]) > 0.99,
        "{handling}"
    );
}

/// These tests are such a program themselves.
#[test]
fn a_thread_has_one_root_where_musl_has_debug_info() {
    let own = std::env::current_exe().unwrap();
    let name = "host::reading::an_option_that_changes_no_output_says_so";
    let recorded = record(&[
        "--off-cpu",
        "--value",
        "wall",
        "--",
        own.to_str().unwrap(),
        name,
        "--test-threads=2",
    ]);
    let in_thread = recorded
        .folded
        .weight_where(|frames| frames.iter().any(|frame| frame.ends_with("::thread_start")));
    assert!(
        in_thread > 0 && !recorded.folded.text.contains("__clone;__clone"),
        "{}",
        recorded.folded
    );
    assert_eq!(
        recorded.folded.under(&["[broken stack]", "__clone", "start"]),
        0,
        "{}",
        recorded.folded
    );
}

#[test]
fn a_forked_child_that_has_not_run_its_callers_code_is_walked_in_the_kernel() {
    let recorded = complete(&[&ON_MUSL.path(), "forked", "1"]);
    assert!(
        recorded.folded.share_under(&["_start", "main", "outer", "inner"]) > 0.97,
        "{}",
        recorded.folded
    );
    assert!(recorded.total("deferred") < recorded.samples() / 2, "{}", recorded.messages);
}

#[test]
fn gmps_assembly_is_under_its_caller() {
    let folded = complete(&[&ASSEMBLY.path(), "gmp", "1"]).folded;
    assert!(folded.share_under(&["_start", "main", "multiplying"]) > 0.97, "{folded}");
}

#[test]
fn openssls_assembly_is_under_its_caller() {
    let speed = ["openssl", "speed", "-seconds", "1"];
    let folded =
        complete(&[&speed[..], &["-bytes", "16384", "-evp", "aes-128-gcm"]].concat()).folded;
    assert!(folded.share_under(&["EVP_EncryptUpdate"]) > 0.6, "{folded}");
    let folded = complete(&[&speed[..], &["rsa2048"]].concat()).folded;
    assert!(folded.share_under(&["BN_mod_exp_mont"]) > 0.3, "{folded}");
}

#[test]
fn libgcrypts_assembly_is_under_its_caller() {
    let folder = scratch();
    sh(&folder, "head -c 32M /dev/zero > zeros", &[]);
    let home = folder.path().to_str().unwrap();
    let folded =
        complete(&["gpg", "--homedir", home, "--print-mds", &within(&folder, "zeros")]).folded;
    assert!(folded.share_under(&["__libc_start_main"]) > 0.9, "{folded}");
}

#[test]
fn a_video_encoder_and_an_image_encoder_are_complete() {
    let folder = scratch();
    let script = "head -c 12M /dev/urandom > video; (echo P6 2048 2048 255; cat video) > image.ppm";
    sh(&folder, script, &[]);
    let (video, image) = (within(&folder, "video"), within(&folder, "image.ppm"));
    let options =
        ["--quiet", "--no-progress", "--threads", "1", "--input-res", "352x288", "--crf", "45"];
    let folded = complete(&[&["x264"], &options[..], &["-o", "/dev/null", &video]].concat()).folded;
    assert!(
        folded.weight_where(|frames| frames.iter().any(|frame| frame.contains("encoder_encode")))
            > folded.total() / 2,
        "{folded}"
    );
    let script = "for round in $(seq 15); do cjpeg -outfile /dev/null $0; done";
    let folded = complete(&["sh", "-c", script, &image]).folded;
    assert!(folded.share_under(&["jpeg_write_scanlines"]) > 0.5, "{folded}");
}

#[test]
fn a_regular_expressions_code_keeps_its_callers() {
    let folder = scratch();
    sh(&folder, "yes 'aaaaaaaaaaaaaaaaaaaa b' | head -n 300 > lines", &[]);
    let script = "grep -cP '^(a|aa)+(?:c|d)?\\s[^b]' $0; grep -cP '^(\\w{1,3})+\\s(?!b)' $0; true";
    let folded =
        complete(&["sh", "-c", script, &within(&folder, "lines")]).folded.only(&["[unknown]"]);
    assert!(folded.share_under(&["pcre2_jit_match_8", "[unknown]"]) > 0.99, "{folded}");
}

#[test]
fn a_frame_is_found_by_a_register_that_inner_frames_have_saved() {
    let folded = complete(&[&ASSEMBLY.path(), "register", "0.5"]).folded.only(&["work"]);
    folded.assert_mostly(1.0, &["main", "by_register", "clobbering", "work"]);
}

#[test]
fn an_inferred_step_to_an_address_after_no_call_ends_the_stack() {
    let recorded = record(&["-U", "--", &ASSEMBLY.path(), "disguised", "0.5"]);
    assert_eq!(recorded.folded.under(&["decoy"]), 0, "{}", recorded.folded);
    recorded.folded.assert_mostly(0.9, &["assembly", "[broken stack]", "disguised"]);
    assert!(recorded.figure("unwind_errors/not_after_call") > 0.9 * recorded.samples() as f64);
}

#[test]
fn a_fiber_of_boost_is_complete_from_its_first_function() {
    let folded = complete(&[&ASSEMBLY.path(), "boost", "0.5"]).folded.only(&["work"]);
    folded.assert_mostly(1.0, &["assembly", "fiber_start", "work"]);
}

#[test]
fn a_fiber_is_complete_whichever_way_it_was_started() {
    let flags = "-fomit-frame-pointer -falign-functions=64 -Wl,--no-as-needed -lgmp -l:libboost_context.so.1.74.0 -fno-asynchronous-unwind-tables";
    let bare = Program::new("bare-assembly", "assembly.c", flags);
    for (program, way) in [
        (ASSEMBLY, "zero"),
        (ASSEMBLY, "trampoline"),
        (bare, "zero"),
        (bare, "function"),
        (bare, "trampoline"),
    ] {
        let folded = complete(&[&program.path(), way, "0.3"]).folded.only(&["work"]);
        let root = if way == "trampoline" { "enter_fiber" } else { program.name };
        folded.assert_mostly(1.0, &[root, "own_start", "work"]);
    }
}

#[test]
fn a_cold_part_has_its_functions_frame() {
    let folded = complete(&[&FRAMES_WITHOUT_TABLES.path(), "cold", "0.3"]).folded.only(&["work"]);
    folded.assert_mostly(1.0, &["main", "branching.cold", "seldom", "work"]);
}

#[test]
fn a_handler_on_an_alternate_stack_stands_on_the_code_without_tables_that_it_interrupted() {
    let folded = record(&["-U", "--", &ON_MUSL.path(), "alternate", "1.5"]).folded.only(&["work"]);
    assert!(folded.share_under(&["_start", "main", "interrupted", "handler"]) > 0.8, "{folded}");
}

#[test]
fn an_assembly_function_whose_symbol_has_no_size_has_its_name() {
    let program = Program::new("static-frames-musl", "frames.c", "-O2 -static").path();
    let recorded = complete(&[&program, "sort", "1"]);
    assert!(recorded.figure("symbolized_leaves") > 0.999, "{}", recorded.folded);
}

fn moved(contents: &str) -> Folded {
    let program = Program::new("moved", "moved.c", "").path();
    let running = Running::spawn(Command::new(program).args([contents, &FIRST_PLUGIN.path()]));
    record(&["-U", "-d", "0.5", "-p", &running.pid()]).folded
}

#[test]
fn code_that_was_copied_over_its_mapping_keeps_its_file_if_the_bytes_are_the_same() {
    moved("same").assert_mostly(0.99, &["main", "run", "first_work"]);
    let other = moved("other");
    assert!(
        other.share_under(&["[unknown]"]) > 0.99 && other.under(&["first_work"]) == 0,
        "{other}"
    );
}

#[test]
fn code_that_is_moved_during_a_recording_keeps_its_file() {
    let program = Program::new("moved", "moved.c", "").path();
    let folded = record(&["-U", "--", &program, "same", &FIRST_PLUGIN.path(), "briefly"]).folded;
    folded.assert_mostly(0.8, &["main", "run", "first_work"]);
}

#[test]
fn offsets_keep_the_functions_of_a_stripped_file_apart() {
    for (name, flags) in [("apart", "-O2"), ("apart-bare", "-O2 -fno-asynchronous-unwind-tables")] {
        let (folder, program) = (scratch(), Program::new(name, "frames.c", flags).path());
        let symbols = sh(&folder, "strip -o app $0; nm $0", &[&program]);
        let frame = |function: &str| {
            let line =
                symbols.lines().find(|line| line.ends_with(&format!(" T {function}"))).unwrap();
            format!("[app+{:#x}]", u64::from_str_radix(&line[..16], 16).unwrap())
        };
        let recorded = record(&["-U", "--", &within(&folder, "app"), "edges", "0.5"]);
        let calls = ["main", "edges", "brief", "leaf"].map(frame);
        recorded.view(&["--offsets"]).assert_mostly(0.2, &calls.each_ref().map(String::as_str));
        recorded.folded.assert_mostly(0.9, &["[app]", "[app]"]);
        assert!(
            recorded.figure("symbolized_leaves") < 0.1 && recorded.figure("named_frames") > 0.15
        );
        let listing = succeed(&mut bpfprof(&["annotate", &recorded.profile(), &frame("brief")]));
        let call = frame("leaf").replace("[app+0x", "").replace(']', "");
        assert!(
            listing.lines().any(|line| line.contains("call") && line.contains(&call)),
            "{listing}"
        );
    }
}
