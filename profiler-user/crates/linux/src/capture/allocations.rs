//! The userspace side of the maps of the allocation probes.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::Result;
use aya::maps::{Array, Map, MapData, PerCpuArray};
use bpfprof_binary::probes::Site;
use profiler_ebpf::abi::{
    AllocationSampling, CpuCounters, LiveAllocation, MAX_LIVE_ALLOCATIONS, PROBE_ADDRESSES,
};
use rustc_hash::FxHashSet;

use super::linker::Linker;
use super::syscall;

pub struct AllocationMaps {
    sampling: Array<MapData, [u64; 3]>,
    stepped: Array<MapData, [u8; PROBE_ADDRESSES]>,
    counters: PerCpuArray<MapData, [u8; size_of::<CpuCounters>()]>,
    interval: u64,
    /// The kernel refuses a request for more than the machine's memory and swap.
    max_bytes: u64,
}

/// The sampled blocks that have not been freed.
pub struct LiveAllocations(OwnedFd);

impl AllocationMaps {
    /// `interval` is the mean number of bytes between two samples.
    pub(super) fn new(linker: &Linker, interval: u64) -> Result<(Self, LiveAllocations)> {
        let data = |name| anyhow::Ok(MapData::from_fd(linker.map(name)?.try_clone_to_owned()?)?);
        let memory = rustix::system::sysinfo();
        let maps = Self {
            sampling: Map::Array(data("ALLOCATION_SAMPLING")?).try_into()?,
            stepped: Map::Array(data("STEPPED_PROBES")?).try_into()?,
            counters: Map::PerCpuArray(data("COUNTERS")?).try_into()?,
            interval,
            max_bytes: (memory.totalram + memory.totalswap) * u64::from(memory.mem_unit),
        };
        Ok((maps, LiveAllocations(linker.map("LIVE_ALLOCATIONS")?.try_clone_to_owned()?)))
    }

    /// Has allocations sampled at the interval after it has been halved `shift` times, or with `None`, not at all.
    pub fn set_sampling(&mut self, shift: Option<u64>) {
        let max_bytes = shift.map_or(0, |_| self.max_bytes);
        let sampling =
            AllocationSampling { interval: self.interval, shift: shift.unwrap_or(0), max_bytes };
        // Reading or writing an existing element of an array map cannot fail.
        let _ = self.sampling.set(0, bytemuck::cast::<_, [u64; 3]>(sampling), 0);
    }

    /// Has the hits of these sites counted by what each costs.
    pub fn note_sites(&mut self, sites: &[Site]) {
        let Ok(mut stepped) = self.stepped.get(&0, 0) else { return };
        for site in sites.iter().filter(|site| site.is_stepped && !site.role.is_return()) {
            stepped[site.file_offset as usize % PROBE_ADDRESSES] = 1;
        }
        let _ = self.stepped.set(0, stepped, 0);
    }

    /// Returns the counters of each CPU.
    pub fn counters(&self) -> Vec<CpuCounters> {
        self.counters
            .get(&0, 0)
            .iter()
            .flat_map(|values| values.iter())
            .map(|bytes| bytemuck::pod_read_unaligned(bytes))
            .collect()
    }
}

impl LiveAllocations {
    pub fn ids(&self) -> std::io::Result<FxHashSet<u64>> {
        let mut keys = bytemuck::zeroed_vec::<LiveAllocation>(MAX_LIVE_ALLOCATIONS as usize);
        let mut ids = vec![0u64; keys.len()];
        let length = syscall::read_all(self.0.as_fd(), &mut keys, &mut ids)?;
        Ok(ids[..length].iter().copied().collect())
    }
}
