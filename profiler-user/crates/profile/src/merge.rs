//! Builds one profile from the rows of others, with only what those rows use.

use anyhow::{Result, bail, ensure};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    Function, Id, Interner, Line, List, Location, Module, Profile, Recording, Row, SampleType,
    Slice, Stack, Task, Waits, Waker, Warning,
};

#[derive(Default)]
struct ProfileBuilder {
    modules: Interner<Module>,
    functions: Interner<Function>,
    locations: Interner<Location>,
    stacks: Interner<Stack>,
    tasks: Interner<Task>,
    waits: List<Waits>,
    rows: Vec<Row>,
    copied: CopiedIds,
}

/// Maps the ids of the profile that is being added to those of the result.
#[derive(Default)]
struct CopiedIds {
    modules: FxHashMap<Id<Module>, Id<Module>>,
    locations: FxHashMap<Id<Location>, Id<Location>>,
    stacks: FxHashMap<Id<Stack>, Id<Stack>>,
    tasks: FxHashMap<Id<Task>, Id<Task>>,
}

impl ProfileBuilder {
    /// Copies `rows` of the profile `from`, with `delay` added to their times.
    fn add<'a>(&mut self, from: &Profile, rows: impl Iterator<Item = &'a Row>, delay: u64) {
        self.copied = CopiedIds::default();
        for row in rows {
            let (stack, task) = (self.stack(from, row.stack), self.task(from, row.task));
            let waits = from.waits_of(row).map(|waits| {
                let waker = waits.waker.map(|Waker { stack, task }| Waker {
                    stack: self.stack(from, stack),
                    task: task.map(|id| self.task(from, id)),
                });
                self.waits.push(Waits { waker, ..*waits })
            });
            let slice = Slice { start: row.slice.start.saturating_add(delay), ..row.slice };
            self.rows.push(Row { stack, task, slice, waits, ..*row });
        }
    }

    fn task(&mut self, from: &Profile, id: Id<Task>) -> Id<Task> {
        *self.copied.tasks.entry(id).or_insert_with(|| self.tasks.intern(from.tasks[id].clone()))
    }

    fn stack(&mut self, from: &Profile, id: Id<Stack>) -> Id<Stack> {
        if let Some(known) = self.copied.stacks.get(&id) {
            return *known;
        }
        let (old, mut copy) = (&from.stacks[id], |id: &Id<Location>| self.location(from, *id));
        let new = Stack {
            frames: old.frames.iter().map(&mut copy).collect(),
            exact: old.exact.as_ref().map(copy),
            ..*old
        };
        *self.copied.stacks.entry(id).or_insert(self.stacks.intern(new))
    }

    fn location(&mut self, from: &Profile, id: Id<Location>) -> Id<Location> {
        if let Some(known) = self.copied.locations.get(&id) {
            return *known;
        }
        let old = &from.locations[id];
        let line = |line: &Line| Line {
            function: self.functions.intern(from.functions[line.function].clone()),
            ..*line
        };
        let lines = old.lines.iter().map(line).collect();
        let module = old.module.map(|id| {
            *self
                .copied
                .modules
                .entry(id)
                .or_insert_with(|| self.modules.intern(from.modules[id].clone()))
        });
        *self.copied.locations.entry(id).or_insert(self.locations.intern(Location {
            module,
            lines,
            ..*old
        }))
    }

    fn finish(self, recording: Recording) -> Profile {
        let (mut modules, functions) = (self.modules.into_list(), self.functions.into_list());
        let names = FxHashSet::from_iter(functions.iter().map(|function| &function.full_name));
        modules.iter_mut().for_each(|module| {
            module.listings.retain(|listing| names.contains(&listing.full_name))
        });
        Profile {
            recording,
            modules,
            functions,
            locations: self.locations.into_list(),
            stacks: self.stacks.into_list(),
            tasks: self.tasks.into_list(),
            waits: self.waits,
            rows: self.rows,
        }
    }
}

/// Returns a profile with only the `wanted` rows. No name that only the other rows used is kept.
pub fn keep(profile: &Profile, mut wanted: impl FnMut(&Row) -> bool) -> Profile {
    let mut builder = ProfileBuilder::default();
    builder.add(profile, profile.rows.iter().filter(|row| wanted(row)), 0);
    builder.finish(profile.recording.clone())
}

/// The error for two profiles that sampled different events, and so can be neither merged nor compared.
#[derive(Debug)]
pub struct EventMismatch(String, String);

impl std::fmt::Display for EventMismatch {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "one profile sampled {} and another {}, which do not go together", self.0, self.1)
    }
}

impl std::error::Error for EventMismatch {}

pub fn check_same_event<'a>(events: impl IntoIterator<Item = &'a str>) -> Result<()> {
    let mut events = events.into_iter();
    let first = events.next().unwrap_or_default();
    match events.find(|event| *event != first) {
        Some(other) => bail!(EventMismatch(first.into(), other.into())),
        None => Ok(()),
    }
}

