//! Loads the BPF program, opens the perf events and drains the kernel's buffers into [`Event`]s.
//! Talks to the kernel, and imports `target` and `profile`.

mod btf;
mod chunks;
mod circle;
mod counter;
mod cpu;
mod describer;
mod event;
pub mod host;
mod interrupts;
mod layout;
mod loading;
mod marks;
mod object;
mod perf;
mod pmu;
mod program;
mod rings;
mod sideband;
mod switches;
mod syscall;
mod tables;
mod timeline;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use profiler_ebpf::wire::Blocked;
use tokio::sync::Notify;

pub use counter::Counter;
pub use describer::Describer;
pub use event::{Event, FileKey, Interpreted, Mapping, Sample, Unwalked};
pub use interrupts::Tracing;
pub use marks::Marks;
pub use program::Program;
pub use tables::Tables;
pub use timeline::{Timeline, now};

use bpfprof_profile::{Handler, Rate, Warning};

use crate::target::{Hierarchy, Target, cpus};
use cpu::Cpu;

pub struct Settings<'a> {
    pub target: &'a Target,
    pub hierarchies: &'a [Hierarchy],
    /// `None` picks the best one that the host has.
    pub counter: Option<Counter>,
    pub rate: Rate,
    pub tracing: Tracing,
    pub use_tables: bool,
    pub off_cpu: bool,
    /// Leave user stacks to the kernel's walker, even where ours is safe.
    pub kernel_walker: bool,
    pub verbose: bool,
}

impl<'a> Settings<'a> {
    /// The clock, and the defaults.
    pub fn plain(target: &'a Target, rate: Rate) -> Self {
        Self {
            target,
            hierarchies: &[],
            counter: Some(Counter::CLOCK),
            rate,
            tracing: Tracing::Off,
            use_tables: true,
            off_cpu: false,
            kernel_walker: false,
            verbose: false,
        }
    }
}

/// What the kernel counted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub runs: u64,
    /// Samples that passed the filter and reached us.
    pub sent: u64,
    /// Samples that passed the filter and found their ring full.
    pub dropped: u64,
    /// Samples that were due, for which the kernel never ran the program.
    pub skipped: u64,
    /// Samples whose walk the kernel left to us.
    pub deferred: u64,
    /// Switches of threads that there was no room to follow.
    pub unfollowed: u64,
    /// Records other than samples that found their ring full.
    pub lost_records: u64,
    pub bpf_nanoseconds: u64,
}

pub struct Capture {
    pub program: Program,
    pub counter: Counter,
    pub notices: Vec<Warning>,
    /// Signalled when a buffer wants draining.
    pub wake: Arc<Notify>,
    rate: Rate,
    sampled: crate::target::Request,
    cpus: BTreeMap<u32, Cpu>,
    ring_bytes: u32,
    sampling: bool,
    /// Records to deliver as if these CPUs had written them.
    #[cfg(test)]
    pub replayed: Vec<(u32, Vec<u8>)>,
}

impl Capture {
    /// Starts following mappings. Sampling waits for [`Self::start`].
    pub fn open(settings: &Settings) -> Result<Self> {
        let mut notices = Vec::new();
        let online: Vec<u32> = cpus::online()?.iter().collect();
        let counter = counter::choose(settings.counter, settings.rate, &online, &mut notices)?;
        let mut capture = Self {
            program: Program::load(settings, counter, &mut notices)?,
            counter,
            notices,
            wake: Arc::default(),
            rate: settings.rate,
            sampled: settings.target.request.clone(),
            cpus: BTreeMap::new(),
            ring_bytes: rings::bytes_for(settings),
            sampling: false,
            #[cfg(test)]
            replayed: Vec::new(),
        };
        capture.add_cpus(&online)?;
        Ok(capture)
    }

