//! The output of the pipeline: samples, and the sinks that take them.

use std::sync::Arc;

use bpfprof_profile::{Id, Labels, SampleType, Stack};
use profiler_ebpf::abi::CgroupIds;

use crate::{RuntimeLabel, SampledWait, ServiceName, WalkOutcome};

/// Where finished samples go. A sink serves one interval, and the locations in its stacks are those
/// of that interval's profile.
pub trait SampleSink {
    /// Stores a sample. If the sink returns an id, a later sample of the same type with the same
    /// stack may come with that id in place of its frames.
    fn add(&mut self, sample: Sample) -> Option<Id<Stack>>;

    /// Takes the time for which a thread has had a CPU in this interval, as the off-CPU probes measure it.
    fn add_time_on_cpu(&mut self, _tid: u32, _nanoseconds: u64) {}
}

pub struct Sample {
    /// Nanoseconds on `CLOCK_MONOTONIC`.
    pub time: u64,
    pub cpu: u32,
    pub task: SampledTask,
    pub stack: SampleStack,
    pub sample_type: SampleType,
    /// What the sample stands for, in the unit of its type. For a CPU sample, this is its period.
    pub value: u64,
    /// In a sample of time off the CPU, this takes the place of the value.
    pub wait: Option<Box<SampledWait>>,
}

pub enum SampleStack {
    /// The stack's frames, and how its walk ended. `Stack::end` is not set until the stack has
    /// symbols.
    Frames(Stack, WalkOutcome),
    /// An id that [`SampleSink::add`] returned.
    Known(Id<Stack>),
}

/// A thread as the kernel described it in a sample. Its container may not be known yet.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct SampledTask {
    pub pid: u32,
    pub tid: u32,
    /// The two names are padded with NUL bytes.
    pub process_name: [u8; 16],
    pub thread_name: [u8; 16],
    /// The file name of the process's executable.
    pub executable: Option<Arc<str>>,
    pub cgroups: CgroupIds,
    /// The language runtime of the process.
    pub runtime: Option<RuntimeLabel>,
    pub service_name: Option<ServiceName>,
    pub labels: Labels,
}
