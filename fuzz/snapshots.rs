//! Every runtime's reader, and the unwinder, on damaged snapshots. The first byte picks the snapshot.
#![no_main]

use bpfprof_snapshots::{Snapshot, damaged, replay, saved};

thread_local! {
    static SAVED: Vec<(String, Snapshot)> = saved().unwrap();
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some((&index, edits)) = bytes.split_first() {
        SAVED.with(|all| replay(&damaged(&all[usize::from(index) % all.len()].1, edits)).unwrap());
    }
});
