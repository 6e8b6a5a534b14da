//! Loads the BPF program, opens the perf events, and drains the kernel's buffers into [`Record`]s.

mod allocations;
mod btf;
mod chunks;
mod cpu;
mod event;
mod event_time;
pub mod features;
mod interrupts;
mod kallsyms;
mod kernel_offsets;
mod kernel_symbols;
mod linker;
mod loading;
mod object;
mod off_cpu;
mod perf;
mod pid_filter;
mod probes;
mod program;
mod records;
mod ring_allocator;
mod rings;
mod runtime_programs;
mod sideband;
mod syscall;
mod tables;
mod totals;
mod uprobes;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use bpfprof_profile::{Handler, Rate, SampleTypes, Warning};
use tokio::sync::Notify;

pub(crate) use allocations::{AllocationMaps, LiveAllocations};
pub use event::{Counter, NamedFunction, SamplingEvent};
pub use interrupts::IrqTracing;
pub(crate) use kallsyms::Kallsyms;
pub(crate) use kernel_symbols::KernelSymbolLookup;
pub(crate) use off_cpu::TrackedThreads;
pub use pid_filter::PidFilter;
pub use program::Program;
pub use records::Record;
pub(crate) use runtime_programs::RuntimePrograms;
pub(crate) use sideband::SidebandRecord;
pub(crate) use sideband::kernel_code;
pub(crate) use tables::{KernelTables, LabelSourcesMap, UnwinderMaps};
pub use totals::Totals;
pub(crate) use uprobes::{Uprobe, UprobePrograms};

use crate::containers::Hierarchy;
use crate::filter::{Target, TargetRequest, cpus};
use cpu::Cpu;

pub struct CaptureOptions<'a> {
    pub target: &'a Target,
    /// The cgroup hierarchies in which each sample gets an id.
    pub hierarchies: &'a [Hierarchy],
    /// With `None`, the best event that the host has is used.
    pub event: Option<SamplingEvent>,
    pub rate: Rate,
    pub sample_types: SampleTypes,
    /// Whether to sample the code that ends each sleep.
    pub wakers: bool,
    /// If allocations are sampled, the mean number of bytes between two samples.
    pub allocation_interval: Option<u64>,
    pub irq_tracing: IrqTracing,
    /// Whether to unwind by tables, and not by frame pointers alone.
    pub use_tables: bool,
    /// Whether to leave user stacks to `bpf_get_stack`, even where our own walker is safe.
    pub kernel_walker: bool,
    /// Whether to load the programs that log.
    pub verbose: bool,
}

impl<'a> CaptureOptions<'a> {
    /// Returns the options for sampling `cpu-clock` and nothing else.
    pub fn cpu_clock(target: &'a Target, rate: Rate) -> Self {
        Self {
            target,
            hierarchies: &[],
            event: Some(SamplingEvent::CLOCK),
            rate,
            sample_types: SampleTypes::default(),
            wakers: false,
            allocation_interval: None,
            irq_tracing: IrqTracing::Off,
            use_tables: true,
            kernel_walker: false,
            verbose: false,
        }
    }
}

pub struct Capture {
    pub program: Program,
    pub event: SamplingEvent,
    /// What the user should know about the choices that were made for this host.
    pub notices: Vec<Warning>,
    /// This is signalled when a buffer should be drained.
    pub wake: Arc<Notify>,
    pub(crate) has_wakers: bool,
    rate: Rate,
    request: TargetRequest,
    cpus: BTreeMap<u32, Cpu>,
    ring_bytes: u32,
    is_sampling: bool,
    /// The busy time of the CPUs when sampling began, and once it has ended, how much that grew.
    busy_nanoseconds: u64,
    /// Records to deliver as if these CPUs had written them.
    #[cfg(test)]
    pub replayed: Vec<(u32, Vec<u8>)>,
}

impl Capture {
    /// Starts the side-band records. Sampling waits for [`Self::set_sampling`].
    pub fn open(options: &CaptureOptions) -> Result<Self> {
        let mut notices = Vec::new();
        let online: Vec<u32> = cpus::online()?.iter().collect();
        let event = match &options.event {
            Some(probe @ (SamplingEvent::Tracepoint(_) | SamplingEvent::Uprobe(_))) => {
                probe.clone()
            }
            requested => {
                let requested = requested.as_ref().and_then(SamplingEvent::counter);
                SamplingEvent::Counter(event::counter::choose(
                    requested,
                    options.rate,
                    &online,
                    &mut notices,
                )?)
            }
        };
        let mut capture = Self {
            program: Program::load(options, &event, &mut notices)?,
            event,
            notices,
            wake: Arc::default(),
            has_wakers: options.wakers,
            rate: options.rate,
            request: options.target.request.clone(),
            cpus: BTreeMap::new(),
            ring_bytes: rings::bytes_for(options),
            is_sampling: false,
            busy_nanoseconds: 0,
            #[cfg(test)]
            replayed: Vec::new(),
        };
        capture.add_cpus(&online)?;
        Ok(capture)
    }

