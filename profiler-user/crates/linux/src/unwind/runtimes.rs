//! Finds the runtimes of each process, publishes them to the BPF program, and reads their functions.
//! Only the worker looks into a binary or into a process's memory.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bpfprof_pipeline::functions::{FunctionKey, FunctionRequest, MIN_LIFETIME};
use bpfprof_pipeline::read_ahead::PausedWalk;
use bpfprof_pipeline::{CopiedMemory, FileId, RuntimeStack};
use bpfprof_runtimes::inspect::{Inspection, ValidFor, Walkable};
use lru::LruCache;
use profiler_ebpf::abi::{MAX_RUNTIME_PROCESSES, MAX_RUNTIMES, RuntimeInstance};
use rustc_hash::FxHashSet;
use serde_bytes::ByteBuf;

use super::process_files::{libc_files, opener};
use super::table_source::TableSource;
use super::worker::TableRequest;
use crate::capture::RuntimePrograms;
use crate::files::{AddressSpace, HeldFile, Region};
use crate::worker::WorkerError;

const MAX_PROCESSES: NonZeroUsize = NonZeroUsize::new(2 * MAX_RUNTIME_PROCESSES as usize).unwrap();
/// A runtime that has not initialized itself is inspected again after this long, and then after twice
/// as long each time.
const FIRST_RETRY: Duration = Duration::from_millis(2);
/// The wait stops doubling here, and the runtime is no longer taken to be starting.
const LAST_RETRY: Duration = Duration::from_secs(1);
/// The pipeline's cache has room for more functions than this.
const MAX_RECENT_FUNCTIONS: NonZeroUsize = NonZeroUsize::new(2048).unwrap();

#[derive(Default)]
struct RuntimeProcess {
    instances: Vec<RuntimeInstance>,
    /// While a runtime is not ready, the time of its last inspection and the wait until the next.
    retry: Option<(Instant, Duration)>,
    /// How many libc files it had then. A new one ends the wait.
    libc_files: usize,
    /// Whether reading the process's memory has stalled the worker, and so is not tried again.
    has_stalled: bool,
}

pub struct RuntimeFinder {
    pub programs: RuntimePrograms,
    processes: LruCache<u32, RuntimeProcess>,
    /// What was found in each mapping of a runtime's file, by its start and its sequence number. A
    /// forked child has the same ones.
    mappings: LruCache<(u64, u64), Walkable<RuntimeInstance>>,
    /// The results that hold for other processes too, by the ids of a binary and perhaps of its libc
    /// files. Their load biases count from the binary's origin.
    shared: LruCache<Vec<FileId>, Walkable<RuntimeInstance>>,
    /// The functions that have been read last, and when.
    recent_functions: LruCache<FunctionKey, Instant>,
    keep_code: bool,
}

impl RuntimeFinder {
    pub fn new(programs: RuntimePrograms, keep_code: bool) -> Self {
        Self {
            programs,
            keep_code,
            recent_functions: LruCache::sparse(MAX_RECENT_FUNCTIONS),
            processes: LruCache::sparse(MAX_PROCESSES),
            mappings: LruCache::sparse(MAX_PROCESSES),
            shared: LruCache::sparse(MAX_PROCESSES),
        }
    }

    pub fn forget(&mut self, pid: u32) {
        self.processes.pop(&pid);
        self.programs.retract(pid);
    }

    pub fn clear_mappings(&mut self) {
        self.mappings.clear();
    }

    pub fn instances(&self, pid: u32) -> Vec<RuntimeInstance> {
        self.processes.peek(&pid).map(|process| process.instances.clone()).unwrap_or_default()
    }

    /// Whether the process has a runtime that should be inspected again soon.
    pub fn is_starting(&self, pid: u32) -> bool {
        self.processes
            .peek(&pid)
            .and_then(|process| process.retry)
            .is_some_and(|(_, wait)| wait < LAST_RETRY)
    }

