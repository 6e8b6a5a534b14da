//! Finds the function that a name means.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use bpfprof_profile::text::printable;
use bpfprof_profile::{Id, Location, Profile};

const MAX_LISTED: usize = 20;

#[derive(Default)]
struct Candidate<'a> {
    name: &'a str,
    locations: Vec<Id<Location>>,
    weight: u64,
}

/// Returns its name, the locations in its own code, and what the user should know of the choice.
pub fn function(
    profile: &Profile,
    wanted: &str,
) -> Result<(String, Vec<Id<Location>>, Vec<String>)> {
    let mut weights = vec![0u64; profile.locations.len()];
    for (stack, weight) in profile.stack_weights() {
        for id in stack.frames.iter().chain(&stack.exact) {
            weights[id.index()] = weights[id.index()].saturating_add(weight);
        }
    }
    // By whole name. A JIT's tiers differ in theirs, and are one function.
    let mut all = BTreeMap::<&str, Candidate>::new();
    for (id, location) in profile.locations.with_ids() {
        let Some(function) = location.lines.last().map(|line| &profile.functions[line.function])
        else {
            continue;
        };
        let candidate = all
            .entry(if profile.is_managed(location) { &function.name } else { &function.full_name })
            .or_default();
        candidate.name = &function.name;
        candidate.locations.push(id);
        candidate.weight = candidate.weight.saturating_add(weights[id.index()]);
    }
    let wanted =
        ["_[j]", "_[i]", "_[k]"].iter().find_map(|it| wanted.strip_suffix(it)).unwrap_or(wanted);
    let inlines = |it: &Candidate| {
        let mut lines =
            it.locations.iter().flat_map(|id| profile.locations[*id].lines.iter().rev().skip(1));
        lines.any(|line| profile.functions[line.function].name == wanted)
    };
    type Test<'a> = &'a dyn Fn(&str, &Candidate) -> bool;
    let tests: [Test; 4] = [
        &|whole, _| whole == wanted,
        &|_, it| it.name == wanted,
        &|_, it| inlines(it),
        &|whole, it| it.name.contains(wanted) || whole.contains(wanted),
    ];
    let matches =
        tests.map(|test| Vec::from_iter(all.iter().filter(|(whole, it)| test(whole, it))));
    let Some((test, mut found)) =
        matches.into_iter().enumerate().find(|(_, found)| !found.is_empty())
    else {
        bail!(
            "no sampled function has \"{}\" in its name\n  `bpfprof report PROFILE` lists them; for one that is inlined, give its caller",
            printable(wanted)
        );
    };
    let (wanted, is_inlined) = (printable(wanted), test == 2);
    if let [(whole, only)] = found[..] {
        let note = is_inlined.then(|| format!("{wanted} ran only inlined in this function."));
        return Ok((whole.to_string(), only.locations.clone(), Vec::from_iter(note)));
    }
    found.sort_by_key(|(_, it)| std::cmp::Reverse(it.weight));
    let listed: String = found
        .iter()
        .take(MAX_LISTED)
        .map(|(whole, _)| format!("\n  {}", printable(whole)))
        .collect();
    let more =
        found.len().checked_sub(MAX_LISTED + 1).map(|rest| format!("\n  and {} more", rest + 1));
    let how = if is_inlined { "is inlined in" } else { "matches" };
    bail!(
        "\"{wanted}\" {how} {} functions; give one of them{listed}{}",
        found.len(),
        more.unwrap_or_default()
    )
}
