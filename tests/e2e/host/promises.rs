//! What the first release stored still opens, and what it accepted still works. `tests/format-1` has
//! its files.

use std::path::{Path, PathBuf};

use bpfprof_tests::agent::Agent;
use bpfprof_tests::container::Runtime;
use bpfprof_tests::programs::{ALPHA, BETA};
use bpfprof_tests::pyroscope::{Limits, Server};
use bpfprof_tests::recording::{binary, plain};
use bpfprof_tests::{Running, bpfprof, scratch, sh, succeed, text, wait_until, within};
use serde_json::Value;
use tempfile::TempDir;

const EVERY_DETAIL: [&str; 5] =
    ["--lines", "--group-by", "container,process,pid,thread,cpu", "--interrupts", "inline"];

fn pinned(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("format-1").join(name)
}

fn read(name: &str) -> String {
    std::fs::read_to_string(pinned(name)).unwrap()
}

fn copy_of_pinned() -> TempDir {
    let folder = scratch();
    sh(&folder, "cp -r $0/. .", &[pinned("").to_str().unwrap()]);
    folder
}

/// Asserts that `now` has all that `then` had. Keys may be added, and messages for people may be
/// reworded.
#[track_caller]
fn assert_has_all_of(now: &Value, then: &Value, path: &str) {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            for (key, value) in then {
                let kept = now.get(key).unwrap_or_else(|| panic!("{path}/{key} is gone"));
                if key != "message" {
                    assert_has_all_of(kept, value, &format!("{path}/{key}"));
                }
            }
        }
        (Value::Array(now), Value::Array(then)) => {
            assert_eq!(now.len(), then.len(), "{path}");
            now.iter().zip(then).for_each(|(now, then)| assert_has_all_of(now, then, path));
        }
        // The last digits of a logarithm differ between C libraries.
        (Value::Number(now), Value::Number(then)) if now.is_f64() && then.is_f64() => {
            let [now, then] = [now, then].map(|number| number.as_f64().unwrap());
            assert!((now - then).abs() <= then.abs() * 1e-9, "{path}: {now}, not {then}");
        }
        _ => assert_eq!(now, then, "{path}"),
    }
}

#[track_caller]
fn assert_same_json(words: &[&str], expected: &str) {
    let json = succeed(bpfprof(words).args(["--summary", "-"]).current_dir(pinned("")));
    let [now, then] =
        [json, read(expected)].map(|text| serde_json::from_str::<Value>(&text).unwrap());
    assert_has_all_of(&now, &then, expected);
}

#[test]
fn each_profile_has_the_stacks_and_the_summary_that_it_had_also_once_it_is_stored_again() {
    let folder = scratch();
    for file in ["plain.pb.gz", "slower.pb.gz", "off-cpu.pb.gz", "jit.pb.gz", "agent"] {
        let (name, again) = (file.trim_end_matches(".pb.gz"), within(&folder, "again.pb.gz"));
        succeed(bpfprof(&["report", file, "-o", &again]).current_dir(pinned("")));
        for profile in [file, &again] {
            let folded = succeed(
                bpfprof(&["report", profile, "-o", "-"]).args(EVERY_DETAIL).current_dir(pinned("")),
            );
            assert_eq!(folded, read(&format!("{name}.folded")), "{file}");
            assert_same_json(&["report", profile], &format!("{name}.json"));
        }
    }
}

#[test]
fn time_off_the_cpu_kept_code_and_a_comparison_come_out_as_they_did() {
    let run = |words: &[&str]| succeed(bpfprof(words).current_dir(pinned("")));
    assert_eq!(
        run(&["report", "off-cpu.pb.gz", "--value", "wall", "-o", "-"]),
        read("off-cpu-wall.folded")
    );
    let listing = run(&["annotate", "jit.pb.gz", "first"]);
    assert!(listing.contains("push %rbp") && listing.contains("cmp $0x1869f,%rax"), "{listing}");
    assert_same_json(&["diff", "plain.pb.gz", "slower.pb.gz", "--no-inline"], "diff.json");
}

#[test]
fn an_agent_takes_over_the_folder_and_sends_the_spool() {
    let server = Server::with_limits(Limits { age: std::time::Duration::MAX, ..Limits::default() });
    let (folder, mut command) = (copy_of_pinned(), bpfprof(&[]));
    let count = |ending: &str| {
        sh(&folder, "find agent -name \"*$0\" | wc -l", &[ending]).trim().parse::<usize>().unwrap()
    };
    let (spooled, kept) = (count(".push"), count(".pb.gz"));
    // A spool is found by its server's address, so the mock server acts as a proxy for the original
    // address.
    command.env("http_proxy", &server.url).current_dir(&folder);
    let options = "--name no-such-name --interval 1h --output-dir agent --max-age 3650d --push http://pyroscope.example:4040 --tenant team";
    let agent = Agent::start(command, &Vec::from_iter(options.split(' ')));
    wait_until("the spool has been sent", || {
        agent.metric("bpfprof_pushed_intervals_total") == spooled as f64
    });
    agent.stop();
    assert_eq!((spooled, count(".push"), count(".pb.gz")), (3, 0, kept + 1));
    let mut taken = server.taken_series();
    taken.retain(|series| series.labels["service_name"] == "web");
    assert_eq!(taken.len(), spooled);
    for series in taken {
        assert!(series.labels["env"] == "test" && series.folded().under(&["main"]) > 0);
    }
}

/// Returns the expected exit status and the command line from each line of the pinned list.
fn commands() -> Vec<(i32, String)> {
    let command = |line: &str| {
        line.split_once(' ').map(|(status, words)| (status.parse().unwrap(), words.to_owned()))
    };
    read("commands.txt").lines().map(|line| command(line).unwrap()).collect()
}

#[test]
fn the_commands_use_every_option() {
    for line in read("options.txt").lines() {
        let (subcommand, options) = line.split_once(' ').unwrap();
        let own = commands()
            .into_iter()
            .filter(|(status, words)| *status != 2 && words.starts_with(subcommand));
        let used = String::from_iter(own.map(|(_, words)| words + " "));
        for option in options.split(' ').filter(|option| !["-h", "--help"].contains(option)) {
            assert!(used.contains(&format!(" {option} ")), "{subcommand} {option}");
        }
    }
}

#[test]
fn each_command_exits_as_it_did() {
    let (folder, runtime, server) = (copy_of_pinned(), Runtime::default(), Server::start());
    let (target, container) =
        (Running::start(&ALPHA.path(), &["600"]), runtime.run_like_docker(BETA));
    sh(&folder, "echo word > secret", &[]);
    for (status, words) in commands() {
        let mut shell = plain("sh");
        shell.args(["-c", &format!("exec \"$0\" {words}")]).arg(binary()).current_dir(&folder);
        shell.envs([
            ("PID", &*target.pid()),
            ("CONTAINER", &container.id),
            ("RUNTIME_ROOT", runtime.root()),
        ]);
        let output = shell.envs([("SERVER", &*server.url), ("BROWSER", "true")]).output().unwrap();
        assert_eq!(output.status.code(), Some(status), "{words}\n{}", text(&output.stderr));
    }
}
