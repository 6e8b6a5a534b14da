//! The process that parses files: `bpfprof symbol-worker`, with a socket as its standard input.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use indexmap::IndexMap;
use rustix::process::{Resource, Rlimit, Signal, set_parent_process_death_signal, setrlimit};

use super::elf::Binary;
use super::protocol::{self, Answer, Question, Reply};
use crate::process::Stamp;
use crate::profile::Unnamed;

pub const SUBCOMMAND: &str = "symbol-worker";

const MAX_HEAP_BYTES: u64 = 1 << 30;
/// How many files stay parsed between questions.
const MAX_OPEN_FILES: usize = 64;

/// Answers until the socket closes.
pub fn serve() -> anyhow::Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    // Started through /proc/self/exe, it would otherwise be called `exe`.
    rustix::thread::set_name(c"bpfprof")?;
    for (resource, limit) in [(Resource::Data, MAX_HEAP_BYTES), (Resource::Core, 0)] {
        // A limit that is lower already stays.
        let _ = setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) });
    }
    let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    // The least recently used first.
    let mut open = IndexMap::<usize, Binary>::new();
    while let Ok((question, fds)) = protocol::receive::<Question>(&socket) {
        protocol::send(&socket, &answer(&question, fds, &mut open), &[])?;
    }
    Ok(())
}

fn answer(question: &Question, fds: Vec<OwnedFd>, open: &mut IndexMap<usize, Binary>) -> Reply {
    let file = fds.first().ok_or(Unnamed::FileGone)?;
    let unchanged =
        || (Stamp::of(file) == Some(question.stamp)).then_some(()).ok_or(Unnamed::FileChanged);
    unchanged()?;
    let binary = open.shift_remove(&question.key).map_or_else(|| Binary::open(file), Ok)?;
    let frames = question.file_offsets.iter().map(|offset| binary.frames(*offset)).collect();
    unchanged()?;
    let build_id = binary.build_id.clone();
    if open.len() >= MAX_OPEN_FILES {
        open.shift_remove_index(0);
    }
    open.insert(question.key, binary);
    Ok(Answer { build_id, frames })
}
