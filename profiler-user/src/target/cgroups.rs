//! Learns the cgroups that samples come from, says whose they are, and judges whether they count.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bpfprof_profile::Container;
use profiler_ebpf::config::{CgroupIds, HIERARCHIES};
use rustc_hash::{FxHashMap, FxHashSet};

use super::cgroupfs::{self, Hierarchy, Subtree};
use super::containers::Choice;
use super::runtimes::Catalog;
use super::{Request, procfs};
use crate::os::capabilities;

/// A runtime writes a container's name after it makes the cgroup: on a busy host, seconds after.
const WAIT_FOR_NAME: Duration = Duration::from_secs(20);
/// Or after a twentieth of the time that the newest cgroup has waited, if that is longer.
const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(50);
const MAX_DEPTH: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Keep,
    Reject,
    /// Too new to tell. Its samples are kept until then.
    Undecided,
}

/// What is known of the tasks that share one cgroup in every watched hierarchy.
#[derive(Debug, Default)]
pub struct Place {
    pub path: String,
    /// Outermost first: containers may nest.
    pub containers: Vec<Container>,
    pub wanted: bool,
    /// Whether it has had a sample since the last sweep.
    is_in_use: bool,
    /// Whether `wanted` is final. Without a choice of containers, it need not wait for a name.
    is_judged: bool,
    /// Whether the kernel has the verdict, or is about to.
    is_told: bool,
}

pub struct Cgroups {
    hierarchies: Vec<Hierarchy>,
    subtrees: Vec<Subtree>,
    choice: Choice,
    catalog: Catalog,
    /// By hierarchy slot and id: the parent's id, and the name.
    levels: FxHashMap<(usize, u64), (u64, String)>,
    /// Paths that were in use before the recording, so whose containers have their names already.
    old_paths: FxHashSet<String>,
    places: FxHashMap<CgroupIds, Place>,
    /// With the time when each was first seen.
    undecided: FxHashMap<CgroupIds, Instant>,
    next_look: Instant,
    untold: Vec<CgroupIds>,
}

impl Cgroups {
    pub fn resolve(request: &Request, runtime_roots: &[PathBuf]) -> Result<Self> {
        let mut cgroups = Self {
            hierarchies: Hierarchy::for_containers(),
            subtrees: Vec::new(),
            choice: Choice::default(),
            catalog: Catalog::new(runtime_roots)?,
            levels: FxHashMap::default(),
            old_paths: FxHashSet::default(),
            places: FxHashMap::default(),
            undecided: FxHashMap::default(),
            next_look: Instant::now(),
            untold: Vec::new(),
        };
        for path in &request.cgroups {
            let subtree = cgroupfs::find(path)?;
            if !cgroups.hierarchies.contains(&subtree.hierarchy) {
                cgroups.hierarchies.push(subtree.hierarchy);
            }
            cgroups.subtrees.push(subtree);
        }
        ensure!(
            cgroups.hierarchies.len() <= HIERARCHIES,
            "the --cgroup paths are in too many hierarchies\n  name them all in one"
        );
        if !(request.containers.is_empty() && request.pods.is_empty()) {
            cgroups.choice = Choice::pick(request, cgroups.running_containers(), "running")?;
        }
        Ok(cgroups)
    }

    /// In the order of [`CgroupIds`].
    pub fn hierarchies(&self) -> &[Hierarchy] {
        &self.hierarchies
    }

    /// The folders in which some runtime's state has been found.
    pub fn runtime_roots(&self) -> Vec<PathBuf> {
        self.catalog.roots_in_use()
    }

    /// The containers that have a process.
    pub fn running_containers(&mut self) -> BTreeSet<Container> {
        let _sampler = capabilities::raise();
        for text in procfs::pids()
            .into_iter()
            .filter_map(|pid| procfs::read(&format!("/proc/{pid}/cgroup")))
        {
            let watched = cgroupfs::memberships(&text)
                .into_iter()
                .filter(|it| self.hierarchies.contains(&it.0));
            self.old_paths.extend(watched.map(|(_, path)| path));
        }
        // Under v2, this also finds those whose processes are outside our pid namespace.
        self.old_paths.extend(cgroupfs::populated_paths());
        let now = Instant::now();
        self.catalog.refresh();
        self.old_paths.iter().flat_map(|path| self.catalog.containers_along(path, now)).collect()
    }

