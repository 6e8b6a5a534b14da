//! Files that the real perf has recorded, held against `perf report`.

use std::collections::BTreeMap;

use bpfprof_tests::programs::{FRAMES, MIX, UDP};
use bpfprof_tests::recording::binary;
use bpfprof_tests::{Folded, assert_refused, bpfprof, scratch, sh};
use serde_json::Value;
use tempfile::TempDir;

/// A folder that is also the home of perf's cache of builds.
struct Home(TempDir);

impl Home {
    fn new() -> Self {
        Self(scratch())
    }

    /// In the script, `$0` is bpfprof and `$1` the program, and `record` runs `perf record`.
    #[track_caller]
    fn run(&self, script: &str, program: &str) -> String {
        let prelude = "export HOME=$PWD; record() { perf record -q --no-bpf-event -e cpu-clock -F 999 -o perf.data \"$@\"; }";
        sh(&self.0, &format!("{prelude}; {script}"), &[binary().to_str().unwrap(), program])
    }

    /// Returns the stacks and the summary that `report` gives with these words.
    #[track_caller]
    fn report(&self, words: &str) -> (Folded, Value) {
        let text = self.run(&format!("$0 report {words} -o - --summary summary"), "");
        (Folded { text }, serde_json::from_str(&self.run("cat summary", "")).unwrap())
    }

    /// Asserts that each function of the program `file` has as many samples of its own as `perf report` gives it, and
    /// that the totals are equal.
    #[track_caller]
    fn assert_same_as_perf(&self, file: &str) {
        let table = self
            .run("perf report -i perf.data --stdio -q --no-inline --no-children -g none -F sample,dso,sym", "");
        let rows = table.lines().map(|line| Vec::from_iter(line.split_whitespace()));
        let rows = Vec::from_iter(rows.filter(|row| row.len() >= 4));
        let count = |row: &Vec<&str>| row[0].parse::<u64>().unwrap();
        let own = rows.iter().filter(|row| {
            row[1] == file && !row[3].starts_with("0x") && !row[3].contains(['@', '.'])
        });
        let theirs = BTreeMap::from_iter(own.map(|row| (row[3], count(row))));
        let (folded, _) = self.report("perf.data --no-inline --interrupts inline");
        let ours = theirs
            .keys()
            .map(|name| (*name, folded.weight_where(|frames| frames.last() == Some(name))));
        assert!(theirs.values().sum::<u64>() >= 50, "{table}");
        assert_eq!(BTreeMap::from_iter(ours), theirs, "{folded}");
        assert_eq!(folded.total(), rows.iter().map(count).sum::<u64>());
    }
}

fn codes(summary: &Value) -> Vec<&str> {
    summary["warnings"]
        .as_array()
        .unwrap()
        .iter()
        .map(|warning| warning["code"].as_str().unwrap())
        .collect()
}

#[test]
fn every_way_of_recording_gives_the_counts_of_perf_report() {
    let home = Home::new();
    for options in [
        "-g",
        "--call-graph dwarf",
        "-z --call-graph dwarf",
        "-g --buildid-mmap",
        "-g --no-buildid",
        "-g --all-user",
    ] {
        home.run(&format!("record -N {options} $1 0.3 1"), &MIX.path());
        home.assert_same_as_perf("mix");
        let (folded, summary) = home.report("perf.data -U");
        assert!(folded.share(folded.along(&["main", "query"])) > 0.2, "{options}\n{folded}");
        assert!(summary["complete_stacks"].as_f64().unwrap() > 0.97, "{options}: {summary}");
    }
    home.run("record -N $1 0.3 1", &MIX.path());
    home.assert_same_as_perf("mix");
    let (folded, summary) = home.report("perf.data --interrupts hide --group-by none");
    assert_eq!(folded.under(&["[truncated]"]), folded.total(), "{folded}");
    assert!(!folded.text.contains("[truncated];[truncated]"), "{folded}");
    assert!(summary["warnings"].to_string().contains("--call-graph dwarf"), "{summary}");
}

