//! Replays every saved snapshot.

mod damaged;

use std::collections::BTreeSet;
use std::fs;

use bpfprof_snapshots::{ExpectedStack, Snapshot, expected_path, leaks, replay, saved_folder};

/// Snapshots are committed, so each has to stay small.
const MAX_STORED_BYTES: usize = 128 << 10;

/// Returns the name, the snapshot and the expected stack of each case.
fn cases() -> Vec<(String, Snapshot, ExpectedStack)> {
    let files = fs::read_dir(saved_folder()).unwrap().map(|file| file.unwrap().path());
    let (snapshots, mut unused): (BTreeSet<_>, BTreeSet<_>) =
        files.partition(|path| path.extension().unwrap() == "snapshot");
    let load = |path: std::path::PathBuf| {
        let name = path.file_stem().unwrap().to_string_lossy().into_owned();
        let (stored, expected) = (fs::read(path).unwrap(), expected_path(&name));
        assert!(stored.len() <= MAX_STORED_BYTES, "{name} takes {} bytes", stored.len());
        unused.remove(&expected);
        let expected =
            fs::read_to_string(expected).unwrap_or_else(|error| panic!("{name}: {error}"));
        (name, Snapshot::decode(&stored).unwrap(), ExpectedStack::parse(&expected))
    };
    let cases = Vec::from_iter(snapshots.into_iter().map(load));
    assert!(!cases.is_empty() && unused.is_empty(), "no snapshot for {unused:?}");
    cases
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
