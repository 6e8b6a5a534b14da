//! Builds one profile from the rows of others, with only what those rows use.

use anyhow::{Result, ensure};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    Function, Id, Interner, Line, Location, Module, Profile, Recording, Row, Slice, Stack, Task,
};

#[derive(Default)]
struct Builder {
    modules: Interner<Module>,
    functions: Interner<Function>,
    locations: Interner<Location>,
    stacks: Interner<Stack>,
    tasks: Interner<Task>,
    rows: Vec<Row>,
    /// The modules of the profile that is being added.
    copied: FxHashMap<Id<Module>, Id<Module>>,
}

impl Builder {
    /// `delay` is added to the rows' times.
    fn add<'a>(&mut self, from: &Profile, rows: impl Iterator<Item = &'a Row>, delay: u64) {
        let (mut locations, mut stacks, mut tasks) =
            (FxHashMap::default(), FxHashMap::default(), FxHashMap::default());
        self.copied.clear();
        for row in rows {
            let stack = *stacks.entry(row.stack).or_insert_with(|| {
                let mut copy = |id: &Id<Location>| {
                    *locations
                        .entry(*id)
                        .or_insert_with(|| self.location(from, &from.locations[*id]))
                };
                let old = &from.stacks[row.stack];
                let new = Stack {
                    frames: old.frames.iter().map(&mut copy).collect(),
                    exact: old.exact.as_ref().map(copy),
                    ..*old
                };
                self.stacks.intern(new)
            });
            let task = *tasks
                .entry(row.task)
                .or_insert_with(|| self.tasks.intern(from.tasks[row.task].clone()));
            let slice = Slice { start: row.slice.start.saturating_add(delay), ..row.slice };
            self.rows.push(Row { stack, task, slice, ..*row });
        }
    }

    fn location(&mut self, from: &Profile, old: &Location) -> Id<Location> {
        let line = |line: &Line| Line {
            function: self.functions.intern(from.functions[line.function].clone()),
            ..*line
        };
        let lines = old.lines.iter().map(line).collect();
        let module = old.module.map(|id| {
            *self.copied.entry(id).or_insert_with(|| self.modules.intern(from.modules[id].clone()))
        });
        self.locations.intern(Location { module, offset: old.offset, lines })
    }

    fn finish(self, recording: Recording) -> Profile {
        let (mut modules, functions) = (self.modules.into_list(), self.functions.into_list());
        let names = FxHashSet::from_iter(functions.iter().map(|it| &it.full_name));
        modules
            .iter_mut()
            .for_each(|module| module.listings.retain(|it| names.contains(&it.full_name)));
        Profile {
            recording,
            modules,
            functions,
            locations: self.locations.into_list(),
            stacks: self.stacks.into_list(),
            tasks: self.tasks.into_list(),
            rows: self.rows,
        }
    }
}

/// No name that only the dropped rows used is kept.
pub fn keep(profile: &Profile, mut wanted: impl FnMut(&Row) -> bool) -> Profile {
    let mut builder = Builder::default();
    builder.add(profile, profile.rows.iter().filter(|row| wanted(row)), 0);
    builder.finish(profile.recording.clone())
}

/// Rates may differ, since each row knows its periods. There must be at least one profile.
pub fn merge(mut profiles: Vec<Profile>) -> Result<Profile> {
    if profiles.len() == 1 {
        return Ok(profiles.swap_remove(0));
    }
    profiles.sort_by_key(|profile| profile.recording.start_unix_nanoseconds);
    let (mut builder, mut all) = (Builder::default(), profiles[0].recording.clone());
    (all.overhead, all.handlers, all.throttled_seconds) = (None, None, None);
    for (index, profile) in profiles.iter().enumerate() {
        let one = &profile.recording;
        ensure!(
            one.event == all.event,
            "one profile sampled {} and another {}, which cannot be added up\n  record them with the same -e",
            all.event,
            one.event
        );
        builder.add(
            profile,
            profile.rows.iter(),
            one.start_unix_nanoseconds.abs_diff(all.start_unix_nanoseconds),
        );
        if index == 0 {
            continue;
        }
        all.duration_nanoseconds =
            all.duration_nanoseconds.saturating_add(one.duration_nanoseconds);
        all.lost_samples = all.lost_samples.saturating_add(one.lost_samples);
        all.mixed_rates |= one.mixed_rates || one.rate != all.rate;
        all.foreign |= one.foreign;
        all.sees_hardirqs &= one.sees_hardirqs;
        all.off_cpu &= one.off_cpu;
        all.has_target &= one.has_target;
        for (mine, theirs, several) in [
            (&mut all.host, &one.host, "several hosts"),
            (&mut all.target, &one.target, "several targets"),
        ] {
            if mine != theirs {
                *mine = several.into();
            }
        }
        let new = Vec::from_iter(
            one.warnings
                .iter()
                .filter(|it| all.warnings.iter().all(|old| old.code != it.code))
                .cloned(),
        );
        all.warnings.extend(new);
    }
    let total = |of: fn(&Row) -> u64| {
        builder.rows.iter().try_fold(0i64, |sum, row| sum.checked_add_unsigned(of(row)))
    };
    ensure!(
        total(|row| row.events)
            .and(total(|row| row.samples))
            .and(total(|row| row.off_cpu))
            .is_some(),
        "the profiles' counts are too large to add up"
    );
    Ok(builder.finish(all))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::{Rate, example};

    #[test]
    fn profiles_at_different_rates_are_weighted_by_their_periods() {
        let (slow, mut fast) =
            (example::profile(&[("p;f", 10)]), example::profile(&[("p;g", 100)]));
        (fast.recording.rate, fast.rows[0].events) = (Rate::Frequency(1000), slow.rows[0].events);
        let merged = merge(vec![slow.clone(), fast]).unwrap();
        assert_eq!(
            Vec::from_iter(merged.rows.iter().map(|row| merged.weight(row))),
            [100_000_000; 2]
        );
        let twice = merge(vec![slow.clone(), slow]).unwrap();
        assert_eq!(Vec::from_iter(twice.stack_weights().map(|it| it.1)), [20]);
    }

    #[test]
    fn different_events_are_refused() {
        let mut cycles = example::mixed();
        cycles.recording.event = "cycles".into();
        assert!(merge(vec![example::mixed(), cycles]).unwrap_err().to_string().contains("same -e"));
    }

    #[test]
    fn what_is_dropped_leaves_no_name_behind() {
        let kept = keep(&example::mixed(), |row| row.samples == 50);
        assert_eq!(Vec::from_iter(kept.functions.iter().map(|it| &it.name)), ["parse", "main"]);
        assert_eq!(kept.tasks.len(), 1);
    }
}
