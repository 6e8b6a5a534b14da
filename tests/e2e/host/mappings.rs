//! An address means the bytes that were mapped there, in that process, at that moment.

use std::io::Write;

use bpfprof_tests::container::Runtime;
use bpfprof_tests::programs::{ALPHA, BETA, FIRST_PLUGIN, OTHER_PLUGIN, Program, TRICKS};
use bpfprof_tests::recording::{binary, plain};
use bpfprof_tests::{Folded, Recorder, Running, record, scratch, sh, within};

fn trick(words: &[&str]) -> Folded {
    record(&[&["--", &TRICKS.path()], words].concat()).folded
}

#[test]
fn a_binary_that_is_deleted_replaced_or_touched_keeps_its_names() {
    for change in ["rm app", "cp $0 new; mv new app", "mv app old; cp $0 app"] {
        let folder = scratch();
        sh(&folder, "cp $0 app", &[&ALPHA.path()]);
        let running = Running::start(&within(&folder, "app"), &["600"]);
        sh(&folder, change, &[&BETA.path()]);
        let recorded = record(&["-d", "500ms", "-F", "499", "-p", &running.pid()]);
        recorded.folded.assert_mostly(0.9, &["main", "alpha_work"]);
    }
}

#[test]
fn a_file_that_is_rewritten_in_place_never_lends_its_new_names_to_old_samples() {
    let folder = scratch();
    let script = "cd $0; cp $1 app; ./app 0.1; cp $2 app; ln app second; ./second 0.1; sleep 1";
    let folded =
        record(&["--", "sh", "-c", script, &within(&folder, ""), &ALPHA.path(), &BETA.path()])
            .folded;
    assert!(folded.under(&["app"]) > 50 && folded.under(&["app", "beta_work"]) == 0, "{folded}");
    folded.only(&["second"]).assert_mostly(0.8, &["main", "beta_work"]);
}

#[test]
fn two_containers_with_different_programs_at_one_path_get_their_own_names() {
    let runtime = Runtime::default();
    let recorder = Recorder::start(&["-F", "499", "--name", "app"]);
    let containers = [runtime.run_like_docker(ALPHA), runtime.run_like_docker(BETA)];
    std::thread::sleep(std::time::Duration::from_millis(700));
    let folded = recorder.stop().folded;
    for (container, function) in containers.iter().zip(["alpha_work", "beta_work"]) {
        folded
            .only(&[&format!("[container {}]", &container.id[..12])])
            .assert_mostly(0.9, &["main", function]);
    }
}

#[test]
fn binaries_on_overlayfs_and_in_a_chroot_are_symbolized_however_short_their_lives() {
    let folder = scratch();
    let script = "cd $0; mkdir lower top merged; cp $1 lower/app; mount -t tmpfs none top; mkdir top/upper top/work
        mount -t overlay -o lowerdir=lower,upperdir=top/upper,workdir=top/work none merged; cp $2 merged/new
        merged/app 0.1; merged/new 0.1; for round in $(seq 20); do chroot merged /app 0.01; done";
    let words = [
        "--",
        "unshare",
        "--mount",
        "sh",
        "-ec",
        script,
        &within(&folder, ""),
        &ALPHA.path(),
        &BETA.path(),
    ];
    let folded = record(&words).folded;
    assert!(folded.under(&["alpha_work"]) > 220 && folded.under(&["beta_work"]) > 70, "{folded}");
}

#[test]
fn a_reused_address_has_the_name_of_its_time() {
    let folded = trick(&["reload", &FIRST_PLUGIN.path(), &OTHER_PLUGIN.path()]);
    folded.only(&["with_first"]).assert_mostly(0.9, &["run", "first_work"]);
    folded.only(&["with_second"]).assert_mostly(0.9, &["run", "other_work"]);
    assert_eq!(
        folded.under(&["with_first", "other_work"]) + folded.under(&["with_second", "first_work"]),
        0
    );
}

#[test]
fn an_exec_changes_the_names_at_once() {
    let fixed = Program::new("tricks-fixed", "tricks.c", "-no-pie -pthread");
    let folded = record(&["--", &fixed.path(), "exec", &ALPHA.path()]).folded;
    folded.only(&["tricks-fixed"]).assert_mostly(0.9, &["main", "own_work"]);
    folded.only(&["alpha"]).assert_mostly(0.9, &["main", "alpha_work"]);
}

#[test]
fn a_reused_pid_has_the_names_of_its_time() {
    let by_pid = record(&[
        "--group-by",
        "pid,process",
        "--",
        &TRICKS.path(),
        "reuse",
        &ALPHA.path(),
        &BETA.path(),
    ])
    .folded;
    let (frames, _) = by_pid.stacks().find(|(frames, _)| frames.contains(&"alpha_work")).unwrap();
    for (process, function) in
        [("alpha", "alpha_work"), ("tricks", "own_work"), ("beta", "beta_work")]
    {
        by_pid.only(&[frames[0], process]).assert_mostly(0.9, &[function]);
    }
}

