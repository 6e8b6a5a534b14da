//! Snapshots: a thread's registers, its process's mappings, and only those blocks of memory and of
//! mapped files that its stack depends on. They replay through the real unwinder and symbolizer
//! without root, BPF or the program's runtime. `docs/snapshots.md` is the manual.

mod blocks;
mod expected;
pub mod leaks;
mod replay;
mod snapshot;
mod stack;

use std::path::{Path, PathBuf};

pub use blocks::{BLOCK_BYTES, Blocks};
pub use expected::ExpectedStack;
pub use replay::{replay, unwind_tables};
pub use snapshot::{Architecture, MappedFile, Mapping, Snapshot, VDSO};
pub use stack::{CodePosition, Frame, Stack};

/// The folder that has each `NAME.snapshot`, and the expected stacks.
pub fn saved_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("saved")
}

/// Returns the file that has a snapshot's expected stack. That is `python-3.8-arm64.txt` if it exists,
/// and otherwise `python.txt`.
pub fn expected_path(snapshot_name: &str) -> PathBuf {
    let path = |name: &str| saved_folder().join(format!("{name}.txt"));
    let shared = path(snapshot_name.split('-').next().unwrap_or_default());
    if shared.exists() && !path(snapshot_name).exists() { shared } else { path(snapshot_name) }
}
