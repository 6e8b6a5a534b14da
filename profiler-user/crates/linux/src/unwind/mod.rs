//! Runs the userspace unwinder on a thread. It finishes the walks that the BPF program deferred, and
//! gives the program the mappings, unwind tables and runtimes that they needed. Only a worker process
//! compiles tables.

mod generated;
mod labels;
mod live_pages;
mod process_files;
mod published;
mod runtimes;
mod table_source;
mod walk;
pub mod worker;

use std::num::NonZeroUsize;
use std::sync::{Arc, mpsc};

use bpfprof_binary::unwind::HOST_ISA;
use bpfprof_pipeline::unwind::{WalkHost, finish_walk};
use bpfprof_pipeline::{FileId, blocked};
use lru::LruCache;
use profiler_ebpf::abi::{MAX_REGIONS, PAGE_BYTES, UnwindError, WalkEnd, page_key, sample_flag};

use crate::capture::{KernelTables, UnwinderMaps};
use crate::files::{AddressSpace, HeldFile, Region};
use crate::os::limits::Limit;
use crate::os::threads;
use crate::worker::WorkerThread;
use generated::GeneratedPages;
use labels::LabelFinder;
use live_pages::LivePages;
pub(crate) use process_files::open_memory;
use published::{DeferredWalk, MAX_PUBLISHED_REGIONS, PublishedMappings};
use runtimes::RuntimeFinder;
pub(crate) use table_source::TableSource;
use walk::LiveWalk;

/// A library with at most this much code is small enough to get its tables before it is sampled.
const SMALL_LIBRARY_BYTES: u64 = 64 << 10;
const MAX_MAPPED_IN: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

pub(crate) type UnwindRequest = bpfprof_pipeline::unwind::UnwindRequest<Arc<HeldFile>>;

pub(crate) enum UnwinderCommand {
    /// Finishes a sample's walk, and hands the request back.
    Unwind(UnwindRequest),
    /// Tells the BPF program that a process has mapped more.
    Outdate { pid: u32 },
    /// Removes a process's mappings and runtimes from the BPF program.
    Forget { pid: u32 },
    /// Looks for a runtime in the file that has a runtime's name.
    PrepareRuntime { pid: u32, space: Arc<AddressSpace> },
    /// Loads the BPF program of one runtime.
    LoadProgram { walker: u32 },
    /// Drops the sender, which tells its receiver that the earlier commands are done.
    Signal(mpsc::Sender<()>),
    /// Has the worker close these files, and frees their tables.
    Close(Vec<FileId>),
    /// Frees the tables of these pages of files, and what is cached of processes that have exited.
    Evict(Vec<(FileId, u64)>),
}

pub(crate) type UnwinderThread = WorkerThread<UnwinderCommand, UnwindRequest>;

/// Starts the thread and its worker. Call this before a command is launched, or the worker would be
/// taken for that command.
pub(crate) fn start(
    UnwinderMaps { tables, programs, labels }: UnwinderMaps,
    keep_code: bool,
    walks_runtimes: bool,
) -> Result<UnwinderThread, Limit> {
    let unwinder = Unwinder {
        tables,
        source: TableSource::new(cfg!(target_arch = "aarch64")),
        published: PublishedMappings::new(),
        generated: GeneratedPages::new(),
        live_pages: LivePages::new(),
        labels: LabelFinder::new(labels),
        walks_runtimes,
        mapped_in: LruCache::sparse(MAX_MAPPED_IN),
        runtimes: RuntimeFinder::new(programs, keep_code),
    };
    WorkerThread::start("unwind", unwinder, Unwinder::handle, |unwinder| unwinder.source.finish())
}

struct Unwinder {
    tables: KernelTables,
    source: TableSource,
    published: PublishedMappings,
    runtimes: RuntimeFinder,
    labels: LabelFinder,
    walks_runtimes: bool,
    generated: GeneratedPages,
    live_pages: LivePages,
    /// The pages of code that have been read so that they are mapped, by their pid, region and number.
    mapped_in: LruCache<(u32, u64, u64), ()>,
}

impl Unwinder {
    fn handle(&mut self, command: UnwinderCommand) -> Option<UnwindRequest> {
        match command {
            UnwinderCommand::Unwind(mut request) => {
                threads::catch_panic(|| self.unwind(&mut request));
                return Some(request);
            }
            UnwinderCommand::Outdate { pid } => self.tables.outdate(pid),
            UnwinderCommand::Forget { pid } => {
                self.published.remove(pid);
                self.tables.retract(pid);
                self.runtimes.forget(pid);
                self.labels.forget(pid);
            }
            UnwinderCommand::PrepareRuntime { pid, space } => {
                threads::catch_panic(|| self.runtimes.search(pid, &space, &[], &mut self.source));
            }
            UnwinderCommand::LoadProgram { walker } => self.runtimes.programs.load_once(walker),
            UnwinderCommand::Signal(sender) => drop(sender),
            UnwinderCommand::Close(files) => {
                self.source.close(&files);
                self.labels.close(&files);
                self.tables.remove_files(files.into_iter().map(table_source::tables_id));
            }
            UnwinderCommand::Evict(pages) => self.evict(pages),
        }
        None
    }

