//! The worker process that reads runtimes' files and memory.

use std::fs::File;

use bpfprof_binary::Image;
use bpfprof_profile::Unnamed;
use bpfprof_runtimes::RuntimeId;
use bpfprof_runtimes::attach::RuntimeFlags;
use bpfprof_runtimes::inspect::MappedBinary;
use bpfprof_runtimes::jit::reader::{self, JitWriter, ReadPosition, SymbolBatch};
use serde::{Deserialize, Serialize};

use super::files::JitFile;
use crate::unwind::worker::LiveProcess;
use crate::worker::broker;

pub const SUBCOMMAND: &str = "jit-worker";

/// Each request has the response of the same name.
#[derive(Serialize, Deserialize)]
pub(super) enum JitRequest {
    /// Reads what is new in the jitdump file and in the perf map.
    Symbols { writer: JitWriter, positions: [ReadPosition; 2] },
    /// Reads machine code from the jitdump file, or else from memory. Each extent is a start and a size.
    Code { writer: JitWriter, from_jitdump: bool, extents: Vec<(u64, u64)> },
    /// Reads the flags of a runtime whose library has `file_offset` mapped at `address`.
    Flags { runtime: RuntimeId, file_offset: u64, address: u64 },
}

/// The results for the jitdump file and the perf map. `FileGone` means that there is no such file.
pub(super) type SymbolBatches = Box<[Result<SymbolBatch, Unnamed>; 2]>;

#[derive(Serialize, Deserialize)]
pub(super) enum JitResponse {
    Symbols(SymbolBatches),
    /// An extent that cannot be read is `None`, and `annotate` says that its code was not kept.
    Code(Vec<Option<Vec<u8>>>),
    /// This is `None` if the process's memory or the runtime's library cannot be opened.
    Flags(Option<RuntimeFlags>),
}

pub fn serve() -> anyhow::Result<()> {
    crate::worker::serve(|request, _| handle(request))
}

fn handle(request: JitRequest) -> JitResponse {
    match request {
        JitRequest::Symbols { writer, positions: [jitdump, perf_map] } => {
            let unreadable = |_| Unnamed::FileUnreadable;
            JitResponse::Symbols(Box::new([
                open_jitdump(writer)
                    .and_then(|file| reader::read_jitdump(&file, jitdump).map_err(unreadable)),
                open_perf_map(&perf_map).and_then(|file| {
                    reader::read_perf_map(&file, writer, perf_map).map_err(unreadable)
                }),
            ]))
        }
        JitRequest::Code { writer, from_jitdump, extents } => {
            let file =
                if from_jitdump { open_jitdump(writer) } else { broker::open(&JitFile::Memory) };
            let read = |&(start, size): &(u64, u64)| {
                // Code that cannot be read is not kept, and `annotate` then says that it is missing.
                reader::bytes_at(file.as_ref().ok()?, start, size).ok()
            };
            JitResponse::Code(extents.iter().map(read).collect())
        }
        JitRequest::Flags { runtime, file_offset, address } => JitResponse::Flags(
            match (broker::open(&JitFile::Memory), broker::open(&JitFile::Mapped)) {
                (Ok(memory), Ok(library)) => Some(
                    read_flags(runtime, memory, library, file_offset, address).unwrap_or_default(),
                ),
                _ => None,
            },
        ),
    }
}

fn open_jitdump(writer: JitWriter) -> Result<File, Unnamed> {
    match broker::open(&JitFile::Mapped) {
        Err(Unnamed::FileGone) => {
            let file = broker::open(&JitFile::JitdumpInTmp)?;
            if reader::is_stale(&file, writer) { Err(Unnamed::FileGone) } else { Ok(file) }
        }
        mapped => mapped,
    }
}

fn open_perf_map(position: &ReadPosition) -> Result<File, Unnamed> {
    match broker::open(&JitFile::PerfMap) {
        Err(Unnamed::FileGone) if position.has_read_any() => broker::open(&JitFile::DeletedPerfMap),
        in_tmp => in_tmp,
    }
}

/// Returns `None` if the library is not the runtime's, and the process is then not signalled.
fn read_flags(
    runtime: RuntimeId,
    memory: File,
    library: File,
    file_offset: u64,
    address: u64,
) -> Option<RuntimeFlags> {
    let library = Image::map(library).ok()?;
    let process = &mut LiveProcess::with_memory(memory);
    let library = &mut MappedBinary::new(&library, address, file_offset, process)?;
    Some(runtime.attacher()?.read_flags(library))
}
