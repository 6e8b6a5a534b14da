//! Snapshots: a thread's registers, its process's mappings, and only those blocks of memory and of
//! mapped files that its stack depends on. They replay through the real unwinder and symbolizer
//! without root, BPF or the program's runtime. `docs/snapshots.md` is the manual.

mod blocks;
mod damage;
mod expected;
pub mod leaks;
mod replay;
mod snapshot;
mod stack;

use std::path::{Path, PathBuf};

pub use blocks::{BLOCK_BYTES, Blocks};
pub use damage::{EDIT_BYTES, damaged};
pub use expected::ExpectedStack;
pub use replay::{replay, unwind_tables};
pub use snapshot::{Architecture, MappedFile, Mapping, Snapshot, VDSO};
pub use stack::{CodePosition, Frame, Stack};

/// The folder that has each `NAME.snapshot`, and the expected stacks.
pub fn saved_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("saved")
}

/// Returns each saved snapshot with its name, in the order of the names.
pub fn saved() -> anyhow::Result<Vec<(String, Snapshot)>> {
    let mut all = Vec::new();
    for entry in saved_folder().read_dir()? {
        let path = entry?.path();
        if let Some(name) =
            path.file_name().and_then(|name| name.to_str()?.strip_suffix(".snapshot"))
        {
            all.push((name.to_owned(), Snapshot::decode(&std::fs::read(&path)?)?));
        }
    }
    all.sort_by(|(left, _), (right, _)| left.cmp(right));
    Ok(all)
}

/// Returns the file that has a snapshot's expected stack. That is `python-3.8-arm64.txt` if it exists,
/// and otherwise `python.txt`.
pub fn expected_path(snapshot_name: &str) -> PathBuf {
    let path = |name: &str| saved_folder().join(format!("{name}.txt"));
    let shared = path(snapshot_name.split('-').next().unwrap_or_default());
    if shared.exists() && !path(snapshot_name).exists() { shared } else { path(snapshot_name) }
}
