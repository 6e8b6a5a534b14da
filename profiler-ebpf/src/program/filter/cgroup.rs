//! The filter by cgroup and container.
//!
//! Userspace decides once for each cgroup, by its path, and caches the decision in `CGROUP_FILTER`.
//! On a miss, the program sends the path to userspace and keeps the sample. So a cgroup that was
//! made a moment ago loses no samples, and no cgroup mount is needed to name it.

use aya_ebpf::macros::map;
use aya_ebpf::maps::{HashMap, PerCpuArray};
use profiler_ebpf::abi::{
    CGROUP_FILTER_ENTRIES, CgroupHierarchy, CgroupIds, CgroupRecord, cgroup_filter, record_kind,
};

use crate::kernel::{BtfPtr, GROWING_MAP, ProbeReadPtr, now};
use crate::verifier::{no_unroll, read_once};
use crate::{ring, task};

#[map]
static CGROUP_FILTER: HashMap<CgroupIds, u8> =
    HashMap::with_max_entries(CGROUP_FILTER_ENTRIES, GROWING_MAP);

/// The task iterator has a sender of its own, because any probe may interrupt it.
#[map]
static PATH_SENDERS: PerCpuArray<PathSender> = PerCpuArray::with_max_entries(2, 0);
const OF_PROBES: u32 = 0;
const OF_ITERATOR: u32 = 1;

#[inline(always)]
fn sender(owner: u32) -> Option<&'static mut PathSender> {
    // SAFETY: nothing else uses the value during this run, for the reasons in `on_this_cpu`.
    PATH_SENDERS.get_ptr_mut(owner).map(|sender| unsafe { &mut *sender })
}

struct PathSender {
    /// The cgroups whose paths this CPU last sent in full.
    last_sent: CgroupIds,
    /// The second in which they were sent. They are sent again on a miss in a later second, because
    /// userspace forgets the cgroups that it has not seen for a while.
    second: u64,
    /// The cgroup whose name is sent next, on the way up to the root.
    next_level: ProbeReadPtr,
    record: CgroupRecord,
}

#[inline(always)]
pub fn ids(task: BtfPtr) -> CgroupIds {
    [
        id(task, config!(hierarchies[0])).unwrap_or(0),
        id(task, config!(hierarchies[1])).unwrap_or(0),
        id(task, config!(hierarchies[2])).unwrap_or(0),
        id(task, config!(hierarchies[3])).unwrap_or(0),
    ]
}

#[inline(always)]
fn id(task: BtfPtr, hierarchy: CgroupHierarchy) -> Option<u64> {
    if hierarchy.version == 0 {
        return None;
    }
    let mut cgroup = task.follow(config!(offsets.task_cgroups))?.follow(hierarchy.offset)?;
    if hierarchy.version == 1 {
        cgroup = cgroup.follow(config!(offsets.css_cgroup))?;
    }
    Some(cgroup.follow(config!(offsets.cgroup_node))?.read(config!(offsets.node_id)))
}

/// Returns what userspace decided about these cgroups, or `None` if it has not decided yet.
#[inline(always)]
pub fn is_wanted(ids: &CgroupIds) -> Option<bool> {
    // SAFETY: only userspace writes the map, and it filters each sample again, so a stale value does
    // no harm.
    unsafe { CGROUP_FILTER.get(ids) }.map(|decision| *decision == cgroup_filter::KEEP)
}

/// Returns whether to keep a sample of the current task, which is in these cgroups.
#[inline(always)]
pub fn allows(ids: &CgroupIds) -> bool {
    is_wanted(ids).unwrap_or_else(|| {
        send_paths(OF_PROBES, task::current_for_probe_read(), ids);
        true
    })
}

/// Sends the paths of a task that the iterator has met, unless userspace has decided about them.
#[inline(always)]
pub fn send_paths_of_listed(task: ProbeReadPtr, ids: &CgroupIds) {
    if is_wanted(ids).is_none() {
        send_paths(OF_ITERATOR, task, ids);
    }
}

#[inline(always)]
fn send_paths(owner: u32, task: ProbeReadPtr, ids: &CgroupIds) {
    let Some(sender) = sender(owner) else { return };
    let second = now() >> 30;
    let pairs = sender.last_sent.iter().zip(ids);
    if pairs.fold(second ^ sender.second, |differences, (old, new)| differences | old ^ new) == 0 {
        return;
    }
    let mut slots = no_unroll(ids.len());
    if slots.all(|slot| send_path(owner, task, slot as u8, config!(hierarchies[slot % ids.len()])))
    {
        (sender.last_sent, sender.second) = (*ids, second);
    }
}

/// Sends a task's path in one hierarchy, and returns whether it got all the way to the root.
#[inline(always)]
fn send_path(owner: u32, task: ProbeReadPtr, slot: u8, hierarchy: CgroupHierarchy) -> bool {
    if hierarchy.version == 0 {
        return true;
    }
    let Some(sender) = sender(owner) else { return false };
    // `struct cgroup` starts with a `cgroup_subsys_state` that points back to it, so this leads to the
    // cgroup under both v1 and v2.
    sender.next_level = task
        .follow(config!(offsets.task_cgroups))
        .follow(hierarchy.offset)
        .follow(config!(offsets.css_cgroup));
    sender.record.kind = record_kind::CGROUP;
    sender.record.hierarchy = slot;
    send_cgroup_path(owner);
    read_once(&sender.next_level.0) == 0
}

// At most 64 components of a path are sent.
bounded_loop!(fn send_cgroup_path(owner: u32), send_cgroup_names: 8 squared times send_cgroup_name);

global_function! {
    fn send_cgroup_name(owner: u32) -> bool {
        let Some(PathSender { next_level, record, .. }) = sender(owner) else {
            return false;
        };
        let node = next_level.follow(config!(offsets.cgroup_node));
        let parent = next_level.follow(config!(offsets.css_parent));
        record.id = node.read(config!(offsets.node_id));
        record.parent = parent.follow(config!(offsets.cgroup_node)).read(config!(offsets.node_id));
        node.follow(config!(offsets.node_name)).read_string(&mut record.name);
        if !ring::send_or_count(record, size_of::<CgroupRecord>(), true) {
            return false;
        }
        *next_level = parent;
        parent.0 != 0
    }
}