    /// Takes in one level of a path that the kernel announced.
    pub fn learn(&mut self, slot: usize, id: u64, parent: u64, name: String) {
        self.levels.insert((slot, id), (parent, name));
    }

    pub fn verdict(&mut self, ids: &CgroupIds) -> Verdict {
        match self.places.get_mut(ids) {
            Some(place) => {
                place.is_in_use = true;
                self.untold.extend(place.wants_telling().then_some(*ids));
                place.verdict()
            }
            None => {
                self.places.insert(*ids, Place::default());
                self.undecided.insert(*ids, Instant::now());
                self.next_look = Instant::now();
                Verdict::Undecided
            }
        }
    }

    pub fn place(&self, ids: &CgroupIds) -> Option<&Place> {
        self.places.get(ids)
    }

    /// Forgets the cgroups that have had no sample since the last call, and returns them.
    pub fn sweep(&mut self) -> Vec<CgroupIds> {
        let is_unused = |ids: &CgroupIds, it: &mut Place| {
            !std::mem::take(&mut it.is_in_use) && !self.undecided.contains_key(ids)
        };
        let unused = Vec::from_iter(self.places.extract_if(is_unused).map(|(ids, _)| ids));
        let paths = self.places.keys().flat_map(|ids| ids.iter().enumerate());
        let levels = |(slot, id): (usize, &u64)| {
            self.ancestry(slot, *id).into_iter().flatten().map(move |it| (slot, it.0))
        };
        let kept = FxHashSet::from_iter(paths.flat_map(levels));
        self.catalog.sweep();
        self.levels.retain(|level, _| kept.contains(level));
        unused
    }

    /// When [`Self::decide`] has work, if it has any.
    pub fn next_look(&self) -> Option<Instant> {
        (!self.undecided.is_empty()).then_some(self.next_look)
    }

    /// Whether some samples from before `time` may yet turn out to be wanted, or have not been
    /// looked up among the containers.
    pub fn lacks_verdicts_from(&self, time: Instant) -> bool {
        self.undecided.iter().any(|(ids, since)| {
            *since <= time && !(self.places[ids].is_judged && self.catalog.is_as_new_as(*since))
        })
    }

    /// The verdicts that the kernel should have.
    pub fn take_untold(&mut self) -> Vec<(CgroupIds, Verdict)> {
        self.untold
            .drain(..)
            .filter_map(|ids| Some((ids, self.places.get(&ids)?.verdict())))
            .collect()
    }

    /// The kernel has lost its verdicts. It gets each again at that cgroup's next sample.
    pub fn forget_telling(&mut self) {
        self.places.values_mut().for_each(|place| place.is_told = false);
    }

    /// Looks again at the cgroups that lack a verdict or a name.
    pub fn decide(&mut self, last_chance: bool) {
        let now = Instant::now();
        if self.undecided.is_empty() || now < self.next_look && !last_chance {
            return;
        }
        let waited = self.undecided.values().map(|since| now - *since).min().unwrap_or_default();
        self.next_look = now + LOOK_AGAIN_AFTER.max(waited / 20);
        if last_chance {
            self.catalog.refresh()
        } else {
            self.catalog.update()
        }
        for (ids, since) in std::mem::take(&mut self.undecided) {
            let (mut place, settled) = self.examine(&ids, since);
            if settled || now - since > WAIT_FOR_NAME {
                place.is_judged = true;
            } else {
                self.undecided.insert(ids, since);
            }
            (place.is_in_use, place.is_told) = (true, self.places[&ids].is_told);
            self.untold.extend(place.wants_telling().then_some(ids));
            self.places.insert(ids, place);
        }
        if !self.undecided.is_empty() && !last_chance {
            self.catalog.start_reading();
        }
    }

