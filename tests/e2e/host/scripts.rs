//! What Python, Ruby and Perl have in common: waits, commands, unknown builds, and the ways to show them.

use bpfprof_tests::scripts::{Interpreter, Language, PERL, PYTHON, RUBY};
use bpfprof_tests::{Recorded, bpfprof, record, scratch, sh, succeed, within};
use serde_json::Value;

/// Each language, with what its functions' names start with, and the frame of `spin`.
const LANGUAGES: [(&Language, &str, &str); 3] = [
    (&PYTHON, "", "spin_[j]"),
    (&RUBY, "Object#", "Work.spin_[j]"),
    (&PERL, "main::", "main::spin_[j]"),
];

#[test]
fn a_wait_has_script_native_and_kernel_frames_in_one_stack() {
    for (language, prefix, _) in LANGUAGES {
        let running = language.debian().start("nap");
        let recorded = record(&["--off-cpu", "-d", "1", "-p", &running.pid()]);
        let asleep = recorded.view(&["--value", "off-cpu", "--group-by", "none"]);
        let calls =
            ["__libc_start_main", &format!("{prefix}nap_[j]"), "do_syscall_64_[k]", "[sleeping]"];
        assert!(asleep.share_under(&calls) > 0.9, "{asleep}");
    }
}

#[test]
fn nameless_code_at_a_reused_address_keeps_its_own_file_and_line() {
    for (language, prefix, _) in LANGUAGES {
        let folded = language.debian().record("templates").view(&["-U", "--lines"]);
        let (_, ending) = language.file.split_once('.').unwrap();
        let weight = |caller: &str, file: &str, line: u32| {
            let (caller, place) =
                (format!("{prefix}{caller} ("), format!("({file}.{ending}:{line})"));
            folded.weight_where(|frames| {
                let has = |text: &str| frames.iter().any(|frame| frame.contains(text));
                has(&caller) && has(&place)
            })
        };
        for (own, other, line) in [("first", "other", 1), ("other", "first", 2)] {
            let right = [weight(own, own, 1), weight(own, "same", line)];
            assert!(right.iter().all(|weight| folded.share(*weight) > 0.1), "{folded}");
            assert_eq!(weight(own, other, 1) + weight(own, "same", 3 - line), 0, "{folded}");
        }
    }
}

fn record_command(interpreter: &Interpreter, wrapper: &[&str], mode: &str) -> Recorded {
    let folder = scratch();
    let words = interpreter.words(&folder, mode);
    let words = words.iter().map(String::as_str);
    record(&Vec::from_iter(
        [&["-U", "-F", "4999", "--"], wrapper].concat().into_iter().chain(words),
    ))
}

#[test]
fn a_brief_command_has_its_names_though_it_has_exited() {
    for (language, prefix, spin) in LANGUAGES {
        let folded = record_command(&language.debian(), &[], "brief").folded;
        // The rest is the interpreter's own start.
        assert!(folded.share_under(&[&format!("{prefix}brief_[j]"), spin]) > 0.5, "{folded}");
    }
}

#[test]
fn each_of_many_short_processes_has_its_frames() {
    let wrapper = ["sh", "-ec", "for n in $(seq 20); do \"$@\"; done", "sh"];
    for (language, evaluator) in [
        (&PYTHON, "_PyEval_EvalFrameDefault"),
        (&RUBY, "rb_vm_exec"),
        (&PERL, "Perl_runops_standard"),
    ] {
        let folded =
            record_command(&language.debian(), &wrapper, "brief").folded.only(&[evaluator]);
        let with_frames =
            folded.weight_where(|frames| frames.iter().any(|frame| frame.ends_with("_[j]")));
        assert!(folded.share(with_frames) > 0.8, "{folded}");
    }
}

