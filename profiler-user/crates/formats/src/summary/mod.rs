//! The figures that say what a profile holds and how far to trust it.

mod advice;
mod heap;
mod importance;
mod off_cpu;

use std::collections::{BTreeMap, BTreeSet};

use bpfprof_profile::text::ratio;
use bpfprof_profile::view::Mode;
use bpfprof_profile::{
    Attached, Container, GUEST, Handler, Id, Location, Module, Overhead, Profile, Recording,
    RuntimeHint, SampleType, Stack, StackEnd, Unnamed, Warning,
};
use rustc_hash::FxHashMap;
use serde::Serialize;

pub use heap::Heap;
pub use importance::most_important;
pub use off_cpu::OffCpu;

/// Its JSON form is the output of `--summary`, whose keys must stay. A share is `None` if it could
/// not be measured.
#[derive(Debug, Serialize)]
pub struct Summary {
    pub event: String,
    pub duration_seconds: f64,
    pub samples: u64,
    pub lost_samples: u64,
    pub event_count: u64,
    /// The sampled time on the CPU over the duration.
    pub cpus_used: Option<f64>,
    pub shares: Shares,
    /// The share of the samples whose innermost frame is symbolized.
    pub symbolized_leaves: Option<f64>,
    pub complete_stacks: Option<f64>,
    pub named_frames: Option<f64>,
    /// For each reason why a frame is missing or unsymbolized, the number of samples that it affected.
    pub unwind_errors: BTreeMap<String, u64>,
    /// The language runtimes, by falling number of samples.
    pub runtimes: Vec<RuntimeShare>,
    /// The share of the samples that were of KVM guests. It is a part of `shares.user`.
    pub guest_share: Option<f64>,
    pub overhead: Option<Overhead>,
    pub warnings: Vec<Warning>,
    /// The containers, by falling share.
    pub containers: Vec<ContainerShare>,
    /// With a target, the sampled share of its time on the CPU that went to interrupts.
    pub target_interrupt_share: Option<f64>,
    pub throttled_seconds: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub off_cpu: Option<OffCpu>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub heap: Option<Heap>,
    pub attached: Vec<Attached>,
    pub runtime_env: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interrupts: Option<Vec<Handler>>,
}

#[derive(Debug, Serialize)]
pub struct RuntimeShare {
    pub name: String,
    pub version: Option<String>,
    pub samples: u64,
    /// The share of those samples that have a frame of the runtime's own language.
    pub script_frames: Option<f64>,
}

/// A container's share of the samples, without the interrupts that landed on its tasks.
#[derive(Debug, PartialEq, Serialize)]
pub struct ContainerShare {
    pub name: String,
    pub id: String,
    pub share: f64,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Shares {
    pub user: Option<f64>,
    pub kernel: Option<f64>,
    pub softirq: Option<f64>,
    pub hardirq: Option<f64>,
}

impl Shares {
    /// `weights` are in the order of [`Mode`]. All shares are `None` for another tool's profile,
    /// which does not record the CPU's mode.
    pub fn of(recording: &Recording, weights: [u64; 4]) -> Self {
        let share = |weight| ratio(weight, weights.iter().sum()).filter(|_| !recording.foreign);
        let [user, kernel, softirq, hardirq] = weights.map(share);
        Self { user, kernel, softirq, hardirq: hardirq.filter(|_| recording.sees_hardirqs) }
    }

