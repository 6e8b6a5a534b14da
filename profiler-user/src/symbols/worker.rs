//! The process that parses files: `bpfprof symbol-worker`, with a socket as its standard input.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use indexmap::IndexMap;
use rustix::process::{Resource, Rlimit, Signal, set_parent_process_death_signal, setrlimit};

use super::elf::{Binary, Search};
use super::protocol::{self, Question, Reply};
use crate::process::{Root, Stamp};
use crate::profile::Unnamed;
use crate::target::procfs;

pub const SUBCOMMAND: &str = "symbol-worker";

const MAX_HEAP_BYTES: u64 = 1 << 30;
/// How many files stay parsed between questions.
const MAX_OPEN_FILES: usize = 64;
/// Past this much resident memory, only the last file does.
const CROWDED_BYTES: u64 = 256 << 20;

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
    let mut fds = fds.into_iter();
    let (file, root) = (fds.next(), fds.next().map(Root));
    let before = file.as_ref().and_then(Stamp::of);
    let touched = file.is_some() && before != Some(question.stamp);
    let search = Search::new(question, root);
    let known = open.shift_remove(&question.key).filter(|_| !question.afresh && !touched);
    let mut binary = known.map_or_else(|| Binary::open(file.as_ref(), question, &search), Ok)?;
    // A new time alone is harmless, if the build id shows that the content is the same.
    if touched && (question.build_id.is_empty() || binary.build_id != question.build_id) {
        return Err(Unnamed::FileChanged);
    }
    let answer = binary.answer(&question.file_offsets, &search);
    if file.as_ref().and_then(Stamp::of) != before {
        return Err(Unnamed::FileChanged);
    }
    if procfs::resident_bytes().is_some_and(|bytes| bytes > CROWDED_BYTES) {
        open.clear();
    } else if open.len() >= MAX_OPEN_FILES {
        open.shift_remove_index(0);
    }
    open.insert(question.key, binary);
    Ok(answer)
}
