//! Replays every saved snapshot.

use std::collections::BTreeSet;
use std::fs;

use bpfprof_snapshots::{ExpectedStack, Snapshot, leaks, replay, saved_folder};

/// Snapshots are committed, so each has to stay small.
const MAX_STORED_BYTES: usize = 128 << 10;

/// Returns the name, the snapshot and the expected stack of each case.
fn cases() -> Vec<(String, Snapshot, ExpectedStack)> {
    let files = fs::read_dir(saved_folder()).unwrap();
    // Either file of a pair makes a case, so that one without the other fails.
    let paths =
        BTreeSet::from_iter(files.map(|file| file.unwrap().path().with_extension("snapshot")));
    assert!(!paths.is_empty());
    let load = |path: std::path::PathBuf| {
        let name = path.file_stem().unwrap().to_string_lossy().into_owned();
        let read = |ending| {
            fs::read(path.with_extension(ending))
                .unwrap_or_else(|error| panic!("{name}.{ending}: {error}"))
        };
        let (stored, expected) = (read("snapshot"), String::from_utf8(read("txt")).unwrap());
        assert!(stored.len() <= MAX_STORED_BYTES, "{name} takes {} bytes", stored.len());
        (name, Snapshot::decode(&stored).unwrap(), ExpectedStack::parse(&expected))
    };
    paths.into_iter().map(load).collect()
}

#[test]
fn every_snapshot_replays_to_its_expected_stack() {
    let failure = |(name, snapshot, expected): (String, Snapshot, ExpectedStack)| {
        replay(&snapshot)
            .and_then(|stack| expected.check(&stack))
            .err()
            .map(|error| format!("{name}: {error:#}"))
    };
    let failures = Vec::from_iter(cases().into_iter().filter_map(failure));
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn no_snapshot_replays_to_its_stack_without_its_memory() {
    for (name, mut snapshot, expected) in cases() {
        snapshot.memory = Default::default();
        let stack = replay(&snapshot).unwrap();
        assert!(!stack.is_complete && expected.check(&stack).is_err(), "{name}:\n{stack}");
    }
}

#[test]
fn no_snapshot_tells_of_the_machine_that_saved_it() {
    for (name, snapshot, _) in cases() {
        leaks::check(&snapshot, &[]).unwrap_or_else(|error| panic!("{name}: {error}"));
    }
}
