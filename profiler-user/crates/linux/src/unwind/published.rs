//! Decides which of a process's mappings the BPF program gets, and when it needs them again.

use std::num::NonZeroUsize;
use std::sync::Arc;

use bpfprof_pipeline::unwind::MappingsVersion;
use lru::LruCache;
use profiler_ebpf::abi::{CodeRegion, Interpreter, MAX_PROCESSES, MAX_REGIONS, ProcessMappings};

use super::table_source::TableSource;
use crate::files::HeldFile;

/// The BPF program's binary search compares addresses as signed numbers, so no region may end above
/// this. That leaves out only the vsyscall page.
const MAX_ADDRESS: u64 = i64::MAX as u64;

/// What a deferred walk has shown about its process.
pub struct DeferredWalk {
    pub pid: u32,
    /// Whether the BPF program had current mappings of the process.
    pub had_mappings: bool,
    /// See [`ProcessMappings::generation`].
    pub generation: u64,
    /// The start of the region of each frame that userspace found.
    pub region_starts: Vec<u64>,
}

/// What was last published for one process.
#[derive(Default)]
struct Published {
    generation: u64,
    sequence: u64,
    /// The starts of the published regions, in the order in which walks first met them.
    region_starts: Vec<u64>,
    interpreter: Option<Interpreter>,
}

pub struct PublishedMappings(LruCache<u32, Published>);

impl PublishedMappings {
    pub fn new() -> Self {
        Self(LruCache::sparse(const { NonZeroUsize::new(4 * MAX_PROCESSES as usize).unwrap() }))
    }

    pub fn remove(&mut self, pid: u32) {
        self.0.pop(&pid);
    }

    /// Returns the mappings to publish after a deferred walk, or `None` if the BPF program has them
    /// already. A process with more than [`MAX_REGIONS`] regions gets those that its walks meet.
    pub fn update(
        &mut self,
        walk: &DeferredWalk,
        &MappingsVersion { sequence, ref space }: &MappingsVersion<Arc<HeldFile>>,
        source: &mut TableSource,
    ) -> Option<ProcessMappings> {
        let (published, generation) =
            (self.0.get_or_insert_mut(walk.pid, Published::default), walk.generation);
        let region_at = |start: &u64| space.region_at(*start);
        let mut has_changed = !walk.had_mappings
            || (published.generation, published.sequence) != (generation, sequence);
        if published.sequence != sequence {
            *published = Published::default();
        }
        (published.generation, published.sequence) = (generation, sequence);
        if published.interpreter.is_none() {
            // A walk that ends in JIT code never meets the interpreter, so the runtime's own region
            // is searched too.
            let runtime_region = space.runtime().map(|(_, region)| region);
            let mut regions = walk.region_starts.iter().filter_map(region_at).chain(runtime_region);
            published.interpreter = regions.find_map(|region| source.interpreter(region));
            has_changed |= published.interpreter.is_some();
        }
        let is_complete = space.region_count() <= MAX_REGIONS;
        let all_starts =
            is_complete.then(|| Vec::from_iter(space.regions().map(|region| region.start)));
        for start in all_starts.as_ref().unwrap_or(&walk.region_starts) {
            if !published.region_starts.contains(start) {
                published.region_starts.push(*start);
                has_changed = true;
            }
        }
        published.region_starts.drain(..published.region_starts.len().saturating_sub(MAX_REGIONS));
        if !has_changed {
            return None;
        }

        let mut regions =
            [CodeRegion { start: MAX_ADDRESS, end: MAX_ADDRESS, file_offset: 0, file: 0 };
                MAX_REGIONS];
        let wanted = published.region_starts.iter().filter_map(region_at);
        for (slot, region) in
            regions.iter_mut().zip(wanted.filter(|region| region.end <= MAX_ADDRESS))
        {
            let (file, file_offset) = source.tables_of(walk.pid, space, region);
            *slot = CodeRegion { start: region.start, end: region.end, file_offset, file };
        }
        regions.sort_by_key(|region| region.start);
        let interpreter = published.interpreter.unwrap_or_default();
        Some(ProcessMappings {
            generation,
            sequence,
            is_complete: is_complete.into(),
            interpreter,
            regions,
        })
    }
}