    fn add_cpus(&mut self, numbers: &[u32]) -> Result<()> {
        let new = numbers.iter().copied().filter(|cpu| !self.cpus.contains_key(cpu));
        // A thread that left a sampled CPU may come back on any.
        let (sampled, others): (Vec<u32>, Vec<u32>) =
            new.partition(|cpu| self.sampled.allows_cpu(*cpu) || self.program.switches.is_some());
        let rings = self.program.add_rings(&sampled, self.ring_bytes)?;
        let rings = rings.into_iter().map(Some).chain(std::iter::repeat_with(|| None));
        for (number, ring) in sampled.into_iter().chain(others).zip(rings) {
            self.cpus.insert(number, Cpu::new(number, ring, &self.wake)?);
        }
        for (number, cpu) in self.cpus.iter_mut().filter(|(number, _)| numbers.contains(number)) {
            let counter = self.sampled.allows_cpu(*number).then_some(self.counter);
            cpu.open_events(counter, self.rate, &self.program, &self.wake)?;
            cpu.set_sampling(self.sampling);
        }
        Ok(())
    }

    pub fn start(&mut self) {
        self.set_sampling(true);
    }

    pub fn stop(&mut self) {
        self.set_sampling(false);
    }

    fn set_sampling(&mut self, on: bool) {
        self.sampling = on;
        self.program.timer.set_timing(on);
        self.program
            .switches
            .iter_mut()
            .for_each(|it| it.follow(|cpu| on && self.sampled.allows_cpu(cpu)));
        self.cpus.values().for_each(|cpu| cpu.set_sampling(on));
    }

    /// Passes on all that has arrived, in order for each buffer but not across them.
    pub fn drain(&mut self, mut take: impl FnMut(u64, Event)) {
        self.cpus.values_mut().for_each(|cpu| cpu.drain(self.ring_bytes, &mut take));
        #[cfg(test)]
        for (cpu, record) in &self.replayed {
            event::from_ring(*cpu, record, &mut <_>::default())
                .into_iter()
                .for_each(|it| take(it.0, it.1));
        }
        self.program.flush_log();
    }

    /// Joins the CPUs that have come online. Returns whether there were any: what was mapped on
    /// them meanwhile has not been seen.
    pub fn follow_hotplug(&mut self) -> bool {
        let online = cpus::online().unwrap_or_default();
        let lacks_events =
            |number: &u32| self.cpus.get_mut(number).is_none_or(|cpu| !cpu.is_alive());
        let joining: Vec<u32> = online.iter().filter(lacks_events).collect();
        // A CPU may go again while it is being joined. It is tried again next time.
        if let Err(error) = self.add_cpus(&joining) {
            log::debug!("cannot join a CPU: {error:#}");
        }
        !joining.is_empty()
    }

    /// Empty unless time off the CPU is recorded.
    pub fn followed_threads(&self, end: u64) -> Vec<Blocked> {
        self.program.switches.iter().flat_map(|switches| switches.threads(end)).collect()
    }

    /// Empty unless interrupts were timed.
    pub fn handlers(&self) -> Vec<Handler> {
        self.program.timer.handlers(|cpu| self.sampled.allows_cpu(cpu))
    }

    pub fn bytes_of_rings(&self) -> u64 {
        self.cpus.values().filter(|cpu| cpu.has_ring()).count() as u64 * u64::from(self.ring_bytes)
    }

    /// Unmaps them, which is quick. No sample can be read after this.
    pub fn close_rings(&mut self) {
        self.cpus.values_mut().for_each(Cpu::close_ring);
    }

    pub fn totals(&self) -> Totals {
        let mut totals = Totals::default();
        for (number, counters) in self.program.counters() {
            totals.runs += counters.runs;
            totals.deferred += counters.deferred;
            totals.unfollowed += counters.unfollowed;
            totals.lost_records += counters.lost_records;
            totals.sent += counters.sent;
            totals.dropped += counters.dropped;
            totals.bpf_nanoseconds += counters.nanoseconds;
            if let Some(cpu) = self.cpus.get(&number) {
                totals.skipped += self.counter.skipped(self.rate, cpu.event_count(), &counters);
            }
        }
        // A timer that fires a little late now and then leaves a gap this small, which harms nothing.
        if totals.skipped * 100 < totals.runs {
            totals.skipped = 0;
        }
        totals
    }
}
