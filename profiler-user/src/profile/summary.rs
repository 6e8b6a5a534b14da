//! The figures that say what a profile holds and how far to trust it.

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::view::{Mode, View};
use super::{Container, Handler, Id, Module, Overhead, Profile, StackEnd, Unnamed, Warning, text};

/// A fault that touches less of the profile than this is not worth a line of advice.
const WORTH_ADVICE: f64 = 0.01;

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
    pub overhead: Option<Overhead>,
    pub warnings: Vec<Warning>,
    /// The busiest first.
    pub containers: Vec<ContainerShare>,
    /// With a target, the sampled share of its time on the CPU that went to interrupts.
    pub target_interrupt_share: Option<f64>,
    pub throttled_seconds: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interrupts: Option<Vec<Handler>>,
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

pub fn ratio(part: u64, whole: u64) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}

impl Summary {
    pub fn of(profile: &Profile) -> Self {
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
            for frame in &stack.frames {
                locations[frame.index()] = locations[frame.index()].saturating_add(weight);
            }
        }
        let total = modes.iter().sum();
        let share = |mode: Mode| ratio(modes[mode as usize], total);
        let unnamed = unnamed_shares(profile, &locations);

        let mut warnings = recording.warnings.clone();
        warnings.extend(stack_advice(ends.map(|weight| ratio(weight, total).unwrap_or(0.0))));
        warnings.extend(name_advice(profile, &unnamed));
        Self {
            event: recording.event.clone(),
            duration_seconds: recording.seconds(),
            samples: profile.rows.iter().map(|row| row.samples).sum(),
            lost_samples: recording.lost_samples,
            event_count: profile.rows.iter().map(|row| row.events).sum(),
            shares: Shares {
                user: share(Mode::User),
                kernel: share(Mode::Kernel),
                softirq: share(Mode::Softirq),
                hardirq: share(Mode::Hardirq).filter(|_| recording.sees_hardirqs),
            },
            complete_stacks: ratio(ends[StackEnd::Root as usize], total),
            named_frames: (total > 0)
                .then(|| (1.0 - unnamed.iter().map(|(_, share)| share).sum::<f64>()).max(0.0)),
            overhead: recording.overhead,
            warnings,
            containers: container_shares(profile, total),
            target_interrupt_share: ratio(
                modes[Mode::Softirq as usize] + modes[Mode::Hardirq as usize],
                total,
            )
            .filter(|_| recording.has_target),
            throttled_seconds: recording.throttled_seconds,
            interrupts: recording.handlers.clone(),
        }
    }
}