#[test]
fn a_dwarf_recording_of_code_without_frame_pointers_has_complete_stacks() {
    let home = Home::new();
    home.run("head -c 30000000 /dev/urandom > noise; record -N --call-graph dwarf,32768 sh -c 'gzip < noise > /dev/null; ls -R /usr/share > /dev/null'", "");
    let (folded, summary) = home.report("perf.data");
    assert!(summary["complete_stacks"].as_f64().unwrap() > 0.98, "{summary}\n{folded}");
    assert!(
        folded.under(&["gzip", "__libc_start_main", "[gzip]"]) > 100
            && folded.under(&["ls", "__libc_start_main"]) > 0,
        "{folded}"
    );

    // These functions are so short that many samples are in an epilogue, whose slots perf has not copied.
    home.run("gcc -O2 -fno-inline -o short -x c - <<END
        long leaf(long n) { return n * 3; }
        long saves(long a, long b) { return leaf(a) * leaf(b) + a + b; }
        int main(void) { volatile long sum = 0; for (long n = 0; n < 100000000; n++) sum += saves(n, sum); }
END
        record -N --all-user --call-graph dwarf ./short", "");
    let saves = home.report("perf.data").0.only(&["saves"]);
    saves.assert_mostly(1.0, &["main", "saves"]);
}

#[test]
fn interrupts_stand_apart() {
    let home = Home::new();
    home.run("record -N -g $1 0.5", &UDP.path());
    let (folded, _) = home.report("perf.data");
    assert!(folded.share_under(&["[softirq]", "NET_RX", "net_rx_action_[k]"]) > 0.05, "{folded}");
    assert_eq!(folded.under(&["udp", "net_rx_action_[k]"]), 0, "{folded}");
}

#[test]
fn a_running_process_a_pipe_and_a_second_event_are_read() {
    let (home, program) = (Home::new(), MIX.path());
    let running = bpfprof_tests::Running::start("sh", &["-c", "echo; exec $0 60 1", &program]);
    home.run("sleep 0.1; record -N --call-graph dwarf -p $1 -- sleep 0.4", &running.pid());
    drop(running);
    home.assert_same_as_perf("mix");
    let folded = home.report("perf.data").0;
    assert_eq!(home.run("cat perf.data | $0 report - -o -", ""), folded.text);
    let piped =
        Folded { text: home.run("record -N -g -o - $1 0.3 1 | $0 report - -o -", &program) };
    for folded in [folded, piped] {
        assert!(folded.share_under(&["mix", "main", "query"]) > 0.2, "{folded}");
    }

    home.run("record -N -g -e page-faults/period=1/ $1 0.1 1", &program);
    let [(_, first), (faults, second)] =
        ["perf.data", "perf.data --value page-faults"].map(|words| home.report(words));
    assert_eq!([&first["event"], &second["event"]], ["cpu-clock", "page-faults"]);
    assert!(codes(&first).contains(&"other-events") && faults.total() > 20, "{first}");
}

#[test]
fn another_build_never_lends_its_names_and_perfs_cache_has_the_right_one() {
    let home = Home::new();
    home.run(
        "cp $1 program; record --call-graph dwarf ./program 0.3 1; mv .debug archive",
        &MIX.path(),
    );
    home.run("rm program; cp $1 program", &FRAMES.path());
    let (folded, summary) = home.report("perf.data -U");
    assert!(
        folded.share(folded.weight_where(|frames| frames.last() == Some(&"[program]"))) > 0.9,
        "{folded}"
    );
    assert!(codes(&summary).contains(&"build-not-found"), "{summary}");
    let found = home.report("perf.data -U --debug-dir archive").0;
    assert!(found.share_under(&["program", "_start", "main", "query"]) > 0.2, "{found}");
    assert!(home.run("$0 annotate perf.data query --debug-dir archive", "").contains("%r"));
    home.run("mv archive .debug", "");
    assert_eq!(home.report("perf.data -U").0.text, found.text);

    // Without build ids, a file is trusted only while it is the same one.
    home.run("rm program; cp $1 program; record --no-buildid -g ./program 0.1 1; sleep 0.1; touch program", &MIX.path());
    assert!(codes(&home.report("perf.data").1).contains(&"build-not-found"));
}

#[test]
fn jit_code_has_the_names_of_its_perf_map() {
    let home = Home::new();
    let script = "record -N -g node --perf-basic-prof --no-turbo-inlining -e '
        function busy(x) { for (let n = 0; n < 1e6; n++) x = (x * 31 + n) | 0; return x }
        for (let end = Date.now() + 500, x = 1; Date.now() < end; ) x = busy(x); console.log(process.pid)' > pid
        mkdir maps; mv /tmp/perf-$(cat pid).map maps";
    home.run(script, "");
    let [without, with] =
        ["perf.data", "perf.data --debug-dir maps"].map(|words| home.report(words).0);
    assert!(with.share_under(&["node", "busy_[j]"]) > 0.5, "{with}");
    assert_eq!((without.under(&["busy_[j]"]), without.total()), (0, with.total()));
}

#[test]
fn diff_finds_the_function_that_got_slower() {
    let home = Home::new();
    home.run(
        "record -N -F 9999 -g -o before $1 0.6 1; record -N -F 9999 -g -o after $1 0.6 2",
        &MIX.path(),
    );
    let summary: Value =
        serde_json::from_str(&home.run("$0 diff before after -o table.txt --summary -", ""))
            .unwrap();
    let first = &summary["functions"][0];
    assert!(first["name"] == "parse" && first["significant"] == true, "{summary}");
}

#[test]
fn a_damaged_file_is_refused_or_read_and_never_crashes_the_reader() {
    let home = Home::new();
    home.run("record -N --all-user --call-graph dwarf,256 $1 0.05 1", &MIX.path());
    let whole = std::fs::read(home.0.path().join("perf.data")).unwrap();
    let report = |bytes: &[u8]| {
        std::fs::write(home.0.path().join("damaged"), bytes).unwrap();
        bpfprof(&["report", "damaged", "-o", "out.html"]).current_dir(&home.0).output().unwrap()
    };
    assert_refused(&report(&whole[..whole.len() / 2]), 1, &["damaged or cut short"]);
    assert_refused(
        &report(&[&whole[..48], &[0; 8], &whole[56..]].concat()),
        1,
        &["has not finished"],
    );
    let mut state = 1u64;
    for round in 0..40 {
        let mut bytes = whole.clone();
        for _ in 0..=round {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            let word = (state >> 33) as usize % (bytes.len() / 8 - 1) + 1;
            bytes[8 * word..][..8]
                .copy_from_slice(&[u64::MAX, 1 << 62, state, 0][round % 4].to_le_bytes());
        }
        let output = report(&bytes);
        if !output.status.success() {
            assert_refused(&output, 1, &["cannot read damaged: it "]);
        }
    }
}
