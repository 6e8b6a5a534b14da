//! Finds where each process keeps the labels of its threads, and tells the BPF program.

use std::num::NonZeroUsize;
use std::sync::Arc;

use bpfprof_pipeline::FileId;
use bpfprof_runtimes::inspect::{ValidFor, Walkable, may_have_labels};
use lru::LruCache;
use profiler_ebpf::abi::{LabelSources, MAX_LABELLED_PROCESSES, go_label_form};
use rustc_hash::FxHashSet;

use super::process_files::{libc_files, opener};
use super::published::DeferredWalk;
use super::table_source::TableSource;
use super::worker::TableRequest;
use crate::capture::LabelSourcesMap;
use crate::files::{AddressSpace, HeldFile, Region};
use crate::worker::WorkerError;

const MAX_PROCESSES: NonZeroUsize = NonZeroUsize::new(4 * MAX_LABELLED_PROCESSES as usize).unwrap();
const MAX_FILES: NonZeroUsize = NonZeroUsize::new(8192).unwrap();
/// The worker is asked at most this often about one process.
const MAX_INSPECTIONS: u32 = 256;

#[derive(Default)]
struct LabelledProcess {
    sources: LabelSources,
    /// The files whose sources are among those.
    files: FxHashSet<FileId>,
    inspections: u32,
}

pub struct LabelFinder {
    map: LabelSourcesMap,
    processes: LruCache<u32, LabelledProcess>,
    /// The results that hold for every process that maps a file.
    files: LruCache<FileId, Walkable<LabelSources>>,
}

impl LabelFinder {
    pub fn new(map: LabelSourcesMap) -> Self {
        Self { map, processes: LruCache::sparse(MAX_PROCESSES), files: LruCache::sparse(MAX_FILES) }
    }

    pub fn forget(&mut self, pid: u32) {
        if self.processes.pop(&pid).is_some_and(|process| !process.files.is_empty()) {
            // This fails only if inserting the entry did.
            let _ = self.map.remove(&pid);
        }
    }

    pub fn close(&mut self, files: &[FileId]) {
        for file in files {
            self.files.pop(file);
        }
    }

    /// Looks into the files that are new in a process. Returns whether one of them should be tried again soon.
    pub fn search(
        &mut self,
        walk: &DeferredWalk,
        space: &AddressSpace,
        source: &mut TableSource,
    ) -> bool {
        let (pid, mut is_pending) = (walk.pid, false);
        let mut process = self.processes.pop(&pid).unwrap_or_default();
        let before = process.sources;
        for (region, file) in
            space.regions().filter_map(|region| Some((region, region.file.as_ref()?)))
        {
            let found = match self.files.get(&file.id) {
                _ if process.files.contains(&file.id) => continue,
                Some(known) => known.clone(),
                None if process.inspections >= MAX_INSPECTIONS || !may_have_labels(&file.path) => {
                    continue;
                }
                None => self.inspect(pid, &mut process, space, (region, file), source),
            };
            is_pending |= found == Walkable::NotYet;
            if let Walkable::Yes(found) = found {
                process.add(file.id, found);
            }
        }
        process.sources.process_key = walk.generation.process_key;
        if !process.files.is_empty() && process.sources != before {
            // If the map is full, the process's samples have no labels.
            let _ = self.map.insert(pid, bytemuck::cast::<_, [u8; _]>(process.sources), 0);
        }
        if let Some((evicted, _)) = self.processes.push(pid, process) {
            let _ = self.map.remove(&evicted);
        }
        is_pending
    }

    fn inspect(
        &mut self,
        pid: u32,
        process: &mut LabelledProcess,
        space: &AddressSpace,
        (region, file): (&Region, &Arc<HeldFile>),
        source: &mut TableSource,
    ) -> Walkable<LabelSources> {
        process.inspections += 1;
        let request =
            TableRequest::FindLabels { start: region.start, file_offset: region.file_offset };
        let response =
            source.call_with(&request, &opener(pid, Some(file.clone()), libc_files(space)));
        if matches!(response, Err(WorkerError::TimedOut)) {
            process.inspections = MAX_INSPECTIONS;
        }
        let found = response.ok().and_then(|response| response.labels);
        let sources = found.as_ref().map_or(Walkable::Never, |found| found.sources());
        if found.is_none_or(|found| found.scope == ValidFor::File) && sources != Walkable::NotYet {
            self.files.put(file.id, sources.clone());
        }
        sources
    }
}

impl LabelledProcess {
    /// Of several files with the same kind of source, the first counts.
    fn add(&mut self, file: FileId, found: LabelSources) {
        let own = &mut self.sources;
        if own.go.form == go_label_form::NONE {
            own.go = found.go;
        }
        if own.has_trace_context == 0 {
            (own.has_trace_context, own.trace_context) =
                (found.has_trace_context, found.trace_context);
        }
        self.files.insert(file);
    }
}
