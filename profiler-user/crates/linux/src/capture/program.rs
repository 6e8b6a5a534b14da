//! The loaded BPF program and its maps.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use aya::maps::{Array, HashMap, Map, MapData, PerCpuArray};
use aya::programs::PerfEvent;
use aya::{Ebpf, VerifierLogLevel};
use aya_log::EbpfLogger;
use bpfprof_profile::{Rate, SampleType, Warning};
use profiler_ebpf::abi::{
    CgroupIds, CpuCounters, MAX_ALLOCATING_THREADS, MAX_LABELLED_PROCESSES, MAX_LIVE_ALLOCATIONS,
    MAX_PAGES, MAX_PROCESSES, MAX_RUNTIME_PROCESSES, NAME_BYTES, cgroup_filter,
};

use super::UnwinderMaps;
use super::features::{Feature, Features};
use super::interrupts::{IrqTracer, IrqTracing, MAX_HANDLERS};
use super::linker::Linker;
use super::loading::{attach, find_user_registers, loader, refused, take_map};
use super::off_cpu::OffCpuProbes;
use super::probes::{AttachedProbe, EntryPoint, SampledTracepoint};
use super::rings::{self, Ring};
use super::runtime_programs::{RuntimePrograms, TailCallers};
use super::syscall::ProgramKind;
use super::{
    AllocationMaps, CaptureOptions, Counter, KernelSymbolLookup, KernelTables, LiveAllocations,
    PidFilter, SamplingEvent, UprobePrograms, kernel_offsets, object, probes, uprobes,
};
use crate::filter::{CgroupDecision, cpus};
use crate::preflight::{self, KernelVersion};

pub struct Program {
    pub pid_filter: PidFilter,
    /// The userspace unwinder takes these, and keeps them filled. They are `None` if the program
    /// walks by frame pointers alone, and there are no blocked threads to walk.
    pub(crate) tables: Option<UnwinderMaps>,
    pub(crate) walks_by_tables: bool,
    pub(super) irq_tracer: IrqTracer,
    pub(crate) off_cpu: Option<OffCpuProbes>,
    /// The uprobes' thread takes these two.
    pub(crate) uprobes: Option<UprobePrograms>,
    pub(crate) allocations: Option<(AllocationMaps, LiveAllocations)>,
    pub(super) tracepoint: Option<SampledTracepoint>,
    _probes: Vec<AttachedProbe>,
    ebpf: Ebpf,
    features: Features,
    /// The entry point for a counter's perf events.
    sampler: Option<OwnedFd>,
    sampled_cpus: Array<MapData, u32>,
    rings: MapData,
    cgroup_filter: HashMap<MapData, CgroupIds, u8>,
    counters: PerCpuArray<MapData, [u8; size_of::<CpuCounters>()]>,
    logger: Option<EbpfLogger<&'static dyn log::Log>>,
}

