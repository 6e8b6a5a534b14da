//! The process that reads runtimes' files and memory, and talks to them.

use std::os::fd::OwnedFd;

use serde::{Deserialize, Serialize};

use super::attach::{self, Outcome};
use super::home::Identity;
use super::reading::{self, Batch, Cursor};

pub const SUBCOMMAND: &str = "jit-worker";

#[derive(Serialize, Deserialize)]
pub enum Question {
    /// With the process's `/tmp`, and its jitdump file if it has mapped one.
    Read { owner: Identity, cursors: [Cursor; 2] },
    /// With the same: the bytes at these places, in the jitdump file or else in memory.
    Code { owner: Identity, from_dump: bool, places: Vec<(u64, u64)> },
    /// With its `/tmp` and its `libjvm.so`, of which the given offset is at the given address.
    Jvm { owner: Identity, file_offset: u64, address: u64 },
    /// With its root.
    DotNet { owner: Identity, on: bool },
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    /// Of the jitdump file, and of the perf map.
    Read(Box<[Option<Batch>; 2]>),
    Code(Vec<Option<Vec<u8>>>),
    Asked(Outcome),
}

pub fn serve() -> anyhow::Result<()> {
    crate::worker::serve(|question, fds| answer(question, &fds))
}

fn answer(question: Question, fds: &[OwnedFd]) -> Option<Answer> {
    let open_dump = |owner: &Identity| reading::open_dump(fds.first()?, fds.get(1), owner);
    Some(match question {
        Question::Read { owner, cursors: [dump, map] } => {
            let dump = open_dump(&owner).and_then(|file| reading::dump(&file, dump));
            Answer::Read(Box::new([dump, reading::map(fds.first()?, &owner, map)]))
        }
        Question::Code { owner, from_dump, places } => {
            let memory = || {
                std::fs::File::open(format!("/proc/{}/mem", owner.pid))
                    .ok()
                    .filter(|_| owner.is_alive())
            };
            let file = if from_dump { open_dump(&owner) } else { memory() }?;
            Answer::Code(
                places.iter().map(|(at, size)| reading::bytes_at(&file, *at, *size)).collect(),
            )
        }
        Question::Jvm { owner, file_offset, address } => Answer::Asked(attach::jvm::write_map(
            &owner,
            fds.first()?,
            fds.get(1)?,
            file_offset,
            address,
        )),
        Question::DotNet { owner, on } => {
            Answer::Asked(attach::dotnet::set_maps(&owner, fds.first()?, on))
        }
    })
}
