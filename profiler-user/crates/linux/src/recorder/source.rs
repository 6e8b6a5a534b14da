//! The kernel as the pipeline's event source: the capture, and the userspace half of its filters.

use bpfprof_pipeline::{Event, EventSource, RawSample, TaskCgroup, ThreadListing};
use profiler_ebpf::abi::CgroupIds;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::capture::{Capture, Record, SidebandRecord};
use crate::containers::CpuThrottling;
use crate::filter::{CgroupDecision, CgroupFilter, Target};

pub struct KernelSource {
    pub capture: Capture,
    pub cgroups: CgroupFilter,
    /// This is `None` without a target, or if the throttled time is not wanted.
    pub throttling: Option<CpuThrottling>,
    pub sampled: Sampled,
    /// With a filter by id, the pids that the user gave.
    target_pids: Option<Vec<u32>>,
    selects_names: bool,
    /// The processes that have lost a thread, perhaps their last.
    pub maybe_exited: FxHashSet<u32>,
    /// Whether side-band records have been lost since all processes were last scanned.
    pub needs_full_scan: bool,
    /// Whether side-band records have been lost in the present interval.
    pub has_lost_records: bool,
    /// Why threads could not be listed in the present interval.
    pub listing_error: Option<std::io::Error>,
    /// Whether the last poll brought nothing but samples.
    pub is_idle: bool,
}

/// What has had samples.
#[derive(Default)]
pub struct Sampled {
    /// While throttling is measured, the cgroups, and whether each is watched.
    cgroups: FxHashMap<CgroupIds, bool>,
    /// While each process gets uprobes of its own, those of the target.
    pub pids: Option<FxHashSet<u32>>,
}

impl Sampled {
    /// Notes a sample, and returns whether its cgroup may be in the target.
    fn may_keep(
        &mut self,
        sample: &RawSample,
        filter: &mut CgroupFilter,
        measures_throttling: bool,
    ) -> bool {
        if measures_throttling {
            self.cgroups.entry(sample.header.cgroups).or_default();
        }
        let decision = filter.check_sample(&sample.header.cgroups);
        if let Some(pids) = self.pids.as_mut().filter(|_| decision == CgroupDecision::Keep) {
            pids.insert(sample.header.pid);
        }
        decision != CgroupDecision::Reject
    }
}

impl KernelSource {
    pub fn new(capture: Capture, cgroups: CgroupFilter, target: &Target) -> Self {
        Self {
            throttling: target.selects_tasks().then(|| CpuThrottling::new(cgroups.hierarchies())),
            target_pids: target.selects_ids().then(|| target.processes.clone()),
            selects_names: !target.request.names.is_empty(),
            sampled: Sampled::default(),
            listing_error: None,
            capture,
            cgroups,
            maybe_exited: FxHashSet::default(),
            needs_full_scan: false,
            has_lost_records: false,
            is_idle: false,
        }
    }

    /// Whether the process may be sampled, so that its mappings are needed.
    pub fn may_sample(&self, pid: u32) -> bool {
        self.capture.has_wakers || self.selects_id(pid)
    }

    /// Whether the process is in the target.
    pub fn selects_process(&self, pid: u32) -> bool {
        self.selects_id(pid)
            && (!self.selects_names || self.capture.program.pid_filter.has_matched_name(pid))
            && self.cgroups.selects_process(pid)
    }

    fn selects_id(&self, pid: u32) -> bool {
        self.target_pids.as_ref().is_none_or(|pids| {
            self.capture.program.pid_filter.is_target(pid) || pids.contains(&pid)
        })
    }

    /// Returns `None` unless time off the CPU is recorded.
    pub fn list_threads(&mut self, is_last: bool) -> Option<Event> {
        let listed = self.capture.program.off_cpu.as_ref()?.list_threads();
        let mut threads =
            listed.map_err(|error| self.listing_error = Some(error)).unwrap_or_default();
        threads.retain(|thread| {
            self.sampled.may_keep(thread, &mut self.cgroups, self.throttling.is_some())
        });
        Some(Event::Threads(ThreadListing { threads, is_last }))
    }

    /// Returns how long the target has been throttled since the last call.
    pub fn take_throttled_seconds(&mut self) -> Option<f64> {
        let throttling = self.throttling.as_mut()?;
        throttling.update();
        let seconds = throttling.seconds();
        throttling.restart();
        self.sampled.cgroups.clear();
        seconds
    }

    /// Decides about new cgroups, and writes the decisions to the BPF program's cache.
    pub fn update_cgroups(&mut self) {
        self.cgroups.resolve_pending(false);
        for (cgroups, decision) in self.cgroups.take_cache_updates() {
            if !self.capture.program.cache_cgroup(&cgroups, decision) {
                self.cgroups.note_cache_cleared();
            }
        }
        let Some(throttling) = &mut self.throttling else { return };
        for (ids, is_watched) in
            self.sampled.cgroups.iter_mut().filter(|(_, is_watched)| !**is_watched)
        {
            if self.cgroups.info(ids).is_some_and(|info| info.is_selected) {
                throttling
                    .watch(&self.cgroups.path_in(throttling.hierarchy, ids).unwrap_or_default());
                *is_watched = true;
            }
        }
    }

    /// Forgets the cgroups that have had no samples since the last call.
    pub fn evict_unused_cgroups(&mut self) {
        self.cgroups.evict_unused().iter().for_each(|ids| self.capture.program.evict_cgroup(ids));
    }

    /// Returns `None` for a cgroup that is outside the target.
    pub fn task_cgroup(&self, ids: &CgroupIds) -> Option<TaskCgroup> {
        let info = self.cgroups.info(ids).filter(|info| info.is_selected)?;
        Some(TaskCgroup { path: info.path.clone(), container: info.containers.last().cloned() })
    }
}

impl EventSource for KernelSource {
    fn poll(&mut self) -> Vec<(u64, Event)> {
        let mut events = Vec::new();
        self.is_idle = true;
        self.capture.drain_sideband(|time, record| {
            self.is_idle = false;
            match record {
                SidebandRecord::Event(event) => events.push((time, event)),
                SidebandRecord::ThreadExit { pid } => drop(self.maybe_exited.insert(pid)),
            }
        });
        events.retain(|(_, event)| match event {
            Event::Mmap { pid, .. } => self.may_sample(*pid),
            Event::RecordsLost => {
                (self.needs_full_scan, self.has_lost_records) = (true, true);
                true
            }
            _ => true,
        });
        events
    }

    fn stream_samples(&mut self, mut take: impl FnMut(u64, Event)) {
        self.capture.drain_rings(|time, record| {
            self.is_idle &= matches!(record, Record::Event(Event::Sample(_)));
            match record {
                Record::Event(Event::Sample(sample)) if !sample.is_waker() => {
                    if self.sampled.may_keep(&sample, &mut self.cgroups, self.throttling.is_some())
                    {
                        take(time, Event::Sample(sample));
                    }
                }
                Record::Event(event) => take(time, event),
                Record::CgroupPath { hierarchy_index, id, parent, name } => {
                    self.cgroups.add_path_component(hierarchy_index, id, parent, name)
                }
            }
        });
    }
}