    fn add_cpus(&mut self, numbers: &[u32]) -> Result<()> {
        let new = numbers.iter().copied().filter(|cpu| !self.cpus.contains_key(cpu));
        // A thread that left a sampled CPU may come back on any CPU, which then sends its wait.
        let (with_ring, others): (Vec<u32>, Vec<u32>) =
            new.partition(|cpu| self.request.allows_cpu(*cpu) || self.program.off_cpu.is_some());
        let rings = self.program.add_rings(&with_ring, self.ring_bytes)?;
        let rings = rings.into_iter().map(Some).chain(std::iter::repeat_with(|| None));
        for (number, ring) in with_ring.into_iter().chain(others).zip(rings) {
            self.cpus.insert(number, Cpu::new(number, ring, &self.wake)?);
        }
        for (number, cpu) in self.cpus.iter_mut().filter(|(number, _)| numbers.contains(number)) {
            let event = self
                .event
                .counter()
                .filter(|counter| self.request.allows_cpu(*number) && counter.counts_on(*number));
            cpu.open_events(event, self.rate, &self.program, &self.wake)?;
            cpu.set_sampling(self.is_sampling);
            self.program.off_cpu.iter_mut().try_for_each(|probes| probes.add_cpu(*number))?;
        }
        Ok(())
    }

    pub fn set_sampling(&mut self, on: bool) {
        self.busy_nanoseconds = self.busy_since(if on { 0 } else { self.busy_nanoseconds });
        self.is_sampling = on;
        self.program.irq_tracer.set_timing(on);
        self.cpus.values_mut().for_each(|cpu| cpu.set_sampling(on));
    }

    /// Only cycles need this, to be turned into time.
    fn busy_since(&self, earlier: u64) -> u64 {
        if !self.event.counter().is_some_and(Counter::is_all_cycles) {
            return 0;
        }
        crate::procfs::cpu_time::busy_nanoseconds(|cpu| self.cpus.contains_key(&cpu))
            .saturating_sub(earlier)
    }

    /// Turns on or off the probes that no counter drives.
    pub(crate) fn set_tracking(&mut self, on: bool) {
        self.program.set_sampled_cpus(|cpu| on && self.request.allows_cpu(cpu));
    }

    /// Passes on perf's records of mappings, execs, forks and exits, with their times. They are in order within each
    /// buffer, but not across buffers.
    pub(crate) fn drain_sideband(&mut self, mut take: impl FnMut(u64, SidebandRecord)) {
        self.cpus.values_mut().for_each(|cpu| cpu.drain_sideband(&mut take));
    }

    /// Like [`Self::drain_sideband`], for the records of the BPF program.
    pub fn drain_rings(&mut self, mut take: impl FnMut(u64, Record)) {
        self.cpus.values_mut().for_each(|cpu| cpu.drain_ring(self.ring_bytes, &mut take));
        #[cfg(test)]
        for (cpu, bytes) in &self.replayed {
            let (time, record) = records::RecordParser::default().parse(*cpu, bytes).unwrap();
            take(time, record);
        }
        self.program.flush_log();
    }

    /// Opens events on the CPUs that have come online. Returns whether there were any, in which case
    /// the records of what was mapped on them meanwhile are missing.
    pub(crate) fn add_new_cpus(&mut self) -> bool {
        let online = cpus::online().unwrap_or_default();
        let lacks_events =
            |number: &u32| self.cpus.get_mut(number).is_none_or(|cpu| !cpu.is_alive());
        let new: Vec<u32> = online.iter().filter(lacks_events).collect();
        // A CPU may go offline again while it is being added. It is tried again at the next call.
        if let Err(error) = self.add_cpus(&new) {
            log::debug!("cannot add a CPU: {error:#}");
        }
        !new.is_empty()
    }

    /// Returns the times of the interrupt handlers, if they are being timed.
    pub fn handlers(&self) -> Vec<Handler> {
        self.program.irq_tracer.handlers(|cpu| self.request.allows_cpu(cpu))
    }

    pub fn bytes_of_rings(&self) -> u64 {
        self.cpus.values().filter(|cpu| cpu.has_ring()).count() as u64 * u64::from(self.ring_bytes)
    }

    /// Unmaps the rings, which is quick. No sample can be read after this.
    pub fn close_rings(&mut self) {
        self.cpus.values_mut().for_each(Cpu::close_ring);
    }

    pub fn totals(&self) -> Totals {
        let busy_nanoseconds = if self.is_sampling {
            self.busy_since(self.busy_nanoseconds)
        } else {
            self.busy_nanoseconds
        };
        let mut totals = Totals { busy_nanoseconds, ..Totals::default() };
        for (number, counters) in self.program.counters() {
            totals.runs += counters.runs;
            totals.cycles += counters.periods;
            totals.deferred += counters.deferred;
            totals.untracked_switches += counters.untracked_switches;
            totals.lost_records += counters.lost_records;
            totals.sent += counters.sent;
            totals.dropped += counters.dropped;
            totals.bpf_nanoseconds += counters.nanoseconds;
            if let Some((cpu, counter)) = self.cpus.get(&number).zip(self.event.counter()) {
                let missed = cpu.event_times().missed(counter, self.rate, &counters);
                totals.skipped += missed.skipped;
                totals.throttled += missed.throttled;
                totals.multiplexed += missed.multiplexed;
            }
        }
        // A timer that fires a little late now and then leaves a gap under 1%, which harms nothing.
        if totals.skipped * 100 < totals.runs {
            totals.skipped = 0;
        }
        if let (Some(tracepoint), Rate::Period(hits)) = (&self.program.tracepoint, self.rate) {
            totals.skipped = tracepoint.missed_hits() / hits;
        }
        totals
    }
}
