//! The userspace side of the off-CPU probes: their maps, the interrupts that they may need, and the listing of threads.

use std::io::{BufReader, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use aya::maps::MapData;
use bpfprof_pipeline::{RawSample, SampledWait, StackSnapshot};
use bpfprof_profile::{SampleType, SampleTypes};
use bytemuck::Zeroable;
use memmap2::{Mmap, MmapOptions};
use perf_event_open_sys::bindings as sys;
use profiler_ebpf::abi::{ListedThread, MAX_TRACKED_THREADS, SampleHeader, TrackedThread, WalkEnd};

use super::linker::Linker;
use super::perf::{self, PerfEvent};
use super::probes::{AttachedProbe, SELF_INTERRUPT};
use super::syscall::{self, ProgramKind};

pub struct OffCpuProbes {
    threads: OwnedFd,
    iterator: OwnedFd,
    /// The map of the events by which each CPU interrupts itself, if the kernel needs them, and their buffers.
    self_interrupts: Option<OwnedFd>,
    buffers: Vec<Mmap>,
}

/// Tells whether a thread is still in a wait.
pub struct TrackedThreads(aya::maps::HashMap<MapData, u64, [u8; size_of::<TrackedThread>()]>);

impl TrackedThreads {
    pub fn is_still_in(&self, wait: &SampledWait) -> bool {
        // A thread that has exited has no entry.
        let now = self
            .0
            .get(&wait.task, 0)
            .map(|bytes| bytemuck::pod_read_unaligned::<TrackedThread>(&bytes).wait);
        now.is_ok_and(|now| now.is_open() && now.switched_out == wait.record.switched_out)
    }
}

impl OffCpuProbes {
    /// Returns the capacity of the `THREADS` map. A map cannot be empty, even if it is not used.
    pub fn thread_capacity(sample_types: SampleTypes) -> u32 {
        if sample_types.contains(SampleType::OffCpu) { MAX_TRACKED_THREADS } else { 1 }
    }

    /// `task_iterator` is the BTF id of the kernel's `bpf_iter_task`.
    pub fn new(linker: &Linker, probes: &[AttachedProbe], task_iterator: u32) -> Result<Self> {
        let programs = linker.load(&[("list_thread", ProgramKind::Iterator(task_iterator))])?;
        let needs_interrupts = probes.iter().any(|probe| probe.tracepoint == SELF_INTERRUPT);
        Ok(Self {
            threads: linker.map("THREADS")?.try_clone_to_owned()?,
            iterator: syscall::link_iterator(programs[0].as_fd())
                .context("cannot make the task iterator")?,
            self_interrupts: needs_interrupts
                .then(|| anyhow::Ok(linker.map("SELF_INTERRUPTS")?.try_clone_to_owned()?))
                .transpose()?,
            buffers: Vec::new(),
        })
    }

    pub fn tracked_threads(&self) -> Result<TrackedThreads> {
        Ok(TrackedThreads(
            aya::maps::Map::HashMap(MapData::from_fd(self.threads.try_clone()?)?).try_into()?,
        ))
    }

    /// Prepares a CPU that has come online.
    pub fn add_cpu(&mut self, cpu: u32) -> Result<()> {
        let Some(map) = &self.self_interrupts else { return Ok(()) };
        let mut attributes =
            perf::attributes(sys::PERF_TYPE_SOFTWARE, sys::PERF_COUNT_SW_BPF_OUTPUT.into());
        // The kernel raises the interrupt to wake the buffer's readers, of which there are none.
        (attributes.sample_type, attributes.__bindgen_anon_1.sample_period) =
            (sys::PERF_SAMPLE_RAW as u64, 1);
        attributes.__bindgen_anon_2.wakeup_events = 1;
        let event = PerfEvent::open(attributes, cpu)
            .map_err(|error| super::Counter::CLOCK.explain(error))?;
        // SAFETY: the buffer is never read. Since it is mapped read-only, the kernel overwrites it and it never fills.
        self.buffers.push(unsafe {
            MmapOptions::new().len(2 * rustix::param::page_size()).map(event.as_fd().as_raw_fd())
        }?);
        Ok(syscall::insert_descriptor(map.as_fd(), cpu, event.as_fd())?)
    }

    /// Returns a sample for each of the target's threads. Those that were not tracked are from now on.
    pub fn list_threads(&self) -> std::io::Result<Vec<RawSample>> {
        let mut output =
            BufReader::new(std::fs::File::from(syscall::open_iterator(self.iterator.as_fd())?));
        let (mut listed, mut samples) = (ListedThread::zeroed(), Vec::new());
        loop {
            let (head, frames) = bytemuck::bytes_of_mut(&mut listed)
                .split_at_mut(std::mem::offset_of!(ListedThread, frames));
            match output.read_exact(head) {
                Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => {
                    return Ok(samples);
                }
                result => result?,
            }
            let header: SampleHeader =
                bytemuck::pod_read_unaligned(&head[..size_of::<SampleHeader>()]);
            output.read_exact(&mut frames[..8 * usize::from(header.kernel_frames)])?;
            let ListedThread { header, wait: record, task, thread_pointer, snapshot, .. } = listed;
            samples.push(RawSample {
                header,
                sample_type: SampleType::OffCpu,
                cpu: record.cpu as u32,
                addresses: listed.frames[..header.kernel_frames.into()].to_vec(),
                walked_in_kernel: 0,
                stack_snapshot: (header.end() == WalkEnd::Deferred)
                    .then(|| StackSnapshot { header: snapshot, memory: Vec::new() }.into()),
                runtime_stack: None,
                wait: Some(SampledWait { record, range: 0..0, task, thread_pointer }.into()),
                labels: Default::default(),
            });
        }
    }
}
