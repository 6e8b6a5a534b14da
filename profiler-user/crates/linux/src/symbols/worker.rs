//! The worker process that reads symbols and debug info.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use bpfprof_binary::symbols::{Binary, DebugFileSearch, Symbolized};
use bpfprof_profile::Unnamed;
use lru::LruCache;

use super::protocol::{SymbolWorkerRequest, SymbolizeRequest, SymbolizeResult};
use crate::files::FileVersion;
use crate::os::resident::ResidentMemory;
use crate::worker::{MAX_PARSED_FILES, broker};

pub const SUBCOMMAND: &str = "symbol-worker";

/// When the worker's resident memory exceeds this, all files but the latest leave the cache.
const MAX_RESIDENT_BYTES: u64 = 256 << 20;
/// A request that is quicker than this cannot have allocated much, so memory is not checked after it.
const MIN_TIME_FOR_MEMORY_CHECK: Duration = Duration::from_micros(500);

struct ParsedFile {
    binary: Binary,
    /// Whether no request has needed the file since the last eviction.
    is_cold: bool,
}

type ParsedFiles = LruCache<u64, ParsedFile>;

pub fn serve() -> anyhow::Result<()> {
    let resident = ResidentMemory::open()?;
    let mut cache = LruCache::new(MAX_PARSED_FILES);
    crate::worker::serve(|request, fds| match request {
        SymbolWorkerRequest::Symbolize(request) => {
            symbolize(&request, fds.first(), &mut cache, &resident)
        }
        SymbolWorkerRequest::Forget(keys) => {
            for key in &keys {
                cache.pop(key);
            }
            Ok(Symbolized::default())
        }
        SymbolWorkerRequest::EvictCold => {
            evict_cold(&mut cache);
            Ok(Symbolized::default())
        }
    })
}

fn evict_cold(cache: &mut ParsedFiles) {
    while cache.peek_lru().is_some_and(|(_, file)| file.is_cold) {
        cache.pop_lru();
    }
    for (_, file) in cache.iter_mut() {
        file.binary.evict_cold();
        file.is_cold = true;
    }
}

fn symbolize(
    request: &SymbolizeRequest,
    file: Option<&OwnedFd>,
    cache: &mut ParsedFiles,
    resident: &ResidentMemory,
) -> SymbolizeResult {
    let (start, version_before) = (Instant::now(), file.and_then(FileVersion::of));
    let was_modified = file.is_some() && version_before != Some(request.version);
    let search = DebugFileSearch::new(&request.binary, |wanted| broker::open(&wanted));
    let mut binary = match cache.pop(&request.key) {
        Some(parsed) if !request.bypass_cache && !was_modified => parsed.binary,
        stale => {
            drop(stale);
            Binary::open(file.is_some(), &request.binary, &search)?
        }
    };
    // A new modification time is harmless if the build id shows that the content is the same.
    let known_build_id = &request.binary.build_id;
    if was_modified && (known_build_id.is_empty() || binary.build_id != *known_build_id) {
        return Err(Unnamed::FileChanged);
    }
    let symbolized = binary.symbolize(&request.file_offsets, &search);
    if file.and_then(FileVersion::of) != version_before {
        return Err(Unnamed::FileChanged);
    }
    if start.elapsed() > MIN_TIME_FOR_MEMORY_CHECK
        && resident.bytes().is_some_and(|bytes| bytes > MAX_RESIDENT_BYTES)
    {
        cache.clear();
    }
    cache.put(request.key, ParsedFile { binary, is_cold: false });
    Ok(symbolized)
}
