//! What the profiler and its symbol worker say to each other.

use bpfprof_binary::symbols::{Description, Symbolized};
use bpfprof_profile::Unnamed;
use serde::{Deserialize, Serialize};

use crate::process::Stamp;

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
    pub stamp: Stamp,
    pub binary: Description,
    pub file_offsets: Vec<u64>,
}

pub type Reply = Result<Symbolized, Unnamed>;
