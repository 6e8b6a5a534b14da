//! The loaded BPF program and its maps.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result, anyhow, bail};
use aya::maps::{HashMap, Map, MapData, PerCpuArray};
use aya::programs::PerfEvent;
use aya::{Ebpf, VerifierLogLevel};
use aya_log::EbpfLogger;
use bpfprof_profile::Warning;
use profiler_ebpf::config::{CgroupIds, NAME_BYTES, verdict};
use profiler_ebpf::tables::{MAX_PAGES, MAX_VIEWS};
use profiler_ebpf::wire::{Counters, MAX_BLOCKED_THREADS};

use super::host::{self, Version};
use super::interrupts::{MAX_HANDLERS, Timer, Tracing};
use super::loading::{attach, loader, refused, take_map};
use super::rings::{self, Ring};
use super::switches::Switches;
use super::{Counter, Describer, Marks, Settings, Tables, layout, object};
use crate::target::{Verdict, cpus};

pub struct Program {
    pub marks: Marks,
    /// For whoever keeps them filled to take. `None` if the program uses none.
    pub tables: Option<Tables>,
    pub(super) timer: Timer,
    pub(super) switches: Option<Switches>,
    ebpf: Ebpf,
    sampler: &'static str,
    rings: MapData,
    verdicts: HashMap<MapData, CgroupIds, u8>,
    counters: PerCpuArray<MapData, [u8; size_of::<Counters>()]>,
    logger: Option<EbpfLogger<&'static dyn log::Log>>,
}

impl Program {
    pub fn load(settings: &Settings, counter: Counter, notices: &mut Vec<Warning>) -> Result<Self> {
        let (target, names) = (settings.target, &settings.target.request.names);
        let freezes = Version::running().check_user_reads().err();
        notices.extend(freezes.as_ref().map(|it| it.as_warning("kernel-walker")));
        let mut config = layout::read(settings.hierarchies)?;
        config.pid_namespace = host::own_pid_namespace().unwrap_or(0);
        config.filter_by_id = target.selects_ids().into();
        config.filter_by_name = (!names.is_empty()).into();
        config.kernel_walker = (freezes.is_some() || settings.kernel_walker).into();
        let use_tables = settings.use_tables && config.kernel_walker == 0;
        config.use_tables = use_tables.into();
        config.precise = counter.precise.into();
        config.filter_by_cgroup = target.request.selects_cgroups().into();
        config.follow_interrupts = (settings.tracing != Tracing::Off).into();
        config.time_interrupts = (settings.tracing == Tracing::Time).into();
        config.samples_by_nmi = counter.sees_hardirqs().into();
        config.wake_bytes = rings::bytes_for(settings) / 4;

        let with_tables = |entries| if use_tables { entries } else { 1 };
        let cpu_count = cpus::possible()?.iter().max().unwrap_or(0) + 1;
        let mut ebpf = loader()
            .verifier_log_level(if settings.verbose {
                VerifierLogLevel::default()
            } else {
                VerifierLogLevel::DISABLE
            })
            .override_global("CONFIG", bytemuck::bytes_of(&config), true)
            .override_global(aya_log::LEVEL, &if settings.verbose { u8::MAX } else { 0 }, true)
            .map_max_entries("RINGS", cpu_count)
            .map_max_entries("FOLLOWING", cpu_count)
            .map_max_entries("THREADS", if settings.off_cpu { MAX_BLOCKED_THREADS } else { 1 })
            .map_max_entries("MARKS", Marks::entries(target))
            .map_max_entries("NAMES", names.len().max(1) as u32)
            .map_max_entries(
                "HANDLERS",
                if settings.tracing == Tracing::Time { MAX_HANDLERS } else { 1 },
            )
            .map_max_entries("PAGES", with_tables(MAX_PAGES))
            .map_max_entries("VIEWS", with_tables(MAX_VIEWS))
            .load(&object::for_kernel(Version::running()))
            .map_err(|error| {
                anyhow!(
                    "cannot make the BPF maps: {:#}; check `ulimit -l` and free memory",
                    anyhow!(error)
                )
            })?;
        let logger = settings.verbose.then(|| EbpfLogger::init(&mut ebpf)).transpose()?;

        let sampler = if settings.verbose { "sample_and_log" } else { "sample" };
        let program: &mut PerfEvent =
            ebpf.program_mut(sampler).context("no sampler")?.try_into()?;
        program.load().map_err(refused)?;
        let mut wanted = HashMap::<_, [u8; NAME_BYTES], u8>::try_from(
            ebpf.map_mut("NAMES").context("no map of names")?,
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

        let timer = Timer::attach(&mut ebpf, settings.tracing, counter.sees_hardirqs())?;

        let switches = settings.off_cpu.then(|| Switches::attach(&mut ebpf)).transpose()?;
        let tables = use_tables.then(|| Tables::take(&mut ebpf)).transpose()?;
        let mut take = |name| take_map(&mut ebpf, name);
        let (Map::Array(marks), Map::ArrayOfMaps(rings)) = (take("MARKS")?, take("RINGS")?) else {
            bail!("the BPF object's maps are of the wrong types");
        };
        let (verdicts, counters) = (take("CGROUPS")?.try_into()?, take("COUNTERS")?.try_into()?);
        Ok(Self {
            marks: Marks::new(&marks, target)?,
            timer,
            switches,
            tables,
            ebpf,
            sampler,
            rings,
            verdicts,
            counters,
            logger,
        })
    }

    pub fn describer(&mut self) -> Result<Describer> {
        Describer::take(&mut self.ebpf)
    }

    pub(super) fn sampler(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.ebpf.program(self.sampler).context("no sampler")?.fd()?.as_fd())
    }

    pub(super) fn add_rings(&self, cpus: &[u32], bytes: u32) -> Result<Vec<Ring>> {
        rings::create(&self.rings, cpus, bytes)
    }

    /// Tells the kernel's filter about a cgroup. Returns false if there was no room, mostly for
    /// cgroups that are gone, and so every verdict has been removed.
    pub fn judge(&mut self, cgroups: &CgroupIds, judged: Verdict) -> bool {
        let value = if judged == Verdict::Reject { verdict::REJECT } else { verdict::KEEP };
        let is_told = self.verdicts.insert(cgroups, value, 0).is_ok();
        if !is_told {
            Vec::from_iter(self.verdicts.keys().flatten())
                .iter()
                .for_each(|it| self.forget_verdict(it));
        }
        is_told
    }

    pub fn forget_verdict(&mut self, cgroups: &CgroupIds) {
        let _ = self.verdicts.remove(cgroups);
    }

    /// With the number of each CPU.
    pub(super) fn counters(&self) -> Vec<(u32, Counters)> {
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