fn container_shares(profile: &Profile, total: u64) -> Vec<ContainerShare> {
    let mut weights = std::collections::BTreeMap::<_, u64>::new();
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
    let all: f64 = weights.iter().map(|weight| *weight as f64).sum();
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

fn stack_advice(ends: [f64; 3]) -> impl Iterator<Item = Warning> {
    let advice = [
        (
            StackEnd::Broken,
            "broken-stacks",
            "could not be walked to their root; build with -fno-omit-frame-pointer (Rust: -C force-frame-pointers=yes)",
        ),
        (
            StackEnd::Truncated,
            "truncated-stacks",
            "were too deep; their inner frames stand under [truncated]",
        ),
    ];
    advice.into_iter().filter_map(move |(end, code, advice)| {
        let share = ends[end as usize];
        let message = format!("{} of stacks {advice}", text::percent(share));
        (share >= WORTH_ADVICE).then(|| Warning::new(code, message))
    })
}

fn name_advice(profile: &Profile, unnamed: &[(Option<Id<Module>>, f64)]) -> Vec<Warning> {
    let mut by_reason = std::collections::BTreeMap::<Unnamed, (f64, Vec<&str>)>::new();
    for (module, share) in unnamed {
        let module = module.map(|id| &profile.modules[id]);
        let reason = module.map_or(Unnamed::OutsideAnyFile, |module| module.unnamed);
        let (total, files) = by_reason.entry(reason).or_default();
        *total += share;
        files.extend(module.map(Module::file_name).filter(|name| !files.contains(name)));
    }
    let advise = |(reason, (share, files)): (Unnamed, (f64, Vec<&str>))| {
        let files = text::printable(&files[..files.len().min(3)].join(", "));
        let (code, advice) = match reason {
            Unnamed::NoSymbols => (
                "no-symbols",
                format!("no symbol covers them in {files}; use builds that are not stripped"),
            ),
            Unnamed::FileGone => {
                ("file-gone", format!("{files} could not be found after its process ended"))
            }
            Unnamed::FileChanged => (
                "file-changed",
                format!("{files} was rewritten in place; replace files by renaming"),
            ),
            Unnamed::FileUnreadable => {
                ("file-unreadable", format!("{files} is damaged, too large or not an ELF file"))
            }
            Unnamed::Denied => (
                "file-denied",
                format!(
                    "{files} may not be opened; use sudo, or add CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH"
                ),
            ),
            Unnamed::OutsideAnyFile => (
                "outside-any-file",
                "they are in no file that we know of, as code from a JIT compiler is".to_owned(),
            ),
            // The recording has its own warning, which knows the fix.
            Unnamed::KernelHidden => return None,
        };
        let message = format!("{} of frames have no name: {advice}", text::percent(share));
        (share >= WORTH_ADVICE).then(|| Warning::new(code, message))
    };
    by_reason.into_iter().filter_map(advise).collect()
}

/// One function's weight: in its own code, and with all that it calls.
#[derive(Debug, PartialEq)]
pub struct Cost {
    /// As in a folded stack.
    pub name: String,
    pub own: u64,
    pub total: u64,
}

/// Every function in the view, the hottest first.
pub fn costs(view: &View) -> Vec<Cost> {
    // A function is one row of the table whether it ran in a task or in an interrupt.
    let mut names = super::Interner::default();
    let rows: Vec<_> = (view.frames.iter())
        .map(|frame| frame.is_code().then(|| names.intern(frame.name.clone() + frame.suffix())))
        .collect();
    let mut costs: Vec<Cost> = names
        .into_list()
        .iter()
        .map(|name| Cost { name: name.clone(), own: 0, total: 0 })
        .collect();
    let mut last_seen_in = vec![usize::MAX; costs.len()];
    for (index, (frames, weight)) in view.stacks.iter().enumerate() {
        let functions = frames.iter().rev().filter_map(|frame| rows[frame.index()]);
        for (depth, function) in functions.enumerate() {
            let cost = &mut costs[function.index()];
            cost.own += if depth == 0 { *weight } else { 0 };
            // Recursion counts once.
            if std::mem::replace(&mut last_seen_in[function.index()], index) != index {
                cost.total += weight;
            }
        }
    }
    costs.sort_by(|a, b| (b.own, b.total, &a.name).cmp(&(a.own, a.total, &b.name)));
    costs
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::example;
    use crate::profile::view::Options;

    #[test]
    fn shares_are_null_where_the_event_cannot_see() {
        let summary = Summary::of(&example::mixed());
        let (user, kernel, softirq) = (Some(0.56), Some(0.24), Some(0.15));
        assert_eq!(summary.shares, Shares { user, kernel, softirq, hardirq: None });
        assert_eq!((summary.samples, summary.complete_stacks), (100, Some(0.94)));
        assert!((summary.named_frames.unwrap() - 254.0 / 260.0).abs() < 1e-9);
        let codes: Vec<&str> = summary.warnings.iter().map(|it| it.code.as_str()).collect();
        assert_eq!(codes, ["broken-stacks", "no-symbols"]);
        assert!(summary.warnings[1].message.contains("libfoo.so"));
    }

    #[test]
    fn nothing_is_claimed_of_an_empty_profile() {
        let summary = Summary::of(&example::profile(&[]));
        assert_eq!(
            (summary.shares.user, summary.complete_stacks, summary.named_frames),
            (None, None, None)
        );
    }

    #[test]
    fn recursion_counts_once_in_a_total() {
        let profile = example::profile(&[("p;main;walk;walk", 3), ("p;main;walk;visit", 4)]);
        let costs = costs(&View::of(&profile, &Options::default()));
        let rows: Vec<_> = costs.iter().map(|it| (it.name.as_str(), it.own, it.total)).collect();
        assert_eq!(rows, [("visit", 4, 4), ("walk", 3, 7), ("main", 0, 7)]);
    }
}
