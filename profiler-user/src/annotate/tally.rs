//! Adds up a function's samples at each of its locations.

use std::collections::BTreeMap;

use bpfprof_profile::{Id, Location, Profile, view};
use rustc_hash::FxHashMap;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LocationWeights {
    pub self_weight: u64,
    /// The weight of the samples in the kernel, during a system call or a fault at this
    /// instruction.
    pub kernel: u64,
    /// The weight of the samples in each function that this instruction called.
    pub callees: BTreeMap<String, u64>,
}

impl LocationWeights {
    pub fn weight(&self) -> u64 {
        self.self_weight + self.kernel + self.callees.values().sum::<u64>()
    }
}

impl std::ops::AddAssign for LocationWeights {
    fn add_assign(&mut self, other: Self) {
        (self.self_weight, self.kernel) =
            (self.self_weight + other.self_weight, self.kernel + other.kernel);
        other
            .callees
            .into_iter()
            .for_each(|(name, weight)| *self.callees.entry(name).or_default() += weight);
    }
}

/// Charges each stack once, to its innermost frame in the function. Samples in an interrupt are not
/// charged.
pub fn of(profile: &Profile, locations: &[Id<Location>]) -> Vec<(Id<Location>, LocationWeights)> {
    let mut tallies =
        FxHashMap::from_iter(locations.iter().map(|id| (*id, LocationWeights::default())));
    // An interpreter's frames stand among those of its native code, whereas compiled code calls them.
    let is_compiled = locations.iter().any(|id| profile.is_managed(&profile.locations[*id]));
    let is_native =
        |id: &&Id<Location>| is_compiled || !profile.is_interpreted(&profile.locations[**id]);
    for (stack, weight) in profile.stack_weights().filter(|(stack, _)| stack.interrupt.is_none()) {
        if let Some(tally) = stack.exact.and_then(|id| tallies.get_mut(&id)) {
            tally.self_weight += weight;
            continue;
        }
        let frames = Vec::from_iter(stack.frames.iter().filter(is_native));
        let Some(depth) = frames.iter().position(|id| tallies.contains_key(id)) else { continue };
        let tally = tallies.entry(*frames[depth]).or_default();
        match depth {
            // The precise event reported an instruction elsewhere, so this one is not charged.
            0 if stack.exact.is_some() => {}
            0 => tally.self_weight += weight,
            _ if depth == stack.kernel_frames => tally.kernel += weight,
            _ => {
                let names = view::names(
                    profile,
                    &profile.locations[*frames[depth - 1]],
                    &view::ViewOptions::default(),
                );
                *tally.callees.entry(names[0].to_string()).or_default() += weight;
            }
        }
    }
    locations.iter().filter_map(|id| Some((*id, tallies.remove(id)?))).collect()
}