/// Returns one warning for each code. If the profiles word it differently, for example with
/// different counts, the first is kept and marked as one of several.
fn warnings(profiles: &[Profile]) -> Vec<Warning> {
    const ONE_OF_SEVERAL: &str = " (in one of the merged profiles that say so)";
    let has_samples = profiles.iter().any(|profile| !profile.rows.is_empty());
    let all = profiles.iter().flat_map(|profile| &profile.recording.warnings);
    let mut kept = Vec::<Warning>::new();
    for warning in all.filter(|warning| !(has_samples && warning.code == "no-samples")) {
        match kept.iter_mut().find(|earlier| earlier.code == warning.code) {
            Some(first) if first != warning && !first.message.ends_with(ONE_OF_SEVERAL) => {
                first.message += ONE_OF_SEVERAL
            }
            Some(_) => {}
            None => kept.push(warning.clone()),
        }
    }
    kept
}

/// Merges one or more profiles. Their rates may differ, since each row carries the sum of its
/// periods.
pub fn merge(mut profiles: Vec<Profile>) -> Result<Profile> {
    if !profiles.iter().all(Profile::is_blank) {
        profiles.retain(|profile| !profile.is_blank());
    }
    if profiles.len() == 1 {
        return Ok(profiles.swap_remove(0));
    }
    profiles.sort_by_key(|profile| profile.recording.start_unix_nanoseconds);
    check_same_event(profiles.iter().map(|profile| &*profile.recording.event))?;
    let (mut builder, mut all) = (ProfileBuilder::default(), profiles[0].recording.clone());
    for (index, profile) in profiles.iter().enumerate() {
        let one = &profile.recording;
        builder.add(
            profile,
            profile.rows.iter(),
            one.start_unix_nanoseconds.abs_diff(all.start_unix_nanoseconds),
        );
        if index > 0 {
            all.absorb(one);
        }
    }
    all.warnings = warnings(&profiles);
    let fits = |of: &dyn Fn(&Row) -> u64| {
        builder.rows.iter().try_fold(0i64, |sum, row| sum.checked_add_unsigned(of(row))).is_some()
    };
    ensure!(
        fits(&|row| row.samples)
            && SampleType::ALL.iter().all(|sample_type| fits(&|row| row.values[*sample_type])),
        "the profiles' counts are too large to add up"
    );
    Ok(builder.finish(all))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Rate, example};

    #[test]
    fn a_parts_warning_does_not_pass_for_the_wholes() {
        let warned = |stacks: &[(&str, u64)], code, message| {
            let mut profile = crate::example::profile(stacks);
            profile.recording.warnings = vec![Warning::new(code, message)];
            profile
        };
        let parts = vec![
            warned(&[], "no-samples", "none"),
            warned(&[("p;f", 1)], "lost-samples", "3 lost"),
            warned(&[("p;f", 1)], "lost-samples", "4 lost"),
        ];
        let message = "3 lost (in one of the merged profiles that say so)";
        assert_eq!(
            merge(parts).unwrap().recording.warnings,
            [Warning::new("lost-samples", message)]
        );
    }

    #[test]
    fn profiles_at_different_rates_are_weighted_by_their_periods() {
        let (slow, mut fast) =
            (example::profile(&[("p;f", 10)]), example::profile(&[("p;g", 100)]));
        (fast.recording.rate, fast.rows[0].values) = (Rate::Frequency(1000), slow.rows[0].values);
        let merged = merge(vec![slow.clone(), fast]).unwrap();
        assert_eq!(
            Vec::from_iter(merged.rows.iter().map(|row| merged.weight(row))),
            [100_000_000; 2]
        );
        let twice = merge(vec![slow.clone(), slow]).unwrap();
        assert_eq!(Vec::from_iter(twice.stack_weights().map(|weighted| weighted.1)), [20]);
    }

    #[test]
    fn unwind_errors_are_added_and_only_shared_sample_types_are_kept() {
        let (mut first, mut second) = (example::mixed(), example::mixed());
        first.recording.sample_types = SampleType::ALL.into_iter().collect();
        first.recording.unwind_errors = [("no_rule".into(), 2), ("too_deep".into(), 1)].into();
        second.recording.unwind_errors = [("no_rule".into(), 3)].into();
        let merged = merge(vec![first, second]).unwrap().recording;
        assert_eq!(merged.unwind_errors, [("no_rule".into(), 5), ("too_deep".into(), 1)].into());
        assert!(merged.sample_types.iter().eq([SampleType::Cpu]));
    }

    #[test]
    fn different_events_are_refused() {
        let mut cycles = example::mixed();
        cycles.recording.event = "cycles".into();
        assert!(merge(vec![example::mixed(), cycles]).unwrap_err().is::<EventMismatch>());
    }

    #[test]
    fn what_is_dropped_leaves_no_name_behind() {
        let kept = keep(&example::mixed(), |row| row.samples == 50);
        assert_eq!(
            Vec::from_iter(kept.functions.iter().map(|function| &function.name)),
            ["parse", "main"]
        );
        assert_eq!(kept.tasks.len(), 1);
    }
}
