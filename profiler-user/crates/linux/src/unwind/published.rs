//! Decides which of a process's mappings the BPF program gets, and when it needs them again.

use std::num::NonZeroUsize;
use std::sync::Arc;

use bpfprof_pipeline::unwind::MappingsVersion;
use indexmap::IndexSet;
use lru::LruCache;
use profiler_ebpf::abi::{
    CodeRegion, DIRECTORY, Generation, MAX_PROCESSES, MAX_REGIONS, ProcessMappings,
};
use rustc_hash::FxBuildHasher;

use super::table_source::TableSource;
use crate::files::HeldFile;

/// The BPF program's binary search compares addresses as signed numbers, so no region may end above
/// this. That leaves out only the vsyscall page.
const MAX_ADDRESS: u64 = i64::MAX as u64;
/// The BPF program knows at most this many regions of one process.
pub const MAX_PUBLISHED_REGIONS: usize = 16 * MAX_REGIONS;

/// What a deferred walk has shown about its process.
pub struct DeferredWalk {
    pub pid: u32,
    /// Whether the BPF program had current mappings of the process.
    pub had_mappings: bool,
    pub generation: Generation,
    /// The start of the region of each frame that userspace found.
    pub region_starts: Vec<u64>,
}

/// What was last published for one process.
#[derive(Default)]
struct Published {
    generation: Generation,
    sequence: u64,
    /// The starts of the published regions, in the order in which walks first met them.
    region_starts: IndexSet<u64, FxBuildHasher>,
}

pub struct PublishedMappings(LruCache<u32, Published>);

impl PublishedMappings {
    pub fn new() -> Self {
        Self(LruCache::sparse(const { NonZeroUsize::new(4 * MAX_PROCESSES as usize).unwrap() }))
    }

    pub fn contains(&self, pid: u32) -> bool {
        self.0.contains(&pid)
    }

    pub fn remove(&mut self, pid: u32) {
        self.0.pop(&pid);
    }

    /// Returns the parts of the mappings to publish after a deferred walk, or `None` if the BPF program
    /// has them already. A process with more than [`MAX_REGIONS`] regions gets those that its walks meet.
    pub fn update(
        &mut self,
        walk: &DeferredWalk,
        &MappingsVersion { sequence, ref space }: &MappingsVersion<Arc<HeldFile>>,
        source: &mut TableSource,
    ) -> Option<Vec<ProcessMappings>> {
        let (published, generation) =
            (self.0.get_or_insert_mut(walk.pid, Published::default), walk.generation);
        let (starts, is_complete) =
            (&mut published.region_starts, space.region_count() <= MAX_REGIONS);
        let mut has_changed = !walk.had_mappings
            || (published.generation, published.sequence) != (generation, sequence);
        if published.sequence != sequence {
            starts.retain(|start| {
                space.region_at(*start).is_some_and(|region| region.start == *start)
            });
        }
        (published.generation, published.sequence) = (generation, sequence);
        let all_starts =
            is_complete.then(|| Vec::from_iter(space.regions().map(|region| region.start)));
        for start in all_starts.as_ref().unwrap_or(&walk.region_starts) {
            has_changed |= starts.insert(*start);
        }
        starts.drain(..starts.len().saturating_sub(MAX_PUBLISHED_REGIONS));
        if !has_changed {
            return None;
        }

        let wanted = starts.iter().filter_map(|start| space.region_at(*start));
        let mut regions =
            Vec::from_iter(wanted.filter(|region| region.end <= MAX_ADDRESS).map(|region| {
                let (file, file_offset) = source.tables_of(walk.pid, space, region);
                CodeRegion { start: region.start, end: region.end, file_offset, file }
            }));
        regions.sort_by_key(|region| region.start);
        let part = |regions| ProcessMappings {
            generation,
            sequence,
            is_complete: is_complete.into(),
            regions,
        };
        Some(split(&regions).into_iter().map(part).collect())
    }
}

/// Returns the regions of each part. See [`profiler_ebpf::abi::mappings_key`].
fn split(regions: &[CodeRegion]) -> Vec<[CodeRegion; MAX_REGIONS]> {
    const EMPTY: CodeRegion =
        CodeRegion { start: MAX_ADDRESS, end: MAX_ADDRESS, file_offset: 0, file: 0 };
    let padded = |part: &[CodeRegion]| {
        std::array::from_fn(|index| part.get(index).copied().unwrap_or(EMPTY))
    };
    if regions.len() <= MAX_REGIONS {
        return vec![padded(regions)];
    }
    let parts = regions.chunks(MAX_REGIONS);
    let directory = Vec::from_iter((1..).zip(parts.clone()).map(|(number, part)| CodeRegion {
        start: part[0].start,
        end: part[part.len() - 1].end,
        file_offset: number,
        file: DIRECTORY,
    }));
    [&directory[..]].into_iter().chain(parts).map(padded).collect()
}
