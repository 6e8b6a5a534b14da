//! The messages between the profiler and its symbol worker.

use bpfprof_binary::symbols::{BinaryDescription, Symbolized};
use bpfprof_profile::Unnamed;
use serde::{Deserialize, Serialize};

use crate::files::FileVersion;

#[derive(Serialize, Deserialize)]
pub enum SymbolWorkerRequest {
    /// For a mapped file, this request comes with the file's `O_PATH` descriptor.
    Symbolize(SymbolizeRequest),
    /// Removes the files with these keys from the worker's cache, which closes them.
    Forget(Vec<u64>),
    /// Closes the files and the compilation units that no request has needed since the last such request.
    EvictCold,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SymbolizeRequest {
    /// Identifies the file. It is the same in every request about that file.
    pub key: u64,
    /// Whether the worker must parse the file again, because a debug file has been downloaded.
    pub bypass_cache: bool,
    /// The file's size and modification time when it was first seen mapped.
    pub version: FileVersion,
    pub binary: BinaryDescription,
    pub file_offsets: Vec<u64>,
}

/// The frames of a job's offsets, or the reason why the file gave none.
pub type SymbolizeResult = Result<Symbolized, Unnamed>;