#[test]
fn a_program_that_never_had_a_path_is_symbolized() {
    trick(&["memfd", &ALPHA.path()]).assert_mostly(0.9, &["main", "alpha_work"]);
}

#[test]
fn a_process_whose_first_thread_has_ended_is_symbolized() {
    let mut orphan = Running::start(&TRICKS.path(), &["orphan"]);
    let recorder = Recorder::start(&["-F", "499", "-p", &orphan.pid()]);
    write!(orphan.child.stdin.take().unwrap(), "\n{}\n", FIRST_PLUGIN.path()).unwrap();
    let folded = recorder.wait().folded;
    folded.assert_mostly(0.35, &["outlive_main", "own_work"]);
    folded.assert_mostly(0.35, &["run", "first_work"]);
}

#[test]
fn every_way_of_linking_is_symbolized() {
    for program in [
        Program::new("fixed-address", "hot.c", "-DHOT=work -no-pie"),
        Program::new("static-pie", "hot.c", "-DHOT=work -static-pie"),
        Program::new("gold", "hot.c", "-DHOT=work -fuse-ld=gold"),
        Program::new(
            "far-text",
            "hot.c",
            "-DHOT=work -Wl,--section-start=.text=0x765000,--build-id=none",
        ),
        Program::new("exported", "hot.c", "-DHOT=work -rdynamic -s"),
    ] {
        record(&["--", &program.path(), "0.2"]).folded.assert_mostly(0.9, &["main", "work"]);
    }
    let through_loader =
        ["--", "/usr/bin/ld.so", &Program::new("dynamic", "hot.c", "-DHOT=work").path(), "0.2"];
    record(&through_loader).folded.assert_mostly(0.9, &["main", "work"]);
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_32_bit_program_has_its_stack_and_its_names() {
    let narrow = Program::new("narrow", "narrow.c", "-m32 -nostdlib -static -fno-pic");
    record(&["--", &narrow.path()])
        .folded
        .assert_mostly(0.9, &["narrow", "_start", "narrow_main", "narrow_work"]);
}

#[test]
fn time_in_the_vdso_has_a_name_or_says_vdso() {
    let folded = trick(&["clock"]);
    let in_vdso = folded.weight_where(|frames| {
        frames.contains(&"[vdso]")
            || frames.iter().filter(|frame| frame.contains("clock_gettime")).count() > 1
    });
    assert!(folded.share(in_vdso) > 0.5 && folded.under(&["[unknown]"]) == 0, "{folded}");
}

#[test]
fn a_plt_stub_is_named_after_its_callee() {
    for program in [
        Program::new("stub-lazy", "tricks.c", "-pthread -fno-pie -no-pie -Wl,-z,norelro"),
        Program::new(
            "stub-guarded",
            "tricks.c",
            "-pthread -fno-pie -no-pie -fcf-protection -Wl,-z,norelro,-z,ibtplt",
        ),
    ] {
        record(&["--", &program.path(), "stub"])
            .folded
            .assert_mostly(0.9, &["main", "call_stub", "fileno@plt"]);
    }
}

#[test]
fn five_thousand_files_are_symbolized_with_a_thousand_descriptors() {
    let folder = scratch();
    for number in 0..5000 {
        std::fs::copy(FIRST_PLUGIN.path(), within(&folder, &format!("{number}.so"))).unwrap();
    }
    let mut limited = plain("prlimit");
    limited.args(["--nofile=1024:1024", "setpriv", "--bounding-set=-sys_resource"]).arg(binary());
    let folded = Recorder::start_with(
        limited,
        &["-F", "4000", "--", &TRICKS.path(), "many", &within(&folder, "")],
    )
    .wait()
    .folded;
    assert!(folded.under(&["first_work"]) > 5000, "{folded}");
    let unnamed = |frame: &&str| {
        frame
            .trim_matches(['[', ']'])
            .strip_suffix(".so")
            .is_some_and(|stem| stem.parse::<u32>().is_ok())
    };
    // Only the libraries' start-up code has symbols without sizes.
    let in_plugins = folded.weight_where(|frames| {
        frames.iter().any(unnamed) && !frames.iter().any(|frame| frame.contains("dl"))
    });
    assert!(folded.share(in_plugins) < 0.01, "{folded}");
}

#[test]
fn a_recycled_inode_number_is_not_taken_for_the_same_file() {
    let folder = scratch();
    let folded =
        trick(&["replace", &FIRST_PLUGIN.path(), &OTHER_PLUGIN.path(), &within(&folder, "")]);
    assert!(folded.under(&["replaced_first"]) > 50, "{folded}");
    assert_eq!(
        folded.under(&["replaced_first", "other_work"])
            + folded.under(&["replaced_second", "first_work"]),
        0,
        "{folded}"
    );
}

#[test]
fn code_that_is_moved_without_a_record_gets_its_own_name_again() {
    let folded = trick(&["move", &FIRST_PLUGIN.path(), &OTHER_PLUGIN.path()]);
    assert!(folded.share_under(&["other_work"]) > 0.6, "{folded}");
}
