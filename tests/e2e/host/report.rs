use std::fs;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::process::Command;

use bpfprof_tests::programs::{ALPHA, BETA, Go, SHARES, UDP};
use bpfprof_tests::recording::{binary, plain};
use bpfprof_tests::{Folded, assert_refused, bpfprof, record, scratch, sh, succeed, within};

#[test]
fn report_draws_what_the_recording_drew_without_root() {
    for view in [
        &[][..],
        &["--split"],
        &["-K", "--group-by", "cpu,pid,thread"],
        &["--interrupts", "inline"],
    ] {
        let recorded = record(&[view, &["--", &UDP.path(), "0.3"]].concat());
        let copy = recorded.folder.path().join("bpfprof");
        succeed(Command::new("cp").arg(binary()).arg(&copy));
        chown(recorded.profile(), Some(65534), None).unwrap();
        for (format, file) in [("folded", "out.folded"), ("svg", "out.svg")] {
            let mut report = plain(&copy);
            report
                .uid(65534)
                .gid(65534)
                .args(["report", &recorded.profile(), "--format", format])
                .args(view);
            assert_eq!(
                succeed(&mut report),
                fs::read_to_string(recorded.folder.path().join(file)).unwrap()
            );
        }
    }
}

#[test]
fn a_view_does_not_narrow_the_stored_profile() {
    let recorded = record(&["-U", "--", &UDP.path(), "0.3"]);
    assert!(
        !recorded.folded.text.contains("_[k]")
            && recorded.view(&[]).under(&["net_rx_action_[k]"]) > 0
    );
}

#[test]
fn go_tool_pprof_opens_the_stored_profile() {
    let recorded = record(&["--", &SHARES.path(), "0.6"]);
    let pprof = |option| {
        let mut go = Go::Old.command();
        succeed(go.args(["tool", "pprof", "-sample_index=samples", option, &recorded.profile()]))
    };
    let top = pprof("-top");
    let parse: Vec<&str> =
        top.lines().find(|line| line.ends_with(" parse")).unwrap().split_whitespace().collect();
    let inline = recorded.view(&["--interrupts", "inline"]);
    assert_eq!(parse[3], inline.under(&["parse"]).to_string(), "{top}");
    let rewritten = recorded.folder.path().join("rewritten.pb.gz");
    succeed(
        Go::Old
            .command()
            .args(["tool", "pprof", "-proto", "-output"])
            .arg(&rewritten)
            .arg(recorded.profile()),
    );
    assert_eq!(succeed(bpfprof(&["report", "-o", "-"]).arg(rewritten)), recorded.folded.text);
    assert!(pprof("-tags").contains("process"));
    assert!(!pprof("-raw").contains("0xffff"), "kernel addresses are relative");
}

#[test]
fn a_damaged_or_foreign_file_gets_a_clear_error() {
    let (recorded, folder) = (record(&["--", &SHARES.path(), "0.1"]), scratch());
    let whole = fs::read(recorded.profile()).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 0x10;
    for (name, bytes, cause) in [
        ("cut", &whole[..whole.len() / 2], "damaged or cut short"),
        ("flipped", &flipped, "damaged"),
        ("program", &fs::read(SHARES.path()).unwrap(), "not a pprof profile"),
    ] {
        let path = folder.path().join(name);
        fs::write(&path, bytes).unwrap();
        assert_refused(&bpfprof(&["report"]).arg(path).output().unwrap(), 1, &[name, cause]);
    }
    assert_refused(&bpfprof(&["report", "/no/such"]).output().unwrap(), 1, &["No such file"]);
    let profile = recorded.profile();
    assert_refused(
        &bpfprof(&["report", &profile, "-o", &profile]).output().unwrap(),
        2,
        &["both an input and an output"],
    );
}

#[test]
fn report_narrows_by_target_pattern_and_time_and_stores_what_it_keeps() {
    let script = format!("{} 0.6; {} 0.6", ALPHA.path(), BETA.path());
    let recorded =
        record(&["--focus", "alpha_w", "--interrupts", "inline", "--", "sh", "-c", &script]);
    assert_eq!(recorded.folded.share_under(&["alpha_work"]), 1.0);
    let view = |options: &[&str]| recorded.view(&[options, &["--interrupts", "inline"]].concat());
    let whole = view(&[]);
    assert_eq!(view(&["--name", "beta"]).text, whole.only(&["beta"]).text);
    assert_eq!(
        view(&["--ignore", "^alpha_work$"]).total(),
        whole.total() - whole.under(&["alpha_work"])
    );
    let (early, late) = (view(&["--to", "300ms"]), view(&["--from", "0.3"]));
    assert!(
        early.under(&["beta"]) == 0
            && early.total() > 0
            && early.total() + late.total() == whole.total()
    );
    assert_eq!(
        view(&["--reverse"]).under(&["beta_work", "main", "beta"]),
        whole.under(&["beta_work"])
    );

    let (profile, kept) = (recorded.profile(), within(&recorded.folder, "kept.pb.gz"));
    succeed(&mut bpfprof(&["report", &profile, "--name", "beta", "-o", &kept]));
    assert!(!sh("/", "zcat $0", &[&kept]).contains("alpha_work"));
    let merged = Folded {
        text: succeed(&mut bpfprof(&[
            "report",
            &profile,
            &kept,
            "--interrupts",
            "inline",
            "-o",
            "-",
        ])),
    };
    assert_eq!(merged.total(), whole.total() + whole.under(&["beta"]));
    assert_refused(
        &bpfprof(&["report", &profile, "--container", "web"]).output().unwrap(),
        1,
        &["no stored container"],
    );
    assert_refused(
        &bpfprof(&["report", &profile, "--from", "2", "--to", "1"]).output().unwrap(),
        2,
        &["--from"],
    );
}
