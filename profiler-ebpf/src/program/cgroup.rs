//! The filter by cgroup and container.
//!
//! Userspace judges each cgroup once, by its path. Until it has, the program announces the path
//! and keeps the samples, so a cgroup made a moment ago loses none and needs no cgroup mount to
//! be named.

use aya_ebpf::macros::map;
use aya_ebpf::maps::{HashMap, PerCpuArray};
use profiler_ebpf::config::{CgroupIds, Hierarchy, MAX_VERDICTS, verdict};
use profiler_ebpf::wire::{CgroupRecord, kind};

use crate::kernel::{Loop, Typed, Untyped, now, on_this_cpu, rolled};
use crate::{ring, task};

const MAX_DEPTH: u32 = 64;

#[map]
static CGROUPS: HashMap<CgroupIds, u8> = HashMap::with_max_entries(MAX_VERDICTS, 0);

#[map]
static ANNOUNCEMENT: PerCpuArray<Announcement> = PerCpuArray::with_max_entries(1, 0);

struct Announcement {
    /// What this CPU last announced in full, and in which second. Userspace forgets cgroups that
    /// it has not seen for long.
    last: CgroupIds,
    second: u64,
    next_level: Untyped,
    record: CgroupRecord,
}

#[inline(always)]
pub fn ids(task: Typed) -> CgroupIds {
    [
        id(task, config!(hierarchies[0])).unwrap_or(0),
        id(task, config!(hierarchies[1])).unwrap_or(0),
        id(task, config!(hierarchies[2])).unwrap_or(0),
        id(task, config!(hierarchies[3])).unwrap_or(0),
    ]
}

#[inline(always)]
fn id(task: Typed, hierarchy: Hierarchy) -> Option<u64> {
    if hierarchy.version == 0 {
        return None;
    }
    let mut cgroup = task.follow(config!(layout.task_cgroups))?.follow(hierarchy.offset)?;
    if hierarchy.version == 1 {
        cgroup = cgroup.follow(config!(layout.css_cgroup))?;
    }
    Some(cgroup.follow(config!(layout.cgroup_node))?.read(config!(layout.node_id)))
}

/// `None` until userspace has judged these cgroups.
#[inline(always)]
pub fn is_wanted(ids: &CgroupIds) -> Option<bool> {
    // SAFETY: only userspace writes the map, and a stale verdict is checked again there.
    unsafe { CGROUPS.get(ids) }.map(|judged| *judged == verdict::KEEP)
}

/// Whether to keep a sample of the current task, which is in these cgroups.
#[inline(always)]
pub fn allow(ids: &CgroupIds) -> bool {
    is_wanted(ids).unwrap_or_else(|| {
        announce(ids);
        true
    })
}

#[inline(always)]
fn announce(ids: &CgroupIds) {
    let Some(announcement) = on_this_cpu(&ANNOUNCEMENT) else { return };
    let second = now() >> 30;
    if announcement
        .last
        .iter()
        .zip(ids)
        .fold(second ^ announcement.second, |differ, (a, b)| differ | a ^ b)
        == 0
    {
        return;
    }
    let mut slots = rolled(ids.len());
    if slots
        .all(|slot| announce_path(announcement, slot as u8, config!(hierarchies[slot % ids.len()])))
    {
        (announcement.last, announcement.second) = (*ids, second);
    }
}

/// Returns whether every level up to the root was sent.
#[inline(always)]
fn announce_path(announcement: &mut Announcement, slot: u8, hierarchy: Hierarchy) -> bool {
    if hierarchy.version == 0 {
        return true;
    }
    // A cgroup starts with a css of its own, so this leads to the cgroup under both versions.
    announcement.next_level = task::current_untyped()
        .follow(config!(layout.task_cgroups))
        .follow(hierarchy.offset)
        .follow(config!(layout.css_cgroup));
    announcement.record.kind = kind::CGROUP;
    announcement.record.hierarchy = slot;
    Levels(announcement).repeat(MAX_DEPTH);
    announcement.next_level.0 == 0
}

struct Levels<'a>(&'a mut Announcement);

impl Loop for Levels<'_> {
    #[inline(always)]
    fn round(&mut self) -> bool {
        let Announcement { next_level, record, .. } = self.0;
        let node = next_level.follow(config!(layout.cgroup_node));
        let parent = next_level.follow(config!(layout.css_parent));
        record.id = node.read(config!(layout.node_id));
        record.parent = parent.follow(config!(layout.cgroup_node)).read(config!(layout.node_id));
        node.follow(config!(layout.node_name)).read_string(&mut record.name);
        if !ring::send_or_count(record, size_of::<CgroupRecord>(), true) {
            return false;
        }
        *next_level = parent;
        parent.0 != 0
    }
}
