//! .NET replaces a method whose loop has got hot while it runs. The new code's frame record returns
//! into the old code and leads on to the caller's caller, so a walk finds the method twice and
//! its caller never.

use bpfprof_profile::{Id, Location, Profile};

/// Puts `[unknown]` where the caller belongs.
pub fn mark_lost_callers(profile: &mut Profile) {
    let function = |location: &Location| {
        location
            .lines
            .last()
            .filter(|_| profile.is_managed(location))
            .map(|it| &profile.functions[it.function])
    };
    let is_new = Vec::from_iter(
        profile
            .locations
            .iter()
            .map(|it| function(it).is_some_and(|it| it.full_name.ends_with("OSR]"))),
    );
    if !is_new.contains(&true) {
        return;
    }
    let name = |id: Id<Location>| function(&profile.locations[id]).map(|it| &it.name);
    let mut lost = Vec::new();
    for (id, stack) in profile.stacks.with_ids() {
        let pairs = stack.frames.windows(2).enumerate();
        let twice =
            pairs.filter(|(_, pair)| is_new[pair[0].index()] && name(pair[0]) == name(pair[1]));
        lost.extend(twice.map(|(depth, _)| (id, depth + 1)));
    }
    let unknown = profile.locations.push(Location::default());
    lost.into_iter().for_each(|(id, depth)| profile.stacks[id].frames[depth] = unknown);
}
