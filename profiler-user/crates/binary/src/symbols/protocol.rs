//! The request to open a binary, and the symbols that come back. These types cross the worker's socket.

use std::ffi::OsString;

use bpfprof_profile::{DebugInfoError, Function, Interner, Line, Segment};
use serde::{Deserialize, Serialize};

pub const SYSTEM_FOLDER: &str = "/usr/lib/debug";

/// A file that the worker, which cannot open paths, asks its parent to open.
#[derive(Serialize, Deserialize)]
pub enum FileRequest {
    /// The mapped file itself.
    Binary,
    /// A path as the binary's process would find it.
    InRoot(OsString),
    /// A relative path under our own [`SYSTEM_FOLDER`].
    InSystemFolder(OsString),
    /// A relative path under one of the folders of `--debug-dir`.
    InFolder { folder: usize, path: OsString },
    /// One of the files under such a folder, by its number. Past the last, the error is `FileGone`.
    Listed { folder: usize, number: usize },
}

/// Which binary to open, and how much of it to read.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct BinaryDescription {
    pub path: Vec<u8>,
    /// The build id and the segments, if they are known. A stored profile has nothing else of a file.
    pub build_id: String,
    pub segments: Vec<Segment>,
    /// How many folders of debug files the caller has.
    pub folders: usize,
    /// Whether to skip DWARF, for lack of time.
    pub skip_dwarf: bool,
    /// Whether a symbol table is enough, since nothing will show lines or inlined frames.
    pub skip_lines: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Symbolized {
    pub build_id: String,
    pub segments: Vec<Segment>,
    /// For each offset, its frames, innermost first.
    pub frames: Vec<Vec<SymbolFrame>>,
    /// For each offset, its [`bpfprof_profile::Location::function_start`].
    pub function_starts: Vec<u64>,
    /// The build ids of debug files that would help, and were not found.
    pub wanted: Vec<String>,
    /// Whether no full symbol table was found.
    pub is_stripped: bool,
    pub debug_info_error: Option<DebugInfoError>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SymbolFrame {
    pub name: String,
    pub full_name: String,
    pub file: String,
    pub line: u32,
    pub start_line: u32,
}

impl SymbolFrame {
    pub fn into_line(self, functions: &mut Interner<Function>) -> Line {
        let Self { name, full_name, file, line, start_line } = self;
        Line {
            function: functions.intern(Function { name, full_name, file, start_line }),
            number: line,
        }
    }
}
