use std::fs;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::Path;
use std::process::{Command, Output};

use bpfprof_tests::programs::ALPHA;
use bpfprof_tests::recording::{binary, plain};
use bpfprof_tests::{Recorder, Running, assert_refused, bpfprof, record, scratch, succeed, text};

fn record_in(folder: impl AsRef<Path>, options: &[&str]) -> Output {
    let target = Running::start(&ALPHA.path(), &["600"]);
    bpfprof(&["-d", "300ms", "-p", &target.pid()])
        .args(options)
        .current_dir(folder)
        .output()
        .unwrap()
}

fn names(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = folder.as_ref().read_dir().unwrap();
    let mut names: Vec<String> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn by_default_the_previous_pair_is_kept() {
    let folder = scratch();
    assert!(record_in(&folder, &[]).status.success());
    assert_eq!(names(&folder), ["flamegraph.svg", "profile.pb.gz"]);
    let first = fs::read(folder.path().join("profile.pb.gz")).unwrap();
    let second = record_in(&folder, &["-q"]);
    assert_eq!((second.stdout.len(), second.stderr.len()), (0, 0));
    assert_eq!(
        names(&folder),
        ["flamegraph.svg", "flamegraph.svg.old", "profile.pb.gz", "profile.pb.gz.old"]
    );
    assert_eq!(fs::read(folder.path().join("profile.pb.gz.old")).unwrap(), first);
}

#[test]
fn the_picture_says_what_it_shows() {
    let recorded = record(&["-e", "cpu-clock", "--", &ALPHA.path(), "0.3"]);
    let svg = fs::read_to_string(recorded.folder.path().join("out.svg")).unwrap();
    let options = roxmltree::ParsingOptions { allow_dtd: true, ..Default::default() };
    let document = roxmltree::Document::parse_with_options(&svg, options).unwrap();
    let words = |id| -> String {
        let element = document.descendants().find(|node| node.attribute("id") == Some(id)).unwrap();
        element.descendants().filter(|node| node.is_text()).filter_map(|node| node.text()).collect()
    };
    let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    assert!(words("subtitle").starts_with(&format!("{} · cpu-clock at 997 Hz for ", host.trim())));
    assert!(words("legend").starts_with("userinlinedJIT or interpretedkernelinterrupt"));
    assert!(words("frames").contains("alpha_work"));
}

#[test]
fn one_output_that_fails_does_not_stop_the_others() {
    let folder = scratch();
    let output = record_in(&folder, &["--format", "folded", "-o", "/dev/full", "-o", "kept"]);
    assert_eq!(output.status.code(), Some(1));
    assert!(text(&output.stderr).contains("cannot write /dev/full: No space left"));
    assert!(fs::read_to_string(folder.path().join("kept")).unwrap().contains("alpha_work"));
}

#[test]
fn standard_output_that_cannot_be_written_is_a_failure() {
    let folder = scratch();
    assert!(record_in(&folder, &["-o", "p.pb.gz"]).status.success());
    for words in
        [&["top", "p.pb.gz"][..], &["report", "p.pb.gz"], &["completions", "bash"], &["doctor"]]
    {
        let full = fs::File::create("/dev/full").unwrap();
        let output = bpfprof(words).current_dir(&folder).stdout(full).output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{words:?}");
        assert!(text(&output.stderr).contains("No space left"), "{words:?}");
    }
}

#[test]
fn a_full_disk_leaves_the_previous_files_intact() {
    let (folder, target) = (scratch(), Running::start(&ALPHA.path(), &["600"]));
    // The file system has room for the two previous files and a profile, but not for a flame graph.
    let script = r#"mount -t tmpfs -o size=20k,mode=755 none "$1" && cd "$1" || exit
        echo before | tee flamegraph.svg > profile.pb.gz
        "$0" -q -d 300ms -p "$2"; echo "status $?"; ls -A; cat flamegraph.svg profile.pb.gz
        "$0" report new-profile.pb.gz"#;
    let mut unshare = plain("unshare");
    let shown = succeed(
        unshare
            .args(["--mount", "sh", "-c", script])
            .arg(binary())
            .arg(folder.path())
            .arg(target.pid()),
    );
    assert!(
        shown.starts_with(
            "status 1\nflamegraph.svg\nnew-profile.pb.gz\nprofile.pb.gz\nbefore\nbefore\n"
        ),
        "{shown}"
    );
    assert!(shown.contains("alpha_work"));
}

#[test]
fn in_a_shared_folder_links_and_other_users_files_are_refused() {
    let (shared, private) = (scratch(), scratch());
    fs::set_permissions(&shared, PermissionsExt::from_mode(0o1777)).unwrap();
    let victim = private.path().join("victim");
    fs::write(&victim, "precious").unwrap();
    symlink(&victim, shared.path().join("flamegraph.svg")).unwrap();
    assert_refused(&record_in(&shared, &[]), 1, &["flamegraph.svg", "is a link"]);
    fs::write(shared.path().join("theirs.svg"), "").unwrap();
    chown(shared.path().join("theirs.svg"), Some(4242), None).unwrap();
    assert_refused(&record_in(&shared, &["-o", "theirs.svg"]), 1, &["someone else's"]);
    assert_eq!(fs::read_to_string(&victim).unwrap(), "precious");

    symlink("victim", private.path().join("link.folded")).unwrap();
    assert!(record_in(&private, &["-o", "link.folded"]).status.success());
    assert!(
        fs::read_to_string(&victim).unwrap().contains("alpha_work"),
        "one's own link is followed"
    );
}

#[test]
fn a_pipe_is_written_to_and_not_replaced() {
    let folder = scratch();
    let pipe = folder.path().join("pipe.folded");
    succeed(Command::new("mkfifo").arg(&pipe));
    let path = pipe.clone();
    let reader = std::thread::spawn(move || fs::read_to_string(path).unwrap());
    assert!(record_in(&folder, &["-o", "pipe.folded"]).status.success());
    assert!(reader.join().unwrap().contains("alpha_work") && !pipe.is_file());
}

#[test]
fn the_overhead_leaves_out_the_program_that_became_bpfprof() {
    let script = "import os, sys, time\nwhile time.process_time() < 2: pass\nos.execv(sys.argv[1], sys.argv[1:])";
    let mut command = plain("python3");
    command.args(["-c", script]).arg(binary());
    let recorded = Recorder::start_with(command, &["--", &ALPHA.path(), "0.3"]).wait();
    let seconds = recorded.figure("overhead/cpu_seconds");
    assert!((0.001..2.0).contains(&seconds), "{seconds}");
}