    fn evict(&mut self, pages: Vec<(FileId, u64)>) {
        let key = |(file, page)| page_key(table_source::tables_id(file), page * PAGE_BYTES);
        let generated = self.generated.evict(|pid| !self.published.contains(pid));
        self.tables.remove_pages(pages.into_iter().map(key).chain(generated));
        // These caches cannot tell which of their entries are still of use, and are quick to fill again.
        self.mapped_in.clear();
        self.source.clear_call_sites();
        self.runtimes.clear_mappings();
    }

    fn unwind(&mut self, request: &mut UnwindRequest) {
        let (pid, mappings) = (request.sample().header.pid, request.mappings.clone());
        // This comes first, because the process may free its functions at any moment.
        self.runtimes.read_functions(pid, &mut request.functions, &mut self.source);
        let (sample, space) = (request.sample(), &*mappings.space);
        let Some(snapshot) = &sample.stack_snapshot else { return };
        let mut walk = DeferredWalk {
            pid,
            had_mappings: sample.header.mappings_sequence != 0
                && sample.header.flags & sample_flag::OUTDATED_MAPPINGS == 0,
            generation: snapshot.header.generation,
            region_starts: Vec::new(),
        };
        if sample.is_blocked() {
            return self.walk_blocked_thread(request, &mut walk);
        }
        self.finish_walk(request, &mut walk);
        walk.region_starts.dedup();
        self.runtimes.search(pid, space, &walk.region_starts, &mut self.source);
        if self.runtimes.is_starting(pid) {
            // Mappings that look outdated bring another deferred walk, and so another inspection.
            walk.generation.code_pages = 0;
        }
        if request.sample().header.end() == WalkEnd::Failed(UnwindError::UnreadableStack)
            && space.region_count() > MAX_REGIONS
        {
            self.prefetch_small_libraries(space, &mut walk);
        }
        if let Some(parts) = self.published.update(&walk, &mappings, &mut self.source) {
            self.tables.publish(pid, &parts);
            if self.labels.search(&walk, space, &mut self.source) {
                // That brings another deferred walk, and so another search.
                self.tables.outdate(pid);
            }
        }
    }

    fn live_walk<'a>(
        &'a mut self,
        space: &'a AddressSpace,
        walk: &'a mut DeferredWalk,
    ) -> LiveWalk<'a> {
        let DeferredWalk { pid, had_mappings, ref mut region_starts, .. } = *walk;
        LiveWalk { unwinder: self, pid, space, region_starts, may_lack_code: had_mappings }
    }

    fn finish_walk(&mut self, request: &mut UnwindRequest, walk: &mut DeferredWalk) {
        let space = request.mappings.space.clone();
        let known = request.sample().runtime_stack.as_ref().map_or(0, |stack| stack.frames.len());
        finish_walk(HOST_ISA, request, &mut self.live_walk(&space, walk));
        self.read_new_functions(request, known);
    }

    fn walk_blocked_thread(&mut self, request: &mut UnwindRequest, walk: &mut DeferredWalk) {
        let (pid, space) = (walk.pid, request.mappings.space.clone());
        self.live_pages.begin_walk(pid, request.sample().header.time);
        let known = self.runtimes.instances(pid);
        blocked::walk(HOST_ISA, request, &known, &mut self.live_walk(&space, walk));
        if self.walks_runtimes {
            // A runtime in a file of another name is found only once a walk has met that file.
            self.runtimes.search(pid, &space, &walk.region_starts, &mut self.source);
        }
        let found = self.runtimes.instances(pid);
        if found != known {
            blocked::walk(HOST_ISA, request, &found, &mut self.live_walk(&space, walk));
        }
        self.read_new_functions(request, 0);
    }

    /// Reads the functions of a sample's frames that come after the `known` ones.
    fn read_new_functions(&mut self, request: &mut UnwindRequest, known: usize) {
        let pid = request.sample().header.pid;
        if let Some(stack) = &request.sample().runtime_stack {
            let mut functions = self.runtimes.new_functions(stack, known);
            self.runtimes.read_functions(pid, &mut functions, &mut self.source);
            request.functions.extend(functions);
        }
    }

    /// When a process's stacks are too large for a snapshot, the first sample in each of its libraries
    /// is broken. If it has many, those that are cheap get their tables now.
    fn prefetch_small_libraries(&mut self, space: &AddressSpace, walk: &mut DeferredWalk) {
        let is_small = |region: &&Region| {
            region.file.is_some() && region.end - region.start <= SMALL_LIBRARY_BYTES
        };
        for region in space.regions().filter(is_small).take(MAX_PUBLISHED_REGIONS / 2) {
            for address in
                (region.start..region.end).step_by(PAGE_BYTES as usize).chain([region.end - 1])
            {
                self.live_walk(space, walk).rule(region, address);
            }
        }
    }
}
