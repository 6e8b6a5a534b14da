//! What a caller asks of a binary, and what it gets back. These cross the worker's socket.

use std::ffi::OsString;

use bpfprof_profile::{Function, Interner, Line, Segment};
use serde::{Deserialize, Serialize};

pub const SYSTEM_FOLDER: &str = "/usr/lib/debug";

/// A file that the caller is asked to open.
#[derive(Serialize, Deserialize)]
pub enum Wanted {
    /// The mapped file itself.
    Binary,
    /// A path as the binary's process would find it.
    InRoot(OsString),
    /// A relative path under our own [`SYSTEM_FOLDER`].
    InSystemFolder(OsString),
    /// A relative path under one of the user's folders.
    InFolder { folder: usize, path: OsString },
    /// One of the files under such a folder, by its number. Past the last, the error is `FileGone`.
    Listed { folder: usize, number: usize },
}

/// Which binary to open, and how much of it to read.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Description {
    pub path: Vec<u8>,
    /// What is known already. It is all that there is of a file in a stored profile.
    pub build_id: String,
    pub segments: Vec<Segment>,
    /// How many folders of debug files the caller has.
    pub folders: usize,
    /// Whether to leave DWARF alone, for lack of time.
    pub names_only: bool,
    /// Whether a symbol table is enough, since nothing will show lines or inlined frames.
    pub symbols_suffice: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Symbolized {
    pub build_id: String,
    pub segments: Vec<Segment>,
    /// For each offset, its frames, innermost first.
    pub frames: Vec<Vec<Frame>>,
    /// The build ids of debug files that would help, and were not found.
    pub wanted: Vec<String>,
    /// Whether no full symbol table was found.
    pub is_stripped: bool,
    /// Whether debug info was left unread for lack of time or memory.
    pub over_budget: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Frame {
    pub name: String,
    pub full_name: String,
    pub file: String,
    pub line: u32,
}

impl Frame {
    pub fn into_line(self, functions: &mut Interner<Function>) -> Line {
        let Self { name, full_name, file, line } = self;
        Line { function: functions.intern(Function { name, full_name, file }), number: line }
    }
}