    /// Looks for runtimes in the regions that start at these addresses, and in the one whose file has a
    /// runtime's name, which a walk that ends in JIT code never meets.
    pub fn search(
        &mut self,
        pid: u32,
        space: &AddressSpace,
        starts: &[u64],
        source: &mut TableSource,
    ) {
        let named = space.runtime().filter(|(runtime, _)| runtime.walker().is_some());
        let regions = starts.iter().filter_map(|start| space.region_at(*start));
        for region in named.map(|(_, region)| region).into_iter().chain(regions) {
            let Some(file) = region.file.as_ref().filter(|file| !file.holds_no_runtime()) else {
                continue;
            };
            let process = self.processes.peek(&pid);
            if process.is_some_and(|process| {
                process.has_stalled
                    || process.retry.is_some_and(|(last, wait)| last.elapsed() < wait)
                        && process.libc_files == libc_files(space).len()
            }) {
                return;
            }
            let key = (region.start, region.sequence);
            let found = self
                .mappings
                .get(&key)
                .cloned()
                .unwrap_or_else(|| self.inspect(pid, space, region, file, source));
            match found {
                Walkable::NotYet => {
                    let process = self.processes.get_or_insert_mut(pid, RuntimeProcess::default);
                    process.libc_files = libc_files(space).len();
                    let retry = &mut process.retry;
                    *retry = Some((
                        Instant::now(),
                        retry.map_or(FIRST_RETRY, |(_, wait)| LAST_RETRY.min(2 * wait)),
                    ));
                    return;
                }
                Walkable::Yes(instance) => self.add(pid, space, file, instance),
                Walkable::Never if file.holds_no_runtime() => continue,
                Walkable::Never => {}
            }
            self.mappings.put(key, found);
        }
    }

    fn add(&mut self, pid: u32, space: &AddressSpace, file: &HeldFile, instance: RuntimeInstance) {
        // V8 maps a part of its binary again, which says nothing of where the rest is.
        let is_own = |region: &&Region| region.file.as_ref().is_some_and(|own| own.id == file.id);
        let Some(&Region { sequence, .. }) =
            space.region_at(instance.first_address()).filter(is_own)
        else {
            return;
        };
        let sequence_of =
            |instance: &RuntimeInstance| Some(space.region_at(instance.first_address())?.sequence);
        let (process, instance) = (
            self.processes.get_or_insert_mut(pid, RuntimeProcess::default),
            RuntimeInstance { sequence, ..instance },
        );
        process.retry = None;
        process.instances.retain(|known| sequence_of(known) == Some(known.sequence));
        if !process.instances.contains(&instance) && process.instances.len() < MAX_RUNTIMES {
            process.instances.push(instance);
            if let Some(evicted) = self.programs.publish(pid, &process.instances) {
                self.processes.pop(&evicted);
            }
        }
    }

    fn inspect(
        &mut self,
        pid: u32,
        space: &AddressSpace,
        region: &Region,
        file: &Arc<HeldFile>,
        source: &mut TableSource,
    ) -> Walkable<RuntimeInstance> {
        // This is where the file's first byte would be, if all of it were mapped as this region is.
        let origin = region.start.wrapping_sub(region.file_offset);
        let moved = |walk: Walkable<RuntimeInstance>, by: u64| {
            walk.map(|found| RuntimeInstance {
                load_bias: found.load_bias.wrapping_add(by),
                ..found
            })
        };
        let libc = libc_files(space);
        let ids = Vec::from_iter([file].into_iter().chain(&libc).map(|file| file.id));
        let key_of = |scope| match scope {
            ValidFor::File => Some(ids[..1].to_vec()),
            // The binary's id is repeated, so that this differs from the other key without a libc too.
            ValidFor::Libc => Some([&ids[..], &ids[..1]].concat()),
            ValidFor::Process => None,
        };
        let mut keys = [ValidFor::File, ValidFor::Libc].into_iter().filter_map(key_of);
        if let Some(known) = keys.find_map(|key| self.shared.get(&key).cloned()) {
            return moved(known, origin);
        }
        let request =
            TableRequest::Inspect { start: region.start, file_offset: region.file_offset };
        let found = match source.call_with(&request, &opener(pid, Some(file.clone()), libc)) {
            Ok(response) => response.inspection.filter(Inspection::is_valid),
            // Only the memory of a process can stall the worker in a file that it has inspected before.
            Err(error) if file.inspection.get().is_some() => {
                self.note_failure(pid, error);
                return Walkable::Never;
            }
            Err(_) => None,
        };
        let walk = found.as_ref().map_or(Walkable::Never, Inspection::walk);
        if let Some(key) = found.as_ref().and_then(|found| key_of(found.scope)) {
            self.shared.put(key, moved(walk.clone(), origin.wrapping_neg()));
        }
        file.is_unsupported.store(found.is_some() && walk == Walkable::Never, Ordering::Relaxed);
        // A runtime that has only just been mapped may not tell its version yet.
        if found.as_ref().is_none_or(|found| walk != Walkable::NotYet || !found.version.is_empty())
        {
            file.inspection.get_or_init(|| found);
        }
        walk
    }