    /// The place as it looks now, and whether more could be learned by waiting.
    fn examine(&self, ids: &CgroupIds, since: Instant) -> (Place, bool) {
        let mut place = Place::default();
        let mut in_subtree = self.subtrees.is_empty();
        let mut all_old = true;
        for (slot, hierarchy) in self.hierarchies.iter().enumerate() {
            let Some(levels) = self.ancestry(slot, ids[slot]) else {
                place.wanted = self.subtrees.is_empty() && self.choice.allows_all();
                return (place, false);
            };
            let mut subtrees = self.subtrees.iter().filter(|it| it.hierarchy == *hierarchy);
            in_subtree |= subtrees.any(|subtree| holds(subtree, &levels));
            let names: Vec<&str> = levels[1..].iter().map(|(_, name)| *name).collect();
            let path = format!("/{}", names.join("/"));
            all_old &= names.is_empty() || self.old_paths.contains(&path);
            if place.containers.is_empty() {
                place.containers = self.catalog.containers_along(&path, since);
                if place.path.len() <= 1 || !place.containers.is_empty() {
                    place.path = path;
                }
            }
        }
        place.wanted = in_subtree && self.choice.allows(&place.containers);
        place.is_judged = self.choice.allows_all();
        let named = place.containers.last().is_some_and(|container| !container.name.is_empty());
        (place, all_old && self.catalog.is_as_new_as(since) || named || !in_subtree)
    }

    /// The path of these cgroups in one hierarchy, as ids and names from the root down.
    pub fn levels_in(&self, hierarchy: Hierarchy, ids: &CgroupIds) -> Option<Vec<(u64, &str)>> {
        let slot = self.hierarchies.iter().position(|watched| *watched == hierarchy)?;
        self.ancestry(slot, ids[slot])
    }

    /// Ids and names from the root down, if every level has been announced.
    fn ancestry(&self, slot: usize, mut id: u64) -> Option<Vec<(u64, &str)>> {
        let mut levels = Vec::new();
        while id != 0 && levels.len() < MAX_DEPTH {
            let (parent, name) = self.levels.get(&(slot, id))?;
            levels.push((id, name.as_str()));
            id = *parent;
        }
        levels.reverse();
        (!levels.is_empty()).then_some(levels)
    }
}

fn holds(subtree: &Subtree, levels: &[(u64, &str)]) -> bool {
    let mut below = levels.iter().skip_while(|(id, _)| *id != subtree.anchor);
    below.next().is_some()
        && subtree.names.iter().all(|wanted| below.next().is_some_and(|(_, name)| name == wanted))
}

impl Place {
    fn verdict(&self) -> Verdict {
        match (self.is_judged, self.wanted) {
            (false, _) => Verdict::Undecided,
            (_, true) => Verdict::Keep,
            _ => Verdict::Reject,
        }
    }

    /// True once for each verdict.
    fn wants_telling(&mut self) -> bool {
        self.is_judged && !std::mem::replace(&mut self.is_told, true)
    }
}

#[test]
fn a_cgroup_is_judged_without_a_name_and_again_once_the_kernel_has_lost_that() {
    let mut cgroups = Cgroups::resolve(&Request::default(), &[]).unwrap();
    for slot in 0..HIERARCHIES {
        cgroups.learn(slot, 1, 0, String::new());
        cgroups.learn(slot, 2, 1, "no-container.service".into());
    }
    let ids = [2; HIERARCHIES];
    let sample = |cgroups: &mut Cgroups| {
        let verdict = cgroups.verdict(&ids);
        cgroups.decide(false);
        (verdict, cgroups.take_untold().len())
    };
    assert_eq!(
        [(); 2].map(|()| sample(&mut cgroups)),
        [(Verdict::Undecided, 1), (Verdict::Keep, 0)]
    );
    cgroups.forget_telling();
    assert_eq!([(); 2].map(|()| sample(&mut cgroups)), [(Verdict::Keep, 1), (Verdict::Keep, 0)]);
}
