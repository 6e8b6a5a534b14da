//! The figures that say what a profile holds and how far to trust it.

mod advice;

use std::collections::BTreeMap;

use bpfprof_profile::text::ratio;
use bpfprof_profile::view::Mode;
use bpfprof_profile::{
    Attached, Blocked, Container, Handler, Id, Location, Module, Overhead, Profile, Recording,
    RuntimeHint, SampleType, StackEnd, Warning,
};
use rustc_hash::FxHashMap;
use serde::Serialize;

// ALIAS: from here to the end of the constant. `runtimes` supplies these.
pub const DEFAULT_RUNTIME_HINTS: &[RuntimeHint] = &[
    RuntimeHint::InterpreterLoop {
        function: "_PyEval_EvalFrameDefault",
        advice: "Python 3.12 and later name their functions when started with -X perf or PYTHONPERFSUPPORT=1, and a /tmp that they can write to",
    },
    RuntimeHint::InterpreterTrampolines { prefix: "py::" },
    RuntimeHint::InterpreterLoop {
        function: "execute_ex",
        advice: "PHP's functions are named under --unwind auto, in versions 8.0 to 8.5 without thread safety",
    },
    RuntimeHint::PrecompiledFiles {
        extension: ".dll",
        advice: "is precompiled .NET code; start it with DOTNET_ReadyToRun=0",
    },
    RuntimeHint::FramePointerOption { runtime: "JVM", option: "-XX:+PreserveFramePointer" },
    RuntimeHint::FrameOutsideFiles {
        sentence: "Go before 1.21 also hides a frame where it calls C",
    },
];

/// Serializes as `--summary` promises. Shares are `None` where they could not be measured.
#[derive(Debug, Serialize)]
pub struct Summary {
    pub event: String,
    pub duration_seconds: f64,
    pub samples: u64,
    pub lost_samples: u64,
    pub event_count: u64,
    pub shares: Shares,
    pub complete_stacks: Option<f64>,
    pub named_frames: Option<f64>,
    /// For each reason why unwinding failed, the number of samples that it affected.
    pub unwind_errors: BTreeMap<String, u64>,
    pub overhead: Option<Overhead>,
    pub warnings: Vec<Warning>,
    /// The busiest first.
    pub containers: Vec<ContainerShare>,
    /// With a target, the sampled share of its time on the CPU that went to interrupts.
    pub target_interrupt_share: Option<f64>,
    pub throttled_seconds: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub off_cpu: Option<OffCpu>,
    pub attached: Vec<Attached>,
    pub runtime_env: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interrupts: Option<Vec<Handler>>,
}

/// Summed over threads.
#[derive(Debug, Serialize)]
pub struct OffCpu {
    pub sleeping_seconds: f64,
    pub waiting_seconds: f64,
}

/// A container's own work: the interrupts that landed on it are not.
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
    /// `weights` are in the order of [`Mode`]. Another tool does not say where the CPU was.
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
    pub fn of(profile: &Profile) -> Self {
        // ALIAS
        Self::new(profile, DEFAULT_RUNTIME_HINTS) // ALIAS
    } // ALIAS

    /// Summarizes `profile`. `hints` make the advice in the warnings specific to each runtime.
    pub fn new(profile: &Profile, hints: &[RuntimeHint]) -> Self {
        let recording = &profile.recording;
        let (mut modes, mut ends) = ([0u64; 4], [0u64; 3]);
        let mut locations = vec![0u64; profile.locations.len()];
        for (stack, weight) in profile.stack_weights() {
            modes[Mode::of(stack) as usize] += weight;
            // An interrupt's own stack is whole, whatever became of the code that it interrupted.
            let end = match (stack.interrupt, stack.kernel_truncated) {
                (Some(_), _) => StackEnd::Root,
                (None, true) => StackEnd::Truncated,
                (None, false) => stack.end,
            };
            ends[end as usize] += weight;
            for frame in &stack.frames[..stack.interrupt.map_or(stack.frames.len(), |it| it.frames)]
            {
                locations[frame.index()] = locations[frame.index()].saturating_add(weight);
            }
        }
        let total = modes.iter().sum();
        // Another tool does not say how a walk ended.
        let measured = |weight| ratio(weight, total).filter(|_| !recording.foreign);
        let unnamed = unnamed_shares(profile, &locations);

        let mut warnings = recording.warnings.clone();
        warnings.extend(advice::on_stacks(
            ends.map(|weight| ratio(weight, total).unwrap_or(0.0)),
            hints,
        ));
        warnings.extend(advice::on_names(profile, &unnamed, hints));
        warnings.extend(advice::on_interpreters(profile, hints));
        Self {
            event: recording.event.clone(),
            duration_seconds: recording.seconds(),
            samples: profile.rows.iter().map(|row| row.samples).sum(),
            lost_samples: recording.lost_samples,
            event_count: profile.rows.iter().map(|row| row.events()).sum(),
            shares: Shares::of(recording, modes),
            complete_stacks: measured(ends[StackEnd::Root as usize]),
            named_frames: (total > 0 && !recording.foreign)
                .then(|| (1.0 - unnamed.iter().map(|(_, share)| share).sum::<f64>()).max(0.0)),
            unwind_errors: recording.unwind_errors.clone(),
            overhead: recording.overhead,
            warnings,
            containers: container_shares(profile, total),
            target_interrupt_share: ratio(
                modes[Mode::Softirq as usize] + modes[Mode::Hardirq as usize],
                total,
            )
            .filter(|_| recording.has_target),
            throttled_seconds: recording.throttled_seconds,
            off_cpu: recording.has_sample_type(SampleType::OffCpu).then(|| {
                let [sleeping_seconds, waiting_seconds] = Blocked::ALL.map(|why| {
                    let rows = profile
                        .rows
                        .iter()
                        .filter(|row| profile.stacks[row.stack].blocked == Some(why));
                    rows.map(|row| row.values[SampleType::OffCpu]).sum::<u64>() as f64 / 1e9
                });
                OffCpu { sleeping_seconds, waiting_seconds }
            }),
            attached: recording.attached.clone(),
            runtime_env: recording.runtime_env.clone(),
            interrupts: recording.handlers.clone(),
        }
    }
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

/// For each module, the share of all frames that are in it and have no name; largest first.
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
        let codes: Vec<&str> = summary.warnings.iter().map(|it| it.code.as_str()).collect();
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
    fn nothing_is_claimed_of_an_empty_profile() {
        let summary = Summary::new(&example::profile(&[]), &[]);
        assert_eq!(
            (summary.shares.user, summary.complete_stacks, summary.named_frames),
            (None, None, None)
        );
    }
}
