//! Gets a region's unwind tables from the worker.
//!
//! When the worker cannot give a table, the walk falls back on frame pointers. If that fails too,
//! the summary counts the sample under `no_unwind_table` or `file_unavailable`.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use bpfprof_pipeline::FileId;
use bpfprof_profile::{Overhead, Unnamed};
use bpfprof_runtimes::{JitUnwinding, RuntimeId};
use indexmap::IndexSet;
use lru::LruCache;
use profiler_ebpf::abi::{FILE_BITS, PAGE_BYTES, jit_code};
use profiler_ebpf::unwind::{Rule, RuleRow, base};
use rustc_hash::FxHashMap;

use super::generated;
use super::process_files::open_memory;
use super::worker::{SUBCOMMAND, TableFile, TableRequest, TableResponse};
use crate::files::{AddressSpace, HeldFile, Region};
use crate::worker::{Opener, Worker, WorkerError};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// The ids of the tables of JIT arenas start here, far above that of any file.
const FIRST_ARENA_ID: u64 = 1 << (FILE_BITS - 1);
const MAX_ARENA_KINDS: usize = 16;
const MAX_CACHED_ARENAS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
const MAX_CALL_SITES: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();

/// Returns the id of a file's tables. The id 0 is `jit_code::PLAIN`.
pub fn tables_id(file: FileId) -> u64 {
    file.0 + 1
}

pub struct TableSource {
    worker: Worker,
    /// The architecture of the sampled machine. An emulator maps files of the other, and their rules say nothing about the real stack.
    is_arm64: bool,
    /// The files that the worker has been sent.
    files: FxHashMap<FileId, FileState>,
    /// The tables of each kind of arena, page by page. Arenas with the same code share their tables.
    arena_kinds: IndexSet<Vec<Vec<RuleRow>>>,
    /// Maps the start and the sequence number of a region of JIT code to the id of its tables.
    arena_ids: LruCache<(u64, u64), u64>,
    /// The code before each return address that has been checked, by its file and offset.
    call_sites: LruCache<(FileId, u64), u64>,
}

#[derive(Default)]
struct FileState {
    /// Whether the file has crashed or stalled the worker, and so is not tried again.
    has_failed: bool,
}

impl TableSource {
    pub fn new(is_arm64: bool) -> Self {
        let mut worker = Worker::new(SUBCOMMAND, REQUEST_TIMEOUT);
        worker.warm_up();
        let (files, arena_kinds) = Default::default();
        Self {
            worker,
            is_arm64,
            files,
            arena_kinds,
            arena_ids: LruCache::sparse(MAX_CACHED_ARENAS),
            call_sites: LruCache::sparse(MAX_CALL_SITES),
        }
    }

    /// Stops the worker, and returns its overhead.
    pub fn finish(self) -> Overhead {
        self.worker.finish()
    }

    /// Returns the id of the region's tables, and the offset in them at which the region starts.
    pub fn tables_of(&mut self, pid: u32, space: &AddressSpace, region: &Region) -> (u64, u64) {
        if let Some(file) = &region.file {
            return (tables_id(file.id), region.file_offset);
        }
        let id = match space.runtime().map(|(runtime, _)| (runtime, runtime.jit_unwinding())) {
            Some((_, JitUnwinding::OwnStack)) => jit_code::ON_OWN_STACK,
            Some((runtime, JitUnwinding::Arenas { bytes })) if region.may_hold_jit_code() => {
                self.arena_id(pid, runtime, bytes, region)
            }
            Some((runtime, _)) if runtime.walks_jit_code() => return (jit_code::PLAIN, 0),
            _ => jit_code::PLAIN,
        };
        (generated::tables_id(pid, region).filter(|_| id == jit_code::PLAIN).unwrap_or(id), 0)
    }

    fn arena_id(&mut self, pid: u32, runtime: RuntimeId, bytes: u64, region: &Region) -> u64 {
        *self.arena_ids.get_or_insert((region.start, region.sequence), || {
            let memory = Opener::new(move |()| open_memory(pid));
            let request = TableRequest::Arena { runtime, start: region.start, bytes };
            let response = self.worker.call(&request, &[], Some(&memory));
            let pages = Vec::from_iter(response.iter().flat_map(TableResponse::pages));
            let has_room =
                self.arena_kinds.len() < MAX_ARENA_KINDS || self.arena_kinds.contains(&pages);
            if pages.len() as u64 != bytes / PAGE_BYTES || !has_room {
                return jit_code::PLAIN;
            }
            FIRST_ARENA_ID + self.arena_kinds.insert_full(pages).0 as u64
        })
    }

    /// Returns the rules of one page of a file, or without a file, of the arenas with these tables.
    pub fn page(
        &mut self,
        tables_id: u64,
        file: Option<&Arc<HeldFile>>,
        page: u64,
    ) -> Vec<RuleRow> {
        let Some(file) = file else {
            // The kernel merges adjacent arenas into one region, in which the tables repeat.
            let pages = &self.arena_kinds[(tables_id - FIRST_ARENA_ID) as usize];
            return pages[page as usize % pages.len()].clone();
        };
        self.file_page(file, page)
    }

    pub fn file_page(&mut self, file: &Arc<HeldFile>, page: u64) -> Vec<RuleRow> {
        let response = self.call(file, &TableRequest::Page { file: self.describe(file), page });
        response
            .pages()
            .next()
            .unwrap_or_else(|| vec![RuleRow::whole_page(Rule::from_base(base::FP_FALLBACK))])
    }

    /// Returns the eight bytes before an offset of a file.
    pub fn code_before(&mut self, file: &Arc<HeldFile>, offset: u64) -> Option<u64> {
        if let Some(known) = self.call_sites.get(&(file.id, offset)) {
            return Some(*known);
        }
        let code =
            self.call(file, &TableRequest::FileCode { file: self.describe(file), offset }).code?;
        self.call_sites.put((file.id, offset), code);
        Some(code)
    }

    pub fn clear_call_sites(&mut self) {
        self.call_sites.clear();
    }

    fn describe(&self, file: &HeldFile) -> TableFile {
        TableFile { key: file.id.0, version: file.version, is_arm64: self.is_arm64 }
    }

    /// Makes a request that is about a process, and not about the tables of a file.
    pub(super) fn call_with(
        &mut self,
        request: &TableRequest,
        opener: &Opener,
    ) -> Result<TableResponse, WorkerError> {
        self.worker.call(request, &[], Some(opener))
    }

    pub fn close(&mut self, files: &[FileId]) {
        let sent = files.iter().filter(|id| self.files.remove(id).is_some());
        let keys = Vec::from_iter(sent.map(|id| id.0));
        if !keys.is_empty() {
            self.worker.notify::<TableResponse>(&TableRequest::Close { keys });
        }
    }

    /// Returns an empty response if the file cannot be reached or the worker fails.
    fn call(&mut self, file: &Arc<HeldFile>, request: &TableRequest) -> TableResponse {
        let state = self.files.entry(file.id).or_default();
        if state.has_failed || file.is_missing() {
            return TableResponse::default();
        }
        let file = file.clone();
        let opener = Opener::new(move |()| file.open());
        let response = self.worker.call(request, &[], Some(&opener));
        state.has_failed =
            response.as_ref().is_err_and(|error| Unnamed::from(*error) == Unnamed::FileUnreadable);
        response.unwrap_or_default()
    }
}
