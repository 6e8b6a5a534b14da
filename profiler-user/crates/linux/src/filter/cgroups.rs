//! The userspace side of the cgroup filter.
//!
//! The BPF program looks up each sampled task's cgroup ids in a map, the cgroup filter cache. On a
//! miss it sends the cgroup's path to userspace and keeps the sample. This module finds the
//! containers on that path, decides whether the user selected the cgroup, and fills the cache.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bpfprof_profile::{Container, Profile, Warning};
use profiler_ebpf::abi::{CgroupIds, MAX_HIERARCHIES};
use rustc_hash::{FxHashMap, FxHashSet};

use super::TargetRequest;
use super::containers::ContainerFilter;
use crate::containers::ContainerIndex;
use crate::containers::cgroupfs::{self, CgroupSubtree, Hierarchy};
use crate::os::capabilities;
use crate::procfs;

/// How long a new cgroup waits for a container name. An engine writes the name after it creates the
/// cgroup, and on a busy host that can be seconds later.
const CONTAINER_NAME_TIMEOUT: Duration = Duration::from_secs(20);
/// The shortest time between two attempts to resolve the pending cgroups. The interval grows to a
/// twentieth of the time that the newest of them has waited.
const MIN_RETRY_INTERVAL: Duration = Duration::from_millis(50);
const MAX_PATH_DEPTH: usize = 64;

/// Whether the samples of a cgroup pass the filter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CgroupDecision {
    Keep,
    Reject,
    /// The cgroup's path or container is not known yet. Its samples are kept until it is.
    Pending,
}

/// What is known about one set of [`CgroupIds`], which is a cgroup in each watched hierarchy.
#[derive(Debug, Default)]
pub struct CgroupInfo {
    pub path: String,
    /// The containers that enclose the cgroup, outermost first.
    pub containers: Vec<Container>,
    /// Whether the cgroup matches the target options, going by what is known so far.
    pub is_selected: bool,
    /// Whether the cgroup has had a sample since the last [`CgroupFilter::evict_unused`].
    is_recently_used: bool,
    /// Whether `is_selected` is final. Without `--container` or `--pod`, it is final before the
    /// container's name is known.
    is_decided: bool,
    /// Whether the decision is in the BPF cache, or is queued for it.
    is_cached: bool,
}

pub struct CgroupFilter {
    hierarchies: Vec<Hierarchy>,
    /// The cgroups given to `--cgroup`.
    subtrees: Vec<CgroupSubtree>,
    container_filter: ContainerFilter,
    container_index: ContainerIndex,
    /// Each cgroup's parent id and name, keyed by its hierarchy's index and its own id.
    path_components: FxHashMap<(usize, u64), (u64, String)>,
    /// The cgroup paths that had processes before the recording. Their engines have already written
    /// any container names, so there is nothing to wait for.
    preexisting_paths: FxHashSet<String>,
    cgroups: FxHashMap<CgroupIds, CgroupInfo>,
    /// The cgroups that still lack a decision or a container name, and when each was first seen.
    pending: FxHashMap<CgroupIds, Instant>,
    next_retry: Instant,
    created: Instant,
    /// The cgroups whose decisions have yet to be written to the BPF cache.
    cache_updates: Vec<CgroupIds>,
}

impl CgroupFilter {
    /// Fails if a requested cgroup, container or pod does not exist. `extra_state_dirs` are the
    /// folders given to `--runtime-root`.
    pub fn new(request: &TargetRequest, extra_state_dirs: &[PathBuf]) -> Result<Self> {
        let mut filter = Self {
            hierarchies: Hierarchy::for_containers(),
            subtrees: Vec::new(),
            container_filter: ContainerFilter::default(),
            container_index: ContainerIndex::new(extra_state_dirs)?,
            path_components: FxHashMap::default(),
            preexisting_paths: FxHashSet::default(),
            cgroups: FxHashMap::default(),
            pending: FxHashMap::default(),
            next_retry: Instant::now(),
            created: Instant::now(),
            cache_updates: Vec::new(),
        };
        for path in &request.cgroups {
            let subtree = CgroupSubtree::find(path)?;
            if !filter.hierarchies.contains(&subtree.hierarchy) {
                filter.hierarchies.push(subtree.hierarchy);
            }
            filter.subtrees.push(subtree);
        }
        ensure!(
            filter.hierarchies.len() <= MAX_HIERARCHIES,
            "the --cgroup paths are in too many hierarchies\n  name them all in one"
        );
        if !(request.containers.is_empty() && request.pods.is_empty()) {
            let running = filter.running_containers();
            filter.container_filter = ContainerFilter::new(request, running, "running")?;
        }
        Ok(filter)
    }

