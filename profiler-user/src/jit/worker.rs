//! The process that reads runtimes' files and memory.

use std::fs::File;

use bpfprof_profile::Unnamed;
use serde::{Deserialize, Serialize};

use super::attach::hotspot::{self, Flags};
use super::files::Wanted;
use super::reading::{self, Batch, Cursor, Writer};
use crate::worker::broker;

pub const SUBCOMMAND: &str = "jit-worker";

#[derive(Serialize, Deserialize)]
pub enum Question {
    /// What is new in the jitdump file and in the perf map: [`Answer::Read`].
    Read { writer: Writer, cursors: [Cursor; 2] },
    /// The bytes at these places, in the jitdump file or else in memory: [`Answer::Code`].
    Code { writer: Writer, from_dump: bool, places: Vec<(u64, u64)> },
    /// The flags of a JVM whose library has this offset at this address: [`Answer::Flags`].
    Flags { file_offset: u64, address: u64 },
}

/// For each file. `FileGone` means that the process has none.
pub type Batches = Box<[Result<Batch, Unnamed>; 2]>;

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Read(Batches),
    Code(Vec<Option<Vec<u8>>>),
    Flags(Option<Flags>),
}

pub fn serve() -> anyhow::Result<()> {
    crate::worker::serve(|question, _| answer(question))
}

fn open_dump(writer: Writer) -> Result<File, Unnamed> {
    match broker::open(&Wanted::Mapped) {
        Err(Unnamed::FileGone) => {
            let file = broker::open(&Wanted::DumpInTmp)?;
            if reading::is_stale(&file, writer) { Err(Unnamed::FileGone) } else { Ok(file) }
        }
        mapped => mapped,
    }
}

fn open_map(cursor: &Cursor) -> Result<File, Unnamed> {
    match broker::open(&Wanted::Map) {
        Err(Unnamed::FileGone) if cursor.has_read_any() => broker::open(&Wanted::DeletedMap),
        named => named,
    }
}

fn answer(question: Question) -> Answer {
    let unreadable = Unnamed::FileUnreadable;
    match question {
        Question::Read { writer, cursors: [dump, map] } => Answer::Read(Box::new([
            open_dump(writer).and_then(|file| reading::dump(&file, dump).ok_or(unreadable)),
            open_map(&map).and_then(|file| reading::map(&file, writer, map).ok_or(unreadable)),
        ])),
        Question::Code { writer, from_dump, places } => {
            let file = if from_dump { open_dump(writer) } else { broker::open(&Wanted::Memory) };
            let code = |(at, size): &(u64, u64)| reading::bytes_at(file.as_ref().ok()?, *at, *size);
            Answer::Code(places.iter().map(code).collect())
        }
        Question::Flags { file_offset, address } => {
            let files = broker::open(&Wanted::Memory).ok().zip(broker::open(&Wanted::Mapped).ok());
            Answer::Flags(files.map(|(memory, library)| {
                hotspot::flags(memory, library, file_offset, address).unwrap_or_default()
            }))
        }
    }
}
