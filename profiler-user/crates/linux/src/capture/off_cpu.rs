//! The maps of the off-CPU probe.

use anyhow::Result;
use aya::Ebpf;
use aya::maps::{Array, HashMap, MapData};
use bpfprof_profile::{SampleType, SampleTypes};
use profiler_ebpf::abi::{MAX_TRACKED_THREADS, OffCpuRecord, TrackedThread};

use super::loading::take_map;

pub struct OffCpuMaps {
    tracked_cpus: Array<MapData, u32>,
    threads: HashMap<MapData, u64, [u8; size_of::<TrackedThread>()]>,
}

impl OffCpuMaps {
    /// Returns the capacity of the `THREADS` map. A map cannot be empty, even if it is not used.
    pub fn thread_capacity(sample_types: SampleTypes) -> u32 {
        if sample_types.contains(SampleType::OffCpu) { MAX_TRACKED_THREADS } else { 1 }
    }

    /// Returns `None` if the probe is not among `sample_types`.
    pub fn take(ebpf: &mut Ebpf, sample_types: SampleTypes) -> Result<Option<Self>> {
        if !sample_types.contains(SampleType::OffCpu) {
            return Ok(None);
        }
        let mut take = |name| take_map(ebpf, name);
        Ok(Some(Self {
            tracked_cpus: take("TRACKED_CPUS")?.try_into()?,
            threads: take("THREADS")?.try_into()?,
        }))
    }

    /// Chooses the CPUs on which a thread that is switched out starts to be timed.
    pub fn track_cpus(&mut self, is_tracked: impl Fn(u32) -> bool) {
        for cpu in 0..self.tracked_cpus.len() {
            // Writing an existing element of an array map cannot fail.
            let _ = self.tracked_cpus.set(cpu, u32::from(is_tracked(cpu)), 0);
        }
    }

    /// Returns the times of every living thread. One that is off the CPU counts as back at `end`.
    pub fn living_threads(&self, end: u64) -> Vec<OffCpuRecord> {
        let record = |(_, bytes): (u64, [u8; size_of::<TrackedThread>()])| {
            let mut record = bytemuck::pod_read_unaligned::<TrackedThread>(&bytes).record;
            record.switch_in(end);
            record
        };
        // A thread that exits during the iteration is skipped here, and has sent its exit record.
        self.threads.iter().flatten().map(record).collect()
    }
}
