//! The process that reads names from files.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use bpfprof_binary::symbols::{Binary, Search, Symbolized};
use bpfprof_profile::Unnamed;

use super::protocol::{Question, Reply, Request};
use crate::process::Stamp;
use crate::worker::{Parsed, broker};

pub const SUBCOMMAND: &str = "symbol-worker";

/// Past this much resident memory, only the last file stays parsed.
const CROWDED_BYTES: u64 = 256 << 20;
/// A quicker answer has taken too little memory to be worth a look.
const TIME_TO_GROW: Duration = Duration::from_micros(500);

pub fn serve() -> anyhow::Result<()> {
    // In the sandbox, it could no longer be opened.
    let (sizes, mut open) = (File::open("/proc/self/statm")?, Parsed::default());
    crate::worker::serve(|request, fds| match request {
        Request::Name(question) => answer(&question, fds.first(), &mut open, &sizes),
        Request::Forget(keys) => {
            keys.into_iter().for_each(|key| drop(open.take(key)));
            Ok(Symbolized::default())
        }
    })
}

fn resident_bytes(sizes: &File) -> Option<u64> {
    let mut text = [0; 128];
    let length = sizes.read_at(&mut text, 0).ok()?;
    let pages: u64 = str::from_utf8(&text[..length]).ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as u64)
}

fn answer(
    question: &Question,
    file: Option<&OwnedFd>,
    open: &mut Parsed<Binary>,
    sizes: &File,
) -> Reply {
    let (start, before) = (Instant::now(), file.and_then(Stamp::of));
    let touched = file.is_some() && before != Some(question.stamp);
    let search = Search::new(&question.binary, |wanted| broker::open(&wanted));
    let known = open.take(question.key).filter(|_| !question.afresh && !touched);
    let mut binary =
        known.map_or_else(|| Binary::open(file.is_some(), &question.binary, &search), Ok)?;
    // A new time alone is harmless, if the build id shows that the content is the same.
    if touched
        && (question.binary.build_id.is_empty() || binary.build_id != question.binary.build_id)
    {
        return Err(Unnamed::FileChanged);
    }
    let answer = binary.symbolize(&question.file_offsets, &search);
    if file.and_then(Stamp::of) != before {
        return Err(Unnamed::FileChanged);
    }
    if start.elapsed() > TIME_TO_GROW
        && resident_bytes(sizes).is_some_and(|bytes| bytes > CROWDED_BYTES)
    {
        *open = Parsed::default();
    }
    open.put(question.key, binary);
    Ok(answer)
}