#[test]
fn an_unknown_or_odd_build_gets_native_frames_and_a_warning_with_its_version() {
    let folder = scratch();
    // Each copy claims another version. The odd ones claim a version whose layout is known and differs.
    let copy = r#"overwrite() {
            cp $1 $2; address=0x$(nm -D $1 | sed -n "s/ . $3\$//p")
            readelf -lW $1 | grep LOAD | while read _ offset start _ size _; do
                [ $((address < start || address >= start + size)) = 1 ] ||
                    printf "$4" | dd of=$2 conv=notrunc bs=1 status=none seek=$((address - start + offset + $5))
            done
        }
        overwrite /usr/bin/python3.11 python Py_Version '\143' 2
        overwrite /usr/bin/python3.11 odd-python Py_Version '\014' 2
        overwrite /usr/bin/perl perl PL_version '\143' 0
        for version in 9.9.9 3.2.2; do
            mkdir $version; overwrite /usr/lib/*/libruby-3.1.so.3.1 $version/libruby-3.1.so.3.1 ruby_version $version 0
            printf '#!/bin/sh\nLD_LIBRARY_PATH=%s exec /usr/bin/ruby3.1 "$@"' $PWD/$version > ruby-$version
            chmod +x ruby-$version
        done"#;
    sh(&folder, copy, &[]);
    for (language, program, label) in [
        (&PYTHON, "python", "Python 3.99."),
        (&PYTHON, "odd-python", "Python 3.12."),
        (&PERL, "perl", "Perl 5.99."),
        (&RUBY, "ruby-9.9.9", "Ruby 9.9.9"),
        (&RUBY, "ruby-3.2.2", "Ruby 3.2.2"),
    ] {
        let recorded = language.at(within(&folder, program)).record("chain");
        let warning = recorded.warning("runtime-unsupported");
        assert!(warning.is_some_and(|text| text.starts_with(label)), "{}", recorded.messages);
        assert!(!recorded.folded.text.contains("_[j]"), "{}", recorded.folded);
        recorded.assert_complete(0.99);
    }
}

#[test]
fn frames_and_hide_choose_what_is_shown_and_keep_every_sample() {
    let recorded = PYTHON.debian().record("callback");
    let view = |options: &[&str]| {
        let folded = recorded.view(&[&["-U", "--group-by", "none"], options].concat());
        assert_eq!(folded.total(), recorded.view(&["-U"]).total());
        folded
    };
    let calls = ["<module>_[j]", "callback_[j]", "callback.<locals>.key_[j]", "spin_[j]"];
    view(&[]).assert_mostly(0.98, &[&["_PyEval_EvalFrameDefault"], &calls[..]].concat());
    assert_eq!(view(&["--frames", "all"]).along(&calls), 0);
    let script = view(&["--frames", "script"]);
    assert!(script.share(script.weight_where(|frames| frames == calls)) > 0.98, "{script}");
    let hidden = view(&["--hide", "key", "--hide", r"^<module>_\[j\]$"]);
    hidden.assert_mostly(0.98, &["_PyEval_EvalFrameDefault", "callback_[j]", "spin_[j]"]);
}

#[test]
fn annotate_shows_a_script_function_by_line() {
    let (folder, recorded) = (scratch(), PYTHON.debian().record("lines"));
    std::fs::write(folder.path().join(PYTHON.file), PYTHON.source).unwrap();
    let annotate = |function| {
        succeed(
            bpfprof(&["annotate", &recorded.profile(), function, "--source-dir"])
                .arg(folder.path()),
        )
    };
    let listing = annotate("lines");
    for (mark, share) in [("light", 15.0..35.0), ("heavy", 65.0..85.0)] {
        let row = listing.lines().find(|row| row.ends_with(&format!("pass  # {mark}"))).unwrap();
        let cells = Vec::from_iter(row.split_whitespace());
        assert!(share.contains(&cells[0].trim_end_matches('%').parse().unwrap()), "{listing}");
        assert_eq!(cells[1], PYTHON.line_of(mark).to_string());
    }
    assert!(annotate("<module>").contains("# top  -> lines"));
}

#[test]
fn diff_names_the_script_function_that_was_slowed() {
    // With only two functions, a rise in one cannot be told from a fall in the other.
    let script = "import sys\ndef steady(): return sum(range(100000))\ndef also(): return sum(range(100000))\ndef last(): return sum(range(100000))\ndef slowed(): return sum(range(int(sys.argv[1])))\nfor _ in range(600): steady(); also(); last(); slowed()";
    let [before, after] =
        ["100000", "200000"].map(|size| record(&["--", "/usr/bin/python3.11", "-c", script, size]));
    let mut diff = bpfprof(&["diff", &before.profile(), &after.profile()]);
    let summary = succeed(diff.args(["--frames", "script", "--summary", "-"]));
    let first = &serde_json::from_str::<Value>(&summary).unwrap()["functions"][0];
    assert!(first["name"] == "slowed_[j]" && first["significant"] == true, "{summary}");
}
