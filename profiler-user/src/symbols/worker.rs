//! The process that reads names from files.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use super::elf::{Binary, Search};
use super::protocol::{Question, Reply};
use crate::process::{Root, Stamp};
use crate::profile::Unnamed;
use crate::target::procfs;
use crate::worker::Parsed;

pub const SUBCOMMAND: &str = "symbol-worker";

/// Past this much resident memory, only the last file stays parsed.
const CROWDED_BYTES: u64 = 256 << 20;
/// A quicker answer has taken too little memory to be worth a look.
const TIME_TO_GROW: Duration = Duration::from_micros(500);

pub fn serve() -> anyhow::Result<()> {
    let mut open = Parsed::default();
    crate::worker::serve(|question, fds| answer(&question, fds, &mut open))
}

fn answer(question: &Question, fds: Vec<OwnedFd>, open: &mut Parsed<Binary>) -> Reply {
    let (start, mut fds) = (Instant::now(), fds.into_iter());
    let (file, root) = (fds.next(), fds.next().map(Root));
    let before = file.as_ref().and_then(Stamp::of);
    let touched = file.is_some() && before != Some(question.stamp);
    let search = Search::new(question, root);
    let known = open.take(question.key).filter(|_| !question.afresh && !touched);
    let mut binary = known.map_or_else(|| Binary::open(file.as_ref(), question, &search), Ok)?;
    // A new time alone is harmless, if the build id shows that the content is the same.
    if touched && (question.build_id.is_empty() || binary.build_id != question.build_id) {
        return Err(Unnamed::FileChanged);
    }
    let answer = binary.answer(&question.file_offsets, &search);
    if file.as_ref().and_then(Stamp::of) != before {
        return Err(Unnamed::FileChanged);
    }
    if start.elapsed() > TIME_TO_GROW
        && procfs::resident_bytes().is_some_and(|bytes| bytes > CROWDED_BYTES)
    {
        *open = Parsed::default();
    }
    open.put(question.key, binary);
    Ok(answer)
}
