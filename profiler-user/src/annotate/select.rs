//! Finds the function that a name on the command line means.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use bpfprof_profile::text::{count, printable};
use bpfprof_profile::view::name_with_offset;
use bpfprof_profile::{Id, Location, Profile};

const MAX_LISTED: usize = 20;

#[derive(Default)]
struct Candidate<'a> {
    name: &'a str,
    locations: Vec<Id<Location>>,
    weight: u64,
}

/// Returns the function's name, the locations in its code, and notes for the user about the choice.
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
    // Candidates are keyed by full name. The tiers of a JIT function have different full names, so
    // those are keyed by short name. Two files may each have a script function of one name.
    let mut all = BTreeMap::<String, Candidate>::new();
    for (id, location) in profile.locations.with_ids() {
        let function = location.lines.last().map(|line| &profile.functions[line.function]);
        let key = match function {
            Some(function) if !profile.is_managed(location) => Some(function.full_name.clone()),
            Some(function) if function.file.is_empty() => Some(function.name.clone()),
            Some(function) => Some(format!("{} ({})", function.name, function.file)),
            None => name_with_offset(profile, location),
        };
        let Some(key) = key else { continue };
        let candidate = all.entry(key).or_default();
        candidate.name = function.map_or("", |function| &function.name);
        candidate.locations.push(id);
        candidate.weight = candidate.weight.saturating_add(weights[id.index()]);
    }
    let wanted = ["_[j]", "_[i]", "_[k]"]
        .iter()
        .find_map(|suffix| wanted.strip_suffix(suffix))
        .unwrap_or(wanted);
    let inlines = |candidate: &Candidate| {
        let mut lines = candidate
            .locations
            .iter()
            .flat_map(|id| profile.locations[*id].lines.iter().rev().skip(1));
        lines.any(|line| profile.functions[line.function].name == wanted)
    };
    type NameMatcher<'a> = &'a dyn Fn(&str, &Candidate) -> bool;
    let tests: [NameMatcher; 4] = [
        &|full_name, _| full_name == wanted,
        &|_, candidate| candidate.name == wanted,
        &|_, candidate| inlines(candidate),
        // The name of a file is no reason to list its unnamed functions.
        &|full_name, candidate| {
            candidate.name.contains(wanted)
                || full_name.contains(wanted)
                    && (!candidate.name.is_empty() || wanted.contains("0x"))
        },
    ];
    let matches = tests.map(|test| {
        Vec::from_iter(all.iter().filter(|(full_name, candidate)| test(full_name, candidate)))
    });
    let Some((test, mut found)) =
        matches.into_iter().enumerate().find(|(_, found)| !found.is_empty())
    else {
        bail!(
            "no sampled function has \"{}\" in its name\n  `bpfprof report PROFILE` lists them; for one that is inlined, give its caller",
            printable(wanted)
        );
    };
    let (wanted, is_inlined) = (printable(wanted), test == 2);
    if let [(full_name, only)] = found[..] {
        let note = is_inlined.then(|| format!("{wanted} ran only inlined in this function."));
        let notes = note.into_iter().chain(note_on_inlining(profile, only.name)).collect();
        return Ok((full_name.to_string(), only.locations.clone(), notes));
    }
    found.sort_by_key(|(_, candidate)| std::cmp::Reverse(candidate.weight));
    let listed: String = found
        .iter()
        .take(MAX_LISTED)
        .map(|(full_name, _)| format!("\n  {}", printable(full_name)))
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

/// A listing has only the function's own code, so a function that a compiler has begun to inline seems to have shrunk.
fn note_on_inlining(profile: &Profile, name: &str) -> Option<String> {
    let has_it_inlined = |location: &Location| {
        let names = location.lines.iter().map(|line| &profile.functions[line.function].name);
        names.rev().position(|own| own == name).is_some_and(|depth| depth > 0)
    };
    let is_elsewhere = Vec::from_iter(profile.locations.iter().map(has_it_inlined));
    let stacks = profile
        .stack_weights()
        .filter(|(stack, _)| stack.frames.iter().any(|id| is_elsewhere[id.index()]));
    let weight = stacks.fold(0u64, |sum, (_, weight)| sum.saturating_add(weight));
    (weight > 0).then(|| {
        format!(
            "{} {} have it inlined in other functions, and are not counted here.",
            count(weight),
            profile.recording.unit()
        )
    })
}

#[test]
fn a_function_that_also_ran_inlined_says_so() {
    use bpfprof_profile::{Function, Line, Stack};
    let mut profile = bpfprof_profile::example::profile(&[("app;main", 5)]);
    let [inner, outer] = ["inner", "outer"]
        .map(|name| Line { function: profile.functions.push(Function::named(name)), number: 1 });
    let [_, inlined] = [vec![inner], vec![inner, outer]]
        .map(|lines| profile.locations.push(Location { lines, ..Location::default() }));
    assert_eq!(function(&profile, "inner").unwrap().2, [""; 0]);
    profile.rows[0].stack =
        profile.stacks.push(Stack { frames: vec![inlined], ..Stack::default() });
    assert!(
        function(&profile, "inner").unwrap().2[0].contains("have it inlined in other functions")
    );
    assert_eq!(function(&profile, "outer").unwrap().2, [""; 0]);
}
