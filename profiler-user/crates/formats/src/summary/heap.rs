//! What the summary says of allocations.

use bpfprof_profile::text::ratio;
use bpfprof_profile::{AllocationProbes, Profile, SampleType, StackEnd};
use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Heap {
    pub allocated_bytes: u64,
    /// This is `None` if not every `free` was seen.
    pub retained_bytes: Option<u64>,
    /// The share of the allocated bytes whose stacks are complete.
    pub complete_stacks: Option<f64>,
    #[serde(flatten)]
    pub probes: AllocationProbes,
}

impl Heap {
    /// Returns `None` unless the profile was recorded with `--alloc`.
    pub fn of(profile: &Profile) -> Option<Self> {
        let (probes, rows) = (profile.recording.allocation_probes.clone()?, profile.rows.iter());
        let total = |sample_type| rows.clone().map(|row| row.values[sample_type]).sum();
        let complete = rows.clone().filter(|row| profile.stacks[row.stack].end == StackEnd::Root);
        let allocated_bytes = total(SampleType::AllocatedBytes);
        Some(Self {
            allocated_bytes,
            retained_bytes: profile
                .recording
                .has_sample_type(SampleType::RetainedBytes)
                .then(|| total(SampleType::RetainedBytes)),
            complete_stacks: ratio(
                complete.map(|row| row.values[SampleType::AllocatedBytes]).sum(),
                allocated_bytes,
            ),
            probes,
        })
    }
}
