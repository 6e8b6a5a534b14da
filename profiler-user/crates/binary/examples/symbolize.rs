//! `symbolize FILE ADDRESS...` prints the frames at each linked address, which is in hexadecimal.
//! `cargo xtask bench --only dwarf` compares it with `symbolize_with_blazesym`.

use std::fs::File;

use anyhow::{Context, Result, anyhow};
use bpfprof_binary::symbols::{Binary, BinaryDescription, DebugFileSearch, FileRequest};
use bpfprof_profile::{Segment, Unnamed};

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let path = arguments.next().context("usage: symbolize FILE ADDRESS...")?;
    let description = BinaryDescription { path: path.clone().into(), ..Default::default() };
    let search = DebugFileSearch::new(&description, move |request| match request {
        FileRequest::Binary => File::open(&path).or(Err(Unnamed::FileGone)),
        FileRequest::InRoot(path) => File::open(path).or(Err(Unnamed::FileGone)),
        _ => Err(Unnamed::FileGone),
    });
    let mut binary =
        Binary::open(true, &description, &search).map_err(|reason| anyhow!(reason.code()))?;
    let segments = binary.symbolize(&[], &search).segments;
    let file_offset = |address: String| {
        let address = u64::from_str_radix(&address, 16)?;
        Segment::file_offset(&segments, address).context("an address is outside the file's code")
    };
    let offsets: Vec<u64> = arguments.map(file_offset).collect::<Result<_>>()?;
    for frame in binary.symbolize(&offsets, &search).frames.iter().flatten() {
        println!("{} {}", frame.name, frame.line);
    }
    Ok(())
}
