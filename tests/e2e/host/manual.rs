//! Runs the commands that the README, the tour and the recipes show, in their order, on programs of our own.

use std::path::Path;

use bpfprof_tests::container::{Bundle, Runtime};
use bpfprof_tests::programs::{ALPHA, SHARES, source};
use bpfprof_tests::recording::{binary, plain};
use bpfprof_tests::terminal::Terminal;
use bpfprof_tests::{Running, random_id, scratch, sh, text};

/// A command, and the lines that the page shows as its output.
type Example<'a> = (&'a str, Vec<&'a str>);

/// The commands that build and install are tried by CI itself, and by `packages`.
fn examples(page: &str) -> Vec<Example<'_>> {
    let mut found = Vec::<Example>::new();
    for block in page.split("```").skip(1).step_by(2) {
        let (language, lines) = block.split_once('\n').unwrap();
        for line in lines.lines() {
            match (language, line.strip_prefix("$ ")) {
                ("sh", _) => found.push((line.split(" #").next().unwrap(), Vec::new())),
                ("console", Some(command)) => found.push((command, Vec::new())),
                ("console", None) => found.last_mut().unwrap().1.push(line),
                _ => {}
            }
        }
    }
    found.retain(|(command, _)| {
        !command.starts_with("cargo xtask") && !command.starts_with("sudo install")
    });
    found
}

/// Returns the command's words, with our own target and a short time in the place of the page's.
fn adapted(command: &str, pid: &str, runtime_root: &str) -> Vec<String> {
    let given = Vec::from_iter(command.trim_start_matches("sudo ").split_whitespace());
    let mut words = Vec::new();
    for (before, word) in std::iter::once(&"").chain(&given).zip(&given) {
        words.extend(match (*before, *word) {
            ("", "bpfprof") => vec![binary().to_str().unwrap()],
            ("-d" | "--duration", _) => vec!["0.5"],
            ("-p", _) => vec![pid],
            ("--from", _) => vec!["0s"],
            ("--container", _) => vec![*word, "--runtime-root", runtime_root],
            // These would run until they are stopped.
            (_, "agent") | ("--keep-last", _) => vec![*word, "-d", "1"],
            _ => vec![*word],
        });
    }
    words.into_iter().map(String::from).collect()
}

fn assert_commands_work(page: &str, least: usize) {
    let page = std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(page))
        .unwrap();
    let (examples, folder, runtime) = (examples(&page), scratch(), Runtime::default());
    assert!(examples.len() >= least, "{examples:?}");
    let service =
        Running::start("/usr/bin/python3", &[source("managed/service.py").to_str().unwrap()]);
    let _container = page
        .contains("--container")
        .then(|| runtime.run("web", Bundle::new(ALPHA, "600", &random_id()[..12])));
    let script = r#"printf '#!/bin/sh\nexec %s 0.2\n' $0 > server; chmod +x server
        mkdir old new; cp server old/benchmark; cp server new/benchmark
        [ $1 = false ] || perf record -q -g -e cpu-clock --no-bpf-event -N -o perf.data ./server"#;
    sh(&folder, script, &[&SHARES.path(), &page.contains("perf.data").to_string()]);

    let squeezed = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ");
    for (shown, output_lines) in examples {
        let words = adapted(shown, &service.pid(), runtime.root());
        let mut command = plain(&words[0]);
        command.args(&words[1..]).current_dir(&folder);
        if words[1] == "top" {
            Terminal::start(&mut command).expect(&["function", "%"]);
            continue;
        }
        let output = command.output().unwrap();
        let said = text(&[output.stdout, output.stderr].concat());
        assert!(
            output.status.success() && (shown.contains(" -o ") || !said.is_empty()),
            "{shown}\n{said}"
        );
        for pair in words.windows(2).filter(|pair| pair[0] == "-o") {
            assert!(folder.path().join(&pair[1]).metadata().unwrap().len() > 0, "{shown}");
        }
        // The figures differ from run to run, but a table has the heading that the page shows.
        let is_heading = |line: &&&str| {
            line.contains("  ")
                && line.split_whitespace().all(|word| {
                    word == "p99" || word.bytes().all(|letter| letter.is_ascii_lowercase())
                })
        };
        for heading in output_lines.iter().filter(is_heading) {
            assert!(
                said.lines().any(|line| squeezed(line) == squeezed(heading)),
                "{shown}\n{heading}\n{said}"
            );
        }
    }
}

#[test]
fn the_readmes_commands_work() {
    assert_commands_work("README.md", 5);
}

#[test]
fn the_tours_commands_work() {
    assert_commands_work("docs/tour.md", 12);
}

#[test]
fn the_recipes_commands_work() {
    assert_commands_work("docs/recipes.md", 12);
}