    /// Returns the watched hierarchies, in the order in which [`CgroupIds`] holds their ids.
    pub fn hierarchies(&self) -> &[Hierarchy] {
        &self.hierarchies
    }

    pub fn selects_some(&self) -> bool {
        !(self.subtrees.is_empty() && self.container_filter.allows_all())
    }

    /// Whether a process is in the selected cgroups, as far as procfs and the last scan of the engines' state show.
    pub fn selects_process(&self, pid: u32) -> bool {
        if !self.selects_some() {
            return true;
        }
        let paths = cgroupfs::parse_proc_cgroup(
            &procfs::read(&format!("/proc/{pid}/cgroup")).unwrap_or_default(),
        );
        let is_in = |subtree: &CgroupSubtree| {
            paths.iter().any(|(hierarchy, path)| {
                *hierarchy == subtree.hierarchy && subtree.contains_path(path)
            })
        };
        let is_allowed = |(_, path): &(_, String)| {
            self.container_filter
                .allows(&self.container_index.containers_on_path(path, self.created))
        };
        (self.subtrees.is_empty() || self.subtrees.iter().any(is_in))
            && paths.iter().any(is_allowed)
    }

    pub fn container_index(&self) -> &ContainerIndex {
        &self.container_index
    }

    /// Returns the containers that have at least one process. This waits for a scan of the engines'
    /// state.
    pub fn running_containers(&mut self) -> BTreeSet<Container> {
        let _raised = capabilities::raise();
        for pid in procfs::pids() {
            let text = procfs::read(&format!("/proc/{pid}/cgroup")).unwrap_or_default();
            for (hierarchy, path) in cgroupfs::parse_proc_cgroup(&text) {
                if self.hierarchies.contains(&hierarchy) {
                    self.preexisting_paths.insert(path);
                }
            }
        }
        // Under v2, cgroupfs also shows the cgroups whose processes are outside our pid namespace.
        self.preexisting_paths.extend(cgroupfs::populated_paths());
        let now = Instant::now();
        self.container_index.scan_and_wait();
        let containers_of = |path: &String| self.container_index.containers_on_path(path, now);
        self.preexisting_paths.iter().flat_map(containers_of).collect()
    }

    /// Records one component of the path that the BPF program sends on a cache miss.
    pub fn add_path_component(
        &mut self,
        hierarchy_index: usize,
        id: u64,
        parent: u64,
        name: String,
    ) {
        self.path_components.insert((hierarchy_index, id), (parent, name));
    }

    /// Returns the decision for a sample from these cgroups. Cgroups that are seen for the first
    /// time become pending.
    pub fn check_sample(&mut self, ids: &CgroupIds) -> CgroupDecision {
        let Some(info) = self.cgroups.get_mut(ids) else {
            self.cgroups.insert(*ids, CgroupInfo::default());
            self.pending.insert(*ids, Instant::now());
            self.next_retry = Instant::now();
            return CgroupDecision::Pending;
        };
        info.is_recently_used = true;
        info.queue_cache_update(ids, &mut self.cache_updates);
        info.decision()
    }

    pub fn info(&self, ids: &CgroupIds) -> Option<&CgroupInfo> {
        self.cgroups.get(ids)
    }