impl Program {
    pub(super) fn load(
        options: &CaptureOptions,
        event: &SamplingEvent,
        notices: &mut Vec<Warning>,
    ) -> Result<Self> {
        let (target, names) = (options.target, &options.target.request.names);
        let unsafe_user_reads = KernelVersion::running().check_user_reads().err();
        notices.extend(unsafe_user_reads.as_ref().map(|error| error.as_warning("kernel-walker")));
        let features = Features::probe()?;
        let has_waits = options.sample_types.contains(SampleType::OffCpu);
        let has_allocations = options.allocation_interval.is_some();
        let uprobe_kind = (has_allocations || matches!(event, SamplingEvent::Uprobe(_)))
            .then(uprobes::program_kind);
        let (mut config, task_iterator) =
            kernel_offsets::read(options.hierarchies, has_waits, uprobe_kind.is_some())?;
        config.period = if let Rate::Period(hits) = options.rate { hits } else { 1 };
        config.pid_namespace = preflight::own_pid_namespace().unwrap_or(0);
        config.filter_by_id = target.selects_ids().into();
        config.filter_by_name = (!names.is_empty()).into();
        config.kernel_walker = (unsafe_user_reads.is_some() || options.kernel_walker).into();
        let use_tables = options.use_tables && config.kernel_walker == 0;
        config.use_tables = use_tables.into();
        config.precise = event.counter().is_some_and(|counter| counter.precise).into();
        config.filter_by_cgroup = target.request.selects_cgroups().into();
        config.track_interrupts = (options.irq_tracing != IrqTracing::Off).into();
        config.time_interrupts = (options.irq_tracing == IrqTracing::Time).into();
        config.samples_by_nmi = event.counter().is_some_and(Counter::sees_hardirqs).into();
        config.wakeup_bytes = rings::bytes_for(options) / 4;
        config.has_typed_task = features.has(Feature::TypedTask).into();
        config.has_task_registers = features.has(Feature::TaskRegisters).into();
        config.logs = options.verbose.into();

        let has_tables = use_tables || has_waits;
        let with_tables = |entries| if has_tables { entries } else { 1 };
        let cpu_count = cpus::possible()?.iter().max().unwrap_or(0) + 1;
        let object = object::for_kernel(features);
        let mut ebpf = loader()
            .verifier_log_level(if options.verbose {
                VerifierLogLevel::default()
            } else {
                VerifierLogLevel::DISABLE
            })
            .override_global("CONFIG", bytemuck::bytes_of(&config), true)
            .override_global(aya_log::LEVEL, &if options.verbose { u8::MAX } else { 0 }, true)
            .map_max_entries("RINGS", cpu_count)
            .map_max_entries("SAMPLED_CPUS", cpu_count)
            .map_max_entries(
                "ALLOCATOR_CALLS",
                if has_allocations { MAX_ALLOCATING_THREADS } else { 1 },
            )
            .map_max_entries(
                "LIVE_ALLOCATIONS",
                if has_allocations { MAX_LIVE_ALLOCATIONS } else { 1 },
            )
            .map_max_entries("SELF_INTERRUPTS", cpu_count)
            .map_max_entries("THREADS", OffCpuProbes::thread_capacity(options.sample_types))
            .map_max_entries("PID_FILTER", PidFilter::entries(target))
            .map_max_entries("NAME_FILTER", names.len().max(1) as u32)
            .map_max_entries(
                "HANDLERS",
                if options.irq_tracing == IrqTracing::Time { MAX_HANDLERS } else { 1 },
            )
            .map_max_entries("PAGES", with_tables(MAX_PAGES))
            .map_max_entries("MAPPINGS", with_tables(MAX_PROCESSES))
            .map_max_entries("RUNTIME_WALKS", with_tables(cpu_count))
            .map_max_entries("RUNTIMES", with_tables(MAX_RUNTIME_PROCESSES))
            .map_max_entries("LABEL_SOURCES", with_tables(MAX_LABELLED_PROCESSES))
            .load(object)
            .map_err(|error| {
                anyhow!(
                    "cannot make the BPF maps: {:#}; check `ulimit -l` and free memory",
                    anyhow!(error)
                )
            })?;
        let tracepoint =
            if let SamplingEvent::Tracepoint(name) = event { Some(name) } else { None };
        // Each type of program that takes samples has its own array of the runtimes' programs.
        let arrays = [
            event.counter().map(|_| ("PERF_EVENT_RUNTIMES", ProgramKind::PerfEvent)),
            has_waits.then_some(("TRACEPOINT_RUNTIMES", ProgramKind::Tracepoint)),
            tracepoint.map(|_| ("TRACE_EVENT_RUNTIMES", ProgramKind::TraceEvent)),
            uprobe_kind.map(|kind| ("UPROBE_RUNTIMES", kind)),
        ];
        let needs_linker = use_tables || arrays[1..].iter().any(Option::is_some);
        let linker = needs_linker.then(|| Linker::new(object, &ebpf).map(Arc::new)).transpose()?;
        let logger = options.verbose.then(|| EbpfLogger::init(&mut ebpf)).transpose()?;

        if !features.has(Feature::TaskRegisters) {
            find_user_registers(&mut ebpf)?;
        }
        let has_tail_calls = features.has(Feature::TailCalls);
        let entry = match (has_tail_calls, options.verbose) {
            (false, _) => EntryPoint::WithRuntimes,
            (true, true) => EntryPoint::Logging,
            (true, false) => EntryPoint::Plain,
        };
        let sampler = event.counter().map(|_| load_sampler(&mut ebpf, entry)).transpose()?;
        let mut wanted = HashMap::<_, [u8; NAME_BYTES], u8>::try_from(
            ebpf.map_mut("NAME_FILTER").context("no map of names")?,
        )?;
        for name in names {
            let mut key = [0u8; NAME_BYTES];
            key[..name.len()].copy_from_slice(name.as_bytes());
            wanted.insert(key, 1u8, 0)?;
        }
        if target.selects_ids() || !names.is_empty() {
            attach(&mut ebpf, "on_fork", "sched_process_fork")?;
            attach(&mut ebpf, "on_exec", "sched_process_exec")?;
        }
        if !names.is_empty() {
            attach(&mut ebpf, "on_rename", "task_rename")?;
        }

        let irq_tracer = IrqTracer::attach(
            &mut ebpf,
            options.irq_tracing,
            event.sees_hardirqs() || options.wakers,
        )?;
        let probes = linker
            .as_ref()
            .map_or(Ok(Vec::new()), |linker| probes::attach(linker, options, entry))?;
        let off_cpu = linker
            .as_ref()
            .zip(task_iterator)
            .map(|(linker, id)| OffCpuProbes::new(linker, &probes, id))
            .transpose()?;
        let tracepoint = linker
            .as_ref()
            .zip(tracepoint)
            .map(|(linker, name)| SampledTracepoint::attach(linker, name, entry))
            .transpose()?;
        let uprobes = linker
            .clone()
            .zip(uprobe_kind)
            .map(|(linker, kind)| UprobePrograms::new(linker, entry, kind))
            .transpose()?;
        let allocations = linker
            .as_ref()
            .zip(options.allocation_interval)
            .map(|(linker, interval)| AllocationMaps::new(linker, interval))
            .transpose()?;
        let tables = has_tables.then(|| KernelTables::take(&mut ebpf)).transpose()?;
        let mut take = |name| take_map(&mut ebpf, name);
        let (Map::Array(pids), Map::ArrayOfMaps(rings)) = (take("PID_FILTER")?, take("RINGS")?)
        else {
            bail!("the BPF object's maps are of the wrong types");
        };
        let (cgroup_filter, counters) =
            (take("CGROUP_FILTER")?.try_into()?, take("COUNTERS")?.try_into()?);
        let sampled_cpus = take("SAMPLED_CPUS")?.try_into()?;
        let arrays =
            arrays.into_iter().flatten().filter(|_| has_tail_calls && use_tables).collect();
        let callers = TailCallers { entry, arrays };
        let runtimes = linker.map(|linker| RuntimePrograms::take(&mut ebpf, linker, callers));
        let labels = take_map(&mut ebpf, "LABEL_SOURCES")?.try_into()?;
        let tables = tables.zip(runtimes.transpose()?);
        let tables = tables.map(|(tables, programs)| UnwinderMaps { tables, programs, labels });
        close_spare_maps(&mut ebpf);
        Ok(Self {
            pid_filter: PidFilter::new(&pids, target)?,
            cgroup_filter,
            counters,
            features,
            irq_tracer,
            off_cpu,
            uprobes,
            allocations,
            tracepoint,
            sampled_cpus,
            tables,
            walks_by_tables: use_tables,
            _probes: probes,
            ebpf,
            sampler,
            rings,
            logger,
        })
    }