    fn note_failure(&mut self, pid: u32, error: WorkerError) {
        self.processes.get_or_insert_mut(pid, RuntimeProcess::default).has_stalled |=
            error == WorkerError::TimedOut;
    }

    fn has_stalled(&self, pid: u32) -> bool {
        self.processes.peek(&pid).is_some_and(|process| process.has_stalled)
    }

    /// Returns nothing if the process cannot be read, and the walk then fails.
    pub fn read_ahead(
        &mut self,
        pid: u32,
        walk: PausedWalk,
        stack: &[(u64, Vec<u64>)],
        source: &mut TableSource,
    ) -> CopiedMemory {
        let as_bytes =
            |(start, words): &(_, Vec<u64>)| (*start, ByteBuf::from(bytemuck::cast_slice(words)));
        let walk = ByteBuf::from(bytemuck::bytes_of(&walk));
        let request = TableRequest::ReadAhead { walk, stack: stack.iter().map(as_bytes).collect() };
        let memory = self.call_about(pid, &request, source).memory;
        CopiedMemory(memory.into_iter().map(|(start, bytes)| (start, bytes.into_vec())).collect())
    }

    /// Makes a request that reads a process's memory. The response is empty if the process has stalled the worker.
    pub(super) fn call_about(
        &mut self,
        pid: u32,
        request: &TableRequest,
        source: &mut TableSource,
    ) -> super::worker::TableResponse {
        if self.has_stalled(pid) {
            return Default::default();
        }
        let response = source.call_with(request, &opener(pid, None, Vec::new()));
        response.map_err(|error| self.note_failure(pid, error)).unwrap_or_default()
    }

    /// Returns the requests for the functions of a deferred walk's frames, from the `first` on, that have not been
    /// read lately. The pipeline had not seen these frames when it made its own requests.
    pub fn new_functions(&mut self, stack: &RuntimeStack, first: usize) -> Vec<FunctionRequest> {
        let request = |frame| FunctionRequest {
            instance: *stack.instance_of(frame),
            frame: *frame,
            response: None,
        };
        let mut requests = Vec::from_iter(stack.frames.iter().skip(first).map(request));
        let mut met = FxHashSet::default();
        requests.retain(|FunctionRequest { instance, frame, .. }| {
            let key = FunctionKey::of(instance, frame);
            self.recent_functions.get(&key).is_none_or(|read| read.elapsed() > MIN_LIFETIME)
                && met.insert(key)
        });
        requests
    }

    /// Fills in the responses. A function that stays unknown is counted in the summary.
    pub fn read_functions(
        &mut self,
        pid: u32,
        requests: &mut [FunctionRequest],
        source: &mut TableSource,
    ) {
        if requests.is_empty() {
            return;
        }
        let as_bytes = |FunctionRequest { instance, frame, .. }: &FunctionRequest| {
            [bytemuck::bytes_of(instance), bytemuck::bytes_of(frame)].map(ByteBuf::from)
        };
        let request = TableRequest::Functions {
            frames: requests.iter().map(as_bytes).collect(),
            keep_code: self.keep_code,
        };
        for (request, found) in
            requests.iter_mut().zip(self.call_about(pid, &request, source).functions)
        {
            if found.is_some() {
                self.recent_functions
                    .put(FunctionKey::of(&request.instance, &request.frame), Instant::now());
            }
            request.response = found;
        }
    }
}