    /// Forgets the cgroups that have had no sample since the last call. Returns them, so that the
    /// caller can remove them from the BPF cache too.
    pub fn evict_unused(&mut self) -> Vec<CgroupIds> {
        let is_unused = |ids: &CgroupIds, info: &mut CgroupInfo| {
            !std::mem::take(&mut info.is_recently_used) && !self.pending.contains_key(ids)
        };
        let evicted = Vec::from_iter(self.cgroups.extract_if(is_unused).map(|(ids, _)| ids));
        let mut components_in_use = FxHashSet::default();
        for (index, id) in self.cgroups.keys().flat_map(|ids| ids.iter().enumerate()) {
            let path = self.path_from_root(index, *id).unwrap_or_default();
            components_in_use.extend(path.into_iter().map(|(id, _)| (index, id)));
        }
        self.container_index.evict_removed();
        self.path_components.retain(|key, _| components_in_use.contains(key));
        evicted
    }

    /// Returns when to call [`Self::resolve_pending`] next, or `None` if no cgroup is pending.
    pub fn next_retry(&self) -> Option<Instant> {
        (!self.pending.is_empty()).then_some(self.next_retry)
    }

    /// Whether a cgroup that was first seen by `time` still lacks a decision, or has not been looked
    /// up in a scan of the engines' state yet. A profile that ends at `time` should wait if so.
    pub fn has_unresolved_before(&self, time: Instant) -> bool {
        self.pending.iter().any(|(ids, first_seen)| {
            *first_seen <= time
                && !(self.cgroups[ids].is_decided
                    && self.container_index.has_scanned_since(*first_seen))
        })
    }

    /// Returns the decisions that the caller must write to the BPF cache.
    pub fn take_cache_updates(&mut self) -> Vec<(CgroupIds, CgroupDecision)> {
        self.cache_updates
            .drain(..)
            .filter_map(|ids| Some((ids, self.cgroups.get(&ids)?.decision())))
            .collect()
    }

    /// Notes that the BPF cache was emptied. Each decision is queued again at its cgroup's next
    /// sample.
    pub fn note_cache_cleared(&mut self) {
        self.cgroups.values_mut().for_each(|info| info.is_cached = false);
    }

    /// Tries again to find a decision and a container name for each pending cgroup. It blocks only
    /// if `is_final_attempt`, when it waits for a new scan of the engines' state.
    pub fn resolve_pending(&mut self, is_final_attempt: bool) {
        let now = Instant::now();
        if self.pending.is_empty() || now < self.next_retry && !is_final_attempt {
            return;
        }
        let shortest_wait = self.pending.values().map(|first_seen| now - *first_seen).min();
        self.next_retry = now + MIN_RETRY_INTERVAL.max(shortest_wait.unwrap_or_default() / 20);
        if is_final_attempt {
            self.container_index.scan_and_wait()
        } else {
            self.container_index.poll_scan()
        }
        for (ids, first_seen) in std::mem::take(&mut self.pending) {
            let (mut info, is_complete) = self.look_up(&ids, first_seen);
            if is_complete || now - first_seen > CONTAINER_NAME_TIMEOUT {
                info.is_decided = true;
            } else {
                self.pending.insert(ids, first_seen);
            }
            info.is_recently_used = true;
            info.is_cached = self.cgroups[&ids].is_cached;
            info.queue_cache_update(&ids, &mut self.cache_updates);
            self.cgroups.insert(ids, info);
        }
        if !self.pending.is_empty() && !is_final_attempt {
            self.container_index.start_scan();
        }
    }