    pub(crate) fn kernel_symbol_lookup(&mut self) -> Result<KernelSymbolLookup> {
        if !self.features.has(Feature::SymbolLookup) {
            return Ok(KernelSymbolLookup::from_kallsyms());
        }
        KernelSymbolLookup::load(&mut self.ebpf)
    }

    pub(super) fn sampler(&self) -> Option<BorrowedFd<'_>> {
        self.sampler.as_ref().map(AsFd::as_fd)
    }

    /// Chooses the CPUs on which tracepoints and uprobes are sampled, and a thread that is switched out starts to be timed.
    pub(super) fn set_sampled_cpus(&mut self, is_sampled: impl Fn(u32) -> bool) {
        for cpu in 0..self.sampled_cpus.len() {
            // Writing an existing element of an array map cannot fail.
            let _ = self.sampled_cpus.set(cpu, u32::from(is_sampled(cpu)), 0);
        }
    }

    pub(super) fn add_rings(&self, cpus: &[u32], bytes: u32) -> Result<Vec<Ring>> {
        rings::create(&self.rings, cpus, bytes)
    }

    /// Writes a decision to the cgroup filter's cache. If the cache is full, mostly of cgroups that
    /// no longer exist, this empties it and returns false.
    pub(crate) fn cache_cgroup(&mut self, cgroups: &CgroupIds, decision: CgroupDecision) -> bool {
        let value = if decision == CgroupDecision::Reject {
            cgroup_filter::REJECT
        } else {
            cgroup_filter::KEEP
        };
        let is_cached = self.cgroup_filter.insert(cgroups, value, 0).is_ok();
        if !is_cached {
            let cached = Vec::from_iter(self.cgroup_filter.keys().flatten());
            cached.iter().for_each(|cgroups| self.evict_cgroup(cgroups));
        }
        is_cached
    }

    pub(crate) fn evict_cgroup(&mut self, cgroups: &CgroupIds) {
        // This fails only if the entry is not there.
        let _ = self.cgroup_filter.remove(cgroups);
    }

    /// Returns the number and the counters of each possible CPU.
    pub(super) fn counters(&self) -> Vec<(u32, CpuCounters)> {
        let (Ok(values), Ok(possible)) = (self.counters.get(&0, 0), cpus::possible()) else {
            return Vec::new();
        };
        possible
            .iter()
            .zip(values.iter().map(|bytes| bytemuck::pod_read_unaligned(bytes)))
            .collect()
    }

    pub(super) fn flush_log(&mut self) {
        self.logger.iter_mut().for_each(EbpfLogger::flush);
    }
}

/// Each map costs an open file, and the programs that use a map keep it alive. Only the program that looks up kernel symbols
/// has yet to be loaded, and may need the sections of global data. An array of programs is emptied when it is closed.
fn close_spare_maps(ebpf: &mut Ebpf) {
    let is_spare = |(name, map): &(&str, &Map)| {
        *name != "KERNEL_SYMBOL" && !name.starts_with('.') && !matches!(map, Map::ProgramArray(_))
    };
    let names = Vec::from_iter(ebpf.maps().filter(is_spare).map(|(name, _)| name.to_owned()));
    names.iter().for_each(|name| drop(ebpf.take_map(name)));
}

fn load_sampler(ebpf: &mut Ebpf, entry: EntryPoint) -> Result<OwnedFd> {
    let program: &mut PerfEvent =
        ebpf.program_mut(&entry.of("sample")).context("no sampler")?.try_into()?;
    program.load().map_err(refused)?;
    Ok(program.fd()?.as_fd().try_clone_to_owned()?)
}
