//! Adds up a function's samples at each of its locations.

use std::collections::BTreeMap;

use bpfprof_profile::{Id, Location, ModuleKind, Profile, view};
use rustc_hash::FxHashMap;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tally {
    pub own: u64,
    /// In a system call or a fault.
    pub kernel: u64,
    /// In the functions that it called.
    pub callees: BTreeMap<String, u64>,
}

impl Tally {
    pub fn weight(&self) -> u64 {
        self.own + self.kernel + self.callees.values().sum::<u64>()
    }
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        (self.own, self.kernel) = (self.own + other.own, self.kernel + other.kernel);
        other
            .callees
            .into_iter()
            .for_each(|(name, weight)| *self.callees.entry(name).or_default() += weight);
    }
}

/// A stack counts once, at its innermost frame in the function. An interrupt's does not count.
pub fn of(profile: &Profile, locations: &[Id<Location>]) -> Vec<(Id<Location>, Tally)> {
    let mut tallies = FxHashMap::from_iter(locations.iter().map(|id| (*id, Tally::default())));
    let is_native = |id: &&Id<Location>| {
        profile.locations[**id]
            .module
            .is_none_or(|it| profile.modules[it].kind != ModuleKind::Interpreted)
    };
    for (stack, weight) in profile.stack_weights().filter(|(stack, _)| stack.interrupt.is_none()) {
        if let Some(tally) = stack.exact.and_then(|id| tallies.get_mut(&id)) {
            tally.own += weight;
            continue;
        }
        let frames = Vec::from_iter(stack.frames.iter().filter(is_native));
        let Some(depth) = frames.iter().position(|id| tallies.contains_key(id)) else { continue };
        let tally = tallies.entry(*frames[depth]).or_default();
        match depth {
            // The CPU blamed an instruction elsewhere.
            0 if stack.exact.is_some() => {}
            0 => tally.own += weight,
            _ if depth == stack.kernel_frames => tally.kernel += weight,
            _ => {
                let names = view::names(
                    profile,
                    &profile.locations[*frames[depth - 1]],
                    &view::Options::default(),
                );
                *tally.callees.entry(names[0].to_string()).or_default() += weight;
            }
        }
    }
    locations.iter().filter_map(|id| Some((*id, tallies.remove(id)?))).collect()
}
