//! Shows a script function's samples by source line.

use std::collections::BTreeMap;

use bpfprof_profile::text::{columns, count, percent, percent_of, ratio};
use bpfprof_profile::{Id, Location, Profile};
use rustc_hash::FxHashMap;

use super::SourceFiles;
use super::text::{finish, shortened, words};

/// This many lines are shown before the first sampled one and after the last.
const CONTEXT_LINES: u32 = 3;
/// Of a function whose samples are further apart than this, only the sampled lines are shown.
const MAX_LINES: u32 = 10_000;
const MAX_LINE_CHARACTERS: usize = 100;

#[derive(Default)]
struct LineWeights {
    /// This includes the native code and the kernel that the line called.
    self_weight: u64,
    /// The weight in each script function that the line called.
    callees: BTreeMap<String, u64>,
}

impl LineWeights {
    fn calls(&self) -> u64 {
        self.callees.values().sum()
    }
}

pub struct ScriptAnnotation {
    name: String,
    file: String,
    /// The key 0 has the samples whose line is not known.
    lines: BTreeMap<u32, LineWeights>,
    weight: u64,
    whole: u64,
    unit: String,
    pub event: String,
}

impl ScriptAnnotation {
    /// Charges each stack once, to its innermost frame in the function.
    pub(super) fn of(profile: &Profile, name: String, locations: &[Id<Location>]) -> Self {
        let own = |id: &Id<Location>| Some((*id, *profile.locations[*id].lines.last()?));
        let own = FxHashMap::from_iter(locations.iter().filter_map(own));
        let mut lines = BTreeMap::<u32, LineWeights>::new();
        for (stack, weight) in
            profile.stack_weights().filter(|(stack, _)| stack.interrupt.is_none())
        {
            let Some(depth) = stack.frames.iter().position(|id| own.contains_key(id)) else {
                continue;
            };
            let line = lines.entry(own[&stack.frames[depth]].number).or_default();
            let inlined = profile.locations[stack.frames[depth]].lines.iter().rev().nth(1);
            let mut inner = stack.frames[..depth].iter().map(|id| &profile.locations[*id]);
            match inlined.or_else(|| inner.rfind(|at| profile.is_managed(at))?.lines.last()) {
                None => line.self_weight += weight,
                Some(callee) => {
                    let name = profile.functions[callee.function].name.clone();
                    *line.callees.entry(name).or_default() += weight;
                }
            }
        }
        let file = own.values().next().map(|line| profile.functions[line.function].file.clone());
        Self {
            name,
            file: file.unwrap_or_default(),
            weight: lines.values().map(|line| line.self_weight + line.calls()).sum(),
            lines,
            whole: profile.stack_weights().map(|(_, weight)| weight).sum(),
            unit: profile.recording.unit().into(),
            event: profile.recording.event.clone(),
        }
    }

    fn heading(&self) -> String {
        format!(
            "{}: {} {} ({} of the profile), {} in its own lines and their native calls",
            self.name,
            count(self.weight),
            self.unit,
            percent_of(self.weight, self.whole),
            count(self.lines.values().map(|line| line.self_weight).sum())
        )
    }

    /// Returns a line's self share, and its share in script functions that it called.
    fn shares(&self, number: u32) -> [String; 2] {
        let weights = self.lines.get(&number).map(|line| [line.self_weight, line.calls()]);
        let share = |weight| ratio(weight, self.weight).filter(|_| weight > 0).map(percent);
        weights.unwrap_or_default().map(|weight| share(weight).unwrap_or_default())
    }

    /// With `before`, its shares stand beside ours, matched by line number.
    pub fn text(&self, before: Option<&Self>, sources: &mut SourceFiles, full: bool) -> String {
        let sides = Vec::from_iter(before.into_iter().chain([self]));
        let mut numbers = Vec::from_iter(sides.iter().flat_map(|side| side.lines.keys().copied()));
        let known = || numbers.iter().copied().filter(|number| *number != 0);
        if let Some((first, last)) = known().min().zip(known().max())
            && last - first < MAX_LINES
        {
            let length = sources.length(&self.file).unwrap_or(0);
            numbers.extend(
                first.saturating_sub(CONTEXT_LINES).max(1)
                    ..=last.saturating_add(CONTEXT_LINES).min(length),
            );
        }
        numbers.sort_unstable();
        numbers.dedup();

        let row = |number: u32| {
            let mut text: String = match number {
                0 => "(no line, as in JIT code or a built-in function)".into(),
                _ => sources.line(&self.file, number).chars().take(MAX_LINE_CHARACTERS).collect(),
            };
            let mut callees =
                Vec::from_iter(self.lines.get(&number).into_iter().flat_map(|line| &line.callees));
            callees.sort_by_key(|(_, weight)| std::cmp::Reverse(**weight));
            if !callees.is_empty() {
                let names = Vec::from_iter(callees.iter().take(3).map(|(name, _)| name.as_str()));
                text += &format!("  -> {}", names.join(", "));
            }
            let shares = sides.iter().flat_map(|side| side.shares(number));
            let place = if number == 0 { String::new() } else { number.to_string() };
            (
                sides.iter().any(|side| side.lines.contains_key(&number)),
                shares.chain([place, text]).collect(),
            )
        };
        let rows = shortened(numbers.into_iter().map(row).collect(), full, 2 * sides.len() + 1);
        let (mut lines, titles) = match before {
            None => (vec![self.heading()], "self,calls,line,source"),
            Some(before) => (
                vec![
                    format!("before  {}", before.heading()),
                    format!("after   {}", self.heading()),
                ],
                "self before,calls before,self after,calls after,line,source",
            ),
        };
        let missing = sources.missing().filter(|file| !file.is_empty());
        lines.extend(
            missing
                .map(|file| format!("{file} was not found; --source-dir says where sources are.")),
        );
        if missing.is_none() && !self.file.is_empty() && !self.file.starts_with('/') {
            lines.push(format!(
                "{} is a relative path, so this is the file of that name in a --source-dir or the current folder.",
                self.file
            ));
        }
        lines.push(String::new());
        lines.extend(Some(self.file.clone()).filter(|file| !file.is_empty()));
        lines.extend(columns(&[vec![words(titles)], rows].concat(), |column| {
            column <= 2 * sides.len()
        }));
        finish(lines)
    }
}