    pub fn named(&self) -> [(&'static str, Option<f64>); 4] {
        [
            ("user", self.user),
            ("kernel", self.kernel),
            ("softirq", self.softirq),
            ("hardirq", self.hardirq),
        ]
    }
}

impl Summary {
    /// Summarizes `profile`. `hints` make the advice in the warnings specific to each runtime.
    pub fn new(profile: &Profile, hints: &[RuntimeHint]) -> Self {
        let recording = &profile.recording;
        let (mut modes, mut ends, mut symbolized_leaves) = ([0u64; 4], [0u64; 3], 0);
        let mut locations = vec![0u64; profile.locations.len()];
        for (stack, weight) in profile.stack_weights() {
            modes[Mode::of(stack) as usize] += weight;
            // An interrupt's own stack is complete, even if the stack of the code that it
            // interrupted is not.
            let end = match (stack.interrupt, stack.kernel_truncated) {
                (Some(_), _) => StackEnd::Root,
                (None, true) => StackEnd::Truncated,
                (None, false) => stack.end,
            };
            ends[end as usize] += weight;
            if stack.frames.first().is_some_and(|leaf| !profile.locations[*leaf].lines.is_empty()) {
                symbolized_leaves += weight;
            }
            for frame in shown_frames(stack) {
                locations[frame.index()] = locations[frame.index()].saturating_add(weight);
            }
        }
        let total = modes.iter().sum();
        // Another tool's profile does not say how its walks ended.
        let measured = |weight| ratio(weight, total).filter(|_| !recording.foreign);
        let unnamed = unnamed_shares(profile, &locations);

        let mut warnings = recording.warnings.clone();
        warnings.extend(advice::on_stacks(
            ends.map(|weight| ratio(weight, total).unwrap_or(0.0)),
            recording.perf_call_graph,
            hints,
        ));
        warnings.extend(advice::on_names(profile, &unnamed, hints));
        warnings.extend(advice::on_interpreters(profile, hints));
        warnings.extend(off_cpu::idle_threads_warning(profile));
        Self {
            event: recording.event.clone(),
            duration_seconds: recording.seconds(),
            samples: profile.rows.iter().map(|row| row.samples).sum(),
            lost_samples: recording.lost_samples,
            event_count: profile.rows.iter().map(|row| row.events()).sum(),
            cpus_used: profile.cpus_used(),
            shares: Shares::of(recording, modes),
            symbolized_leaves: measured(symbolized_leaves),
            complete_stacks: measured(ends[StackEnd::Root as usize]),
            named_frames: (total > 0 && !recording.foreign)
                .then(|| (1.0 - unnamed.iter().map(|(_, share)| share).sum::<f64>()).max(0.0)),
            unwind_errors: unwind_errors(profile),
            runtimes: runtime_shares(recording),
            guest_share: measured(in_guests(profile, &locations)),
            overhead: recording.overhead,
            warnings,
            containers: container_shares(profile, total),
            target_interrupt_share: ratio(
                modes[Mode::Softirq as usize] + modes[Mode::Hardirq as usize],
                total,
            )
            .filter(|_| recording.has_target && !recording.counts_hits()),
            throttled_seconds: recording.throttled_seconds,
            off_cpu: recording.has_sample_type(SampleType::OffCpu).then(|| OffCpu::of(profile)),
            heap: Heap::of(profile),
            attached: recording.attached.clone(),
            runtime_env: recording.runtime_env.clone(),
            interrupts: recording.handlers.clone(),
        }
    }
}

fn runtime_shares(recording: &Recording) -> Vec<RuntimeShare> {
    let mut shares = Vec::from_iter(recording.runtimes.iter().map(|counts| RuntimeShare {
        name: counts.name.clone(),
        version: counts.version.clone(),
        samples: counts.samples,
        script_frames: ratio(counts.with_script_frames, counts.samples),
    }));
    shares.sort_by_key(|share| std::cmp::Reverse(share.samples));
    shares
}

/// Returns the weight of the samples of KVM guests, given that of each location.
fn in_guests(profile: &Profile, weights: &[u64]) -> u64 {
    let is_guest =
        |location: &Location| location.module.is_some_and(|id| profile.modules[id].path == GUEST);
    let guests = profile.locations.iter().zip(weights).filter(|(location, _)| is_guest(location));
    guests.fold(0, |sum, (_, weight)| sum.saturating_add(*weight))
}

/// Returns the recording's counts of failed walks, and beside them, for each reason why a frame is
/// unsymbolized, the number of samples with such a frame. The second kind is counted from the rows,
/// so that it follows filters and offline symbolization.
fn unwind_errors(profile: &Profile) -> BTreeMap<String, u64> {
    let mut errors = profile.recording.unwind_errors.clone();
    // Another tool does not say why a frame is unsymbolized.
    if profile.recording.foreign {
        return errors;
    }
    let mut samples_by_stack = vec![0; profile.stacks.len()];
    profile.rows.iter().for_each(|row| samples_by_stack[row.stack.index()] += row.samples);
    let mut by_reason = BTreeMap::<Unnamed, u64>::new();
    for (stack, samples) in
        profile.stacks.iter().zip(samples_by_stack).filter(|(_, samples)| *samples > 0)
    {
        let locations = shown_frames(stack).iter().map(|id| &profile.locations[*id]);
        let unsymbolized = locations.filter(|location| location.lines.is_empty());
        for reason in
            BTreeSet::from_iter(unsymbolized.map(|location| profile.why_unnamed(location.module)))
        {
            *by_reason.entry(reason).or_default() += samples;
        }
    }
    errors.extend(
        by_reason
            .into_iter()
            .map(|(reason, samples)| (format!("unsymbolized_{}", reason.code()), samples)),
    );
    errors
}

/// Returns the frames that the default view shows, which for an interrupt are only the handler's.
fn shown_frames(stack: &Stack) -> &[Id<Location>] {
    &stack.frames[..stack.interrupt.map_or(stack.frames.len(), |interrupt| interrupt.frames)]
}

fn container_shares(profile: &Profile, total: u64) -> Vec<ContainerShare> {
    let mut weights = BTreeMap::<_, u64>::new();
    for row in profile.rows.iter().filter(|row| profile.stacks[row.stack].interrupt.is_none()) {
        if let Some(container) = &profile.tasks[row.task].container {
            *weights.entry(container).or_default() += profile.weight(row);
        }
    }
    let mut weights = Vec::from_iter(weights);
    weights.sort_by_key(|(_, weight)| std::cmp::Reverse(*weight));
    let share = |(container, weight): (&Container, u64)| {
        Some(ContainerShare {
            name: container.label(),
            id: container.id.clone(),
            share: ratio(weight, total)?,
        })
    };
    weights.into_iter().filter_map(share).collect()
}

/// Returns, for each module, its unsymbolized frames as a share of all frames, largest first.
fn unnamed_shares(profile: &Profile, weights: &[u64]) -> Vec<(Option<Id<Module>>, f64)> {
    let frames =
        |(location, weight): (&Location, &u64)| location.lines.len().max(1) as f64 * *weight as f64;
    let all: f64 = profile.locations.iter().zip(weights).map(frames).sum();
    let mut shares = FxHashMap::<_, f64>::default();
    for (location, weight) in profile.locations.iter().zip(weights) {
        if location.lines.is_empty() && *weight > 0 {
            *shares.entry(location.module).or_default() += *weight as f64 / all;
        }
    }
    let mut shares = Vec::from_iter(shares);
    shares.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.map(Id::index).cmp(&b.0.map(Id::index))));
    shares
}

