//! What the profiler and its symbol worker say to each other.

use serde::{Deserialize, Serialize};

use crate::process::Stamp;
use crate::profile::{Function, Interner, Line, Segment, Unnamed};

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Comes with a descriptor that points at the file, unless that is a stored profile's.
    Name(Question),
    /// Close the files that have these keys.
    Forget(Vec<u64>),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Question {
    /// The same for each question about one file.
    pub key: u64,
    /// Do not use what was parsed for earlier questions.
    pub afresh: bool,
    pub path: Vec<u8>,
    pub stamp: Stamp,
    /// What is known already. It is all that there is of a file in a stored profile.
    pub build_id: String,
    pub segments: Vec<Segment>,
    /// How many folders of debug files the broker has.
    pub folders: usize,
    /// Leave DWARF alone.
    pub names_only: bool,
    /// Nothing will show lines or inlined frames, so a symbol table is enough.
    pub symbols_suffice: bool,
    pub file_offsets: Vec<u64>,
}

pub type Reply = Result<Answer, Unnamed>;

#[derive(Default, Serialize, Deserialize)]
pub struct Answer {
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
