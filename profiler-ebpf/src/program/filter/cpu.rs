//! The filter by CPU, for the probes that no perf event of a CPU drives. It is also their switch.

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;

/// For each CPU, nonzero while it is sampled.
#[map]
static SAMPLED_CPUS: Array<u32> = Array::with_max_entries(1, 0);

#[inline(always)]
pub fn allows(cpu: u32) -> bool {
    SAMPLED_CPUS.get(cpu).is_some_and(|is_sampled| *is_sampled != 0)
}