#[cfg(test)]
mod tests {
    use bpfprof_profile::example;

    use super::*;

    #[test]
    fn shares_are_null_where_the_event_cannot_see() {
        let summary = Summary::new(&example::mixed(), &[]);
        let (user, kernel, softirq) = (Some(0.56), Some(0.24), Some(0.15));
        assert_eq!(summary.shares, Shares { user, kernel, softirq, hardirq: None });
        assert_eq!((summary.samples, summary.complete_stacks), (100, Some(0.94)));
        assert!((summary.named_frames.unwrap() - 189.0 / 195.0).abs() < 1e-9);
        let codes: Vec<&str> =
            summary.warnings.iter().map(|warning| warning.code.as_str()).collect();
        assert_eq!(codes, ["broken-stacks", "no-symbols"]);
        assert!(summary.warnings[1].message.contains("libfoo.so"));
    }

    #[test]
    fn advice_about_a_runtime_comes_only_from_its_hints() {
        let profile = example::profile(&[("p;main;eval", 9), ("p;[broken stack];eval", 1)]);
        let messages = |hints| {
            let warnings = Summary::new(&profile, hints).warnings;
            Vec::from_iter(warnings.into_iter().map(|warning| warning.message))
        };
        let hinted = messages(&[
            RuntimeHint::InterpreterLoop { function: "eval", advice: "pass --names" },
            RuntimeHint::FramePointerOption { runtime: "Toy", option: "--fp" },
        ]);
        assert!(hinted[0].contains("(-fno-omit-frame-pointer; Toy: --fp)"), "{hinted:?}");
        assert!(hinted[1].starts_with("100.0% of") && hinted[1].ends_with(": pass --names"));
        assert_eq!(messages(&[]).len(), 1);
    }

    #[test]
    fn a_sample_counts_once_for_each_reason_why_it_has_unsymbolized_frames() {
        let mut profile = example::profile(&[("p;?;main;?", 3), ("p;?", 4), ("p;main", 5)]);
        profile.recording.unwind_errors.insert("too_deep".into(), 2);
        assert_eq!(
            Summary::new(&profile, &[]).unwind_errors,
            [("too_deep".into(), 2), ("unsymbolized_no_symbols".into(), 7)].into()
        );
    }

    #[test]
    fn nothing_is_claimed_of_an_empty_profile() {
        let summary = Summary::new(&example::profile(&[]), &[]);
        assert_eq!(
            (summary.shares.user, summary.complete_stacks, summary.named_frames),
            (None, None, None)
        );
    }
}
