use bpfprof_tests::managed::Managed;
use bpfprof_tests::programs::{INLINED, Program};
use bpfprof_tests::{Recorded, assert_refused, bpfprof, record, scratch, sh, succeed, within};

use super::runtimes::record_running;

const DIRECT: Program = Program::new("counter", "counter.c", "-g");
const INDIRECT: Program = Program::new("counter-indirect", "counter.c", "-g -DINDIRECT");

fn listing(recorded: &Recorded, options: &[&str]) -> String {
    let text = succeed(bpfprof(&["annotate", &recorded.profile()]).args(options));
    println!("{text}");
    text
}

/// Returns the largest share of samples between a backward jump and its target, in the hottest part
/// of a listing.
fn share_in_a_loop(listing: &str) -> f64 {
    let lines = listing.lines().skip_while(|line| !line.contains("address  instruction")).skip(1);
    let row = |line: &str| {
        let (shares, rest): (Vec<_>, Vec<_>) =
            line.split_whitespace().take(4).partition(|word| word.ends_with('%'));
        let own = shares
            .first()
            .and_then(|share| share.trim_matches(['%', '>']).parse().ok())
            .unwrap_or(0.0);
        let hex = |text: &str| u64::from_str_radix(text.trim_start_matches("0x"), 16).ok();
        let jump =
            rest.get(2).filter(|_| rest[1].starts_with(['j', 'b'])).and_then(|word| hex(word));
        Some((hex(rest.first()?)?, own / 100.0, jump))
    };
    let rows: Vec<(u64, f64, Option<u64>)> =
        lines.take_while(|line| !line.is_empty()).filter_map(row).collect();
    let between = |start, end| {
        rows.iter().filter(|row| (start..=end).contains(&row.0)).map(|row| row.1).sum()
    };
    rows.iter().filter_map(|(at, _, jump)| Some(between((*jump)?, *at))).fold(0.0, f64::max)
}

fn has_line(listing: &str, words: &[&str]) -> bool {
    listing.lines().any(|line| words.iter().all(|word| line.contains(word)))
}

#[test]
fn a_c_loop_has_its_samples_its_source_and_the_blame_for_skid() {
    let [before, after] = [DIRECT, INDIRECT]
        .map(|program| record(&["-e", "cpu-clock", "--", &program.path(), "0.5"]));
    let text = listing(&before, &["count"]);
    assert!(share_in_a_loop(&text) >= 0.9 && text.contains("has skid"));
    assert!(has_line(
        &text,
        &["counter.c:9", "__atomic_fetch_add", "[bump inlined at counter.c:14]"]
    ));
    assert!(has_line(&text, &["<rest> (direct)"]));
    assert!(cfg!(target_arch = "aarch64") || has_line(&text, &["lock add", "likely cost"]));
    assert!(listing(&record(&["--", &INLINED.path(), "0.2"]), &["mix"]).contains("only inlined"));
    let both = listing(&after, &["count", "--diff", &before.profile()]);
    assert!(
        has_line(&both, &["~", "(direct)", "(indirect)"]) || has_line(&both, &["+ ", "(indirect)"])
    );
    assert!(both.lines().any(|line| line.starts_with(' ') && line.matches("% ").count() >= 2));
}

#[test]
fn another_build_is_refused_and_the_right_one_is_found_by_its_id() {
    let folder = scratch();
    sh(&folder, "cp $0 app; mkdir builds; cp $0 builds/any-name", &[&DIRECT.path()]);
    let recorded = record(&["--", &within(&folder, "app"), "0.2"]);
    sh(&folder, "cp $0 app", &[&INDIRECT.path()]);
    let refusal = |name| bpfprof(&["annotate", &recorded.profile(), name]).output().unwrap();
    assert_refused(&refusal("count"), 1, &["another build", "--debug-dir"]);
    assert_refused(&refusal("start"), 1, &["matches", "_start\n", "__libc_start_main"]);
    assert!(
        listing(&recorded, &["count", "--debug-dir", &within(&folder, "builds")])
            .contains("(direct)")
    );
}

#[test]
fn a_dotnet_loop_has_its_samples_and_both_kinds_of_call_by_dump_or_kept_code() {
    let running =
        Managed::dotnet("DOTNET_PerfMapEnabled=1 DOTNET_PerfMapStubGranularity=2", 600).start();
    let plain = record(&["-d", "1", "-F", "499", "--unwind", "fp", "-p", &running.pid()]);
    assert_eq!(plain.summary["attached"].as_array().unwrap().len(), 0);
    assert_refused(
        &bpfprof(&["annotate", &plain.profile(), "Busy::Hot"]).output().unwrap(),
        1,
        &["--keep-code"],
    );
    let by_dump = listing(
        &plain,
        &["Busy::Hot", "--debug-dir", &format!("/proc/{}/root/tmp", running.pid())],
    );
    drop(running);
    let kept = record_running(&Managed::dotnet("", 600), &["--keep-code"]);
    for text in [by_dump, listing(&kept, &["Busy.Hot"])] {
        assert!(
            share_in_a_loop(&text) >= 0.9
                && text.contains("(direct)")
                && text.contains("(indirect)")
        );
    }
    assert!(has_line(&listing(&kept, &["Busy.Caller"]), &["direct)", "Busy.Hot"]));
}