    /// Returns what is known about these cgroups now, and `true` if waiting would add nothing.
    fn look_up(&self, ids: &CgroupIds, first_seen: Instant) -> (CgroupInfo, bool) {
        let mut info = CgroupInfo::default();
        let mut in_subtree = self.subtrees.is_empty();
        let mut is_preexisting = true;
        for (index, hierarchy) in self.hierarchies.iter().enumerate() {
            let Some(components) = self.path_from_root(index, ids[index]) else {
                info.is_selected = self.subtrees.is_empty() && self.container_filter.allows_all();
                return (info, false);
            };
            in_subtree |= (self.subtrees.iter())
                .any(|subtree| subtree.hierarchy == *hierarchy && subtree.contains(&components));
            let names: Vec<&str> = components[1..].iter().map(|(_, name)| *name).collect();
            let path = format!("/{}", names.join("/"));
            is_preexisting &= names.is_empty() || self.preexisting_paths.contains(&path);
            if info.containers.is_empty() {
                info.containers = self.container_index.containers_on_path(&path, first_seen);
                if info.path.len() <= 1 || !info.containers.is_empty() {
                    info.path = path;
                }
            }
        }
        info.is_selected = in_subtree && self.container_filter.allows(&info.containers);
        info.is_decided = self.container_filter.allows_all();
        let has_name = info.containers.last().is_some_and(|container| !container.name.is_empty());
        let expects_no_name = is_preexisting && self.container_index.has_scanned_since(first_seen);
        (info, has_name || expects_no_name || !in_subtree)
    }

    /// Returns the path of these cgroups in one hierarchy, as ids and names from the root down.
    pub fn path_in(&self, hierarchy: Hierarchy, ids: &CgroupIds) -> Option<Vec<(u64, &str)>> {
        let index = self.hierarchies.iter().position(|watched| *watched == hierarchy)?;
        self.path_from_root(index, ids[index])
    }

    /// Returns the ids and names from the root down to cgroup `id`, or `None` if the BPF program has
    /// not sent every component yet.
    fn path_from_root(&self, hierarchy_index: usize, mut id: u64) -> Option<Vec<(u64, &str)>> {
        let mut path = Vec::new();
        while id != 0 && path.len() < MAX_PATH_DEPTH {
            let (parent, name) = self.path_components.get(&(hierarchy_index, id))?;
            path.push((id, name.as_str()));
            id = *parent;
        }
        path.reverse();
        (!path.is_empty()).then_some(path)
    }

    /// Returns a warning if containers in `profile` have no name and some of the engines' state could
    /// not be read. The warning counts those failures by reason.
    pub fn container_name_warning(&self, profile: &Profile) -> Option<Warning> {
        let containers = profile.tasks.iter().filter_map(|task| task.container.as_ref());
        let nameless =
            BTreeSet::from_iter(containers.filter(|container| container.name.is_empty()));
        if nameless.is_empty() {
            return None;
        }
        let errors = self.container_index.describe_errors()?;
        let message = format!(
            "{} of the containers show by id, and some container state could not be read ({errors}); run as root, or record with --runtime-root DIR",
            nameless.len()
        );
        Some(Warning::new("container-names", message))
    }
}

impl CgroupInfo {
    fn decision(&self) -> CgroupDecision {
        match (self.is_decided, self.is_selected) {
            (false, _) => CgroupDecision::Pending,
            (_, true) => CgroupDecision::Keep,
            _ => CgroupDecision::Reject,
        }
    }

    /// Adds `ids` to `queue` if the decision is final and is not in the BPF cache yet.
    fn queue_cache_update(&mut self, ids: &CgroupIds, queue: &mut Vec<CgroupIds>) {
        if self.is_decided && !self.is_cached {
            self.is_cached = true;
            queue.push(*ids);
        }
    }
}

#[test]
fn a_decision_is_cached_once_without_waiting_for_a_name_and_again_after_the_cache_is_cleared() {
    use CgroupDecision::{Keep, Pending};
    let mut filter = CgroupFilter::new(&TargetRequest::default(), &[]).unwrap();
    for index in 0..MAX_HIERARCHIES {
        filter.add_path_component(index, 1, 0, String::new());
        filter.add_path_component(index, 2, 1, "no-container.service".into());
    }
    let ids = [2; MAX_HIERARCHIES];
    let sample = |filter: &mut CgroupFilter| {
        let decision = filter.check_sample(&ids);
        filter.resolve_pending(false);
        (decision, filter.take_cache_updates().len())
    };
    assert_eq!([(); 2].map(|()| sample(&mut filter)), [(Pending, 1), (Keep, 0)]);
    filter.note_cache_cleared();
    assert_eq!([(); 2].map(|()| sample(&mut filter)), [(Keep, 1), (Keep, 0)]);
}
