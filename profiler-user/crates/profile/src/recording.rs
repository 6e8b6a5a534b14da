//! How a profile was taken, and what went wrong meanwhile.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{SampleType, SampleTypes, Value};

/// The event name that is given to folded stacks, which name none. One such event is a thousandth
/// of a folded count.
pub const FOLDED_EVENT: &str = "folded counts";

/// The settings and the losses of a recording. It is stored as JSON in the profile, so a field may
/// be added with a default but never renamed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Recording {
    pub host: String,
    pub kernel: String,
    pub architecture: String,
    /// The perf event, spelled as `-e` takes it.
    pub event: String,
    pub rate: Rate,
    /// Whether another tool recorded the profile, so that it has only stacks and weights.
    pub foreign: bool,
    /// Whether samples have unequal or unknown periods, so that rows are weighted by their values and not by their counts.
    pub mixed_rates: bool,
    /// What was sampled, in words.
    pub target: String,
    pub start_unix_nanoseconds: i64,
    pub duration_nanoseconds: u64,
    pub lost_samples: u64,
    /// For `cycles`, the mean speed of the sampled CPUs while they were busy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cycles_per_nanosecond: Option<f64>,
    /// Whether only some tasks were sampled.
    pub has_target: bool,
    /// The sample types that were collected.
    #[serde(flatten)]
    pub sample_types: SampleTypes,
    /// Whether the code that ended each sleep was sampled.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_wakers: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allocation_probes: Option<AllocationProbes>,
    /// Whether the event can land inside a hard interrupt handler.
    pub sees_hardirqs: bool,
    /// With `--irq-times`, the time of each interrupt handler that ran.
    pub handlers: Option<Vec<Handler>>,
    /// How long CPU limits held the target back, summed over CPUs.
    pub throttled_seconds: Option<f64>,
    /// The kinds of detail that were given up to bound the number of rows.
    pub merged: Vec<String>,
    pub attached: Vec<Attached>,
    /// The names of the variables that were set for the command's runtime.
    pub runtime_env: Vec<String>,
    pub overhead: Option<Overhead>,
    pub warnings: Vec<Warning>,
    /// For each reason why unwinding failed, in snake_case, the number of samples that it affected.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub unwind_errors: BTreeMap<String, u64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub runtimes: Vec<RuntimeSamples>,
    /// If the samples are from a `perf.data` file, what perf kept of their user stacks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub perf_call_graph: Option<CallGraph>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CallGraph {
    None,
    FramePointers,
    Dwarf { stack_bytes: u32 },
}

/// How allocations were sampled, and what that cost the target. The summary has these keys too.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AllocationProbes {
    /// The mean number of bytes between two samples.
    pub interval_bytes: u64,
    pub samples: u64,
    /// The file name of each allocator that was probed, and its family if that is known.
    pub allocators: BTreeSet<String>,
    pub probe_hits: u64,
    /// The CPU time that the probes took, which is a part of the target's.
    pub probe_seconds: f64,
    pub target_cpu_seconds: f64,
    /// The time for which the probes were taken away, and allocations are estimated from the rest.
    pub paused_seconds: f64,
}

impl AllocationProbes {
    fn plus(mut self, other: &Self) -> Self {
        self.interval_bytes = self.interval_bytes.max(other.interval_bytes);
        self.samples = self.samples.saturating_add(other.samples);
        self.allocators.extend(other.allocators.iter().cloned());
        self.probe_hits = self.probe_hits.saturating_add(other.probe_hits);
        self.probe_seconds += other.probe_seconds;
        self.target_cpu_seconds += other.target_cpu_seconds;
        self.paused_seconds += other.paused_seconds;
        self
    }
}

/// The samples of all processes that have one version of one language runtime.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RuntimeSamples {
    pub name: String,
    /// This is `None` for a runtime that is known only by the name of its file.
    pub version: Option<String>,
    pub samples: u64,
    /// How many of the samples have a symbolized frame of the runtime's own language.
    pub with_script_frames: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rate {
    /// The number of samples a second on each CPU.
    Frequency(u64),
    /// The number of events between two samples.
    Period(u64),
}

impl Default for Rate {
    fn default() -> Self {
        Self::Period(1)
    }
}

/// The exact time of one softirq vector, device interrupt or system interrupt, without the
/// interrupts that were nested in it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Handler {
    pub kind: HandlerKind,
    pub name: String,
    pub count: u64,
    pub seconds: f64,
    pub longest_seconds: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HandlerKind {
    Softirq,
    Hardirq,
}

/// A process whose runtime bpfprof attached to, to get its JIT symbols.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attached {
    pub pid: u32,
    pub runtime: String,
}

/// The profiler's own use of CPU time and memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Overhead {
    /// The CPU time in userspace and in the BPF program together.
    pub cpu_seconds: f64,
    pub peak_rss_bytes: u64,
}

impl std::ops::Add for Overhead {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self {
            cpu_seconds: self.cpu_seconds + other.cpu_seconds,
            peak_rss_bytes: self.peak_rss_bytes + other.peak_rss_bytes,
        }
    }
}

/// Something that hurt the profile, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warning {
    /// A stable identifier, which scripts rely on. `docs/summary.md` lists the codes.
    pub code: String,
    pub message: String,
    /// The thousandths of the profile that it affects, or 0 if it is about no share. Such a warning is never stored.
    #[serde(skip)]
    pub permille: u16,
}

impl Warning {
    pub const CHILDREN_LEFT_OUT: &str = "children-left-out";

    pub fn about_share(code: &str, share: f64, message: String) -> Self {
        Self { permille: (share * 1000.0).round() as u16, ..Self::new(code, message) }
    }

    pub fn new(code: &str, message: impl Into<String>) -> Self {
        Self { code: code.to_owned(), message: message.into(), permille: 0 }
    }
}

impl Recording {
    pub fn has_warning(&self, code: &str) -> bool {
        self.warnings.iter().any(|warning| warning.code == code)
    }

    /// Adds the figures of another recording to this one's. Warnings are merged elsewhere.
    pub fn absorb(&mut self, other: &Self) {
        (self.overhead, self.handlers, self.throttled_seconds) = (None, None, None);
        let part = other.seconds() / (self.seconds() + other.seconds()).max(1e-9);
        self.cycles_per_nanosecond = match (self.cycles_per_nanosecond, other.cycles_per_nanosecond)
        {
            (Some(mine), Some(theirs)) => Some(mine + (theirs - mine) * part),
            (mine, theirs) => mine.or(theirs),
        };
        self.duration_nanoseconds =
            self.duration_nanoseconds.saturating_add(other.duration_nanoseconds);
        self.lost_samples = self.lost_samples.saturating_add(other.lost_samples);
        self.mixed_rates |= other.mixed_rates || other.rate != self.rate;
        self.foreign |= other.foreign;
        self.sees_hardirqs &= other.sees_hardirqs;
        self.has_wakers &= other.has_wakers;
        self.allocation_probes = self
            .allocation_probes
            .take()
            .zip(other.allocation_probes.as_ref())
            .map(|(mine, theirs)| mine.plus(theirs));
        self.sample_types = self.sample_types.intersection(other.sample_types);
        for (reason, count) in &other.unwind_errors {
            let sum = self.unwind_errors.entry(reason.clone()).or_default();
            *sum = sum.saturating_add(*count);
        }
        other.runtimes.iter().for_each(|counts| self.add_runtime_samples(counts.clone()));
        self.has_target &= other.has_target;
        for (mine, theirs, several) in [
            (&mut self.host, &other.host, "several hosts"),
            (&mut self.target, &other.target, "several targets"),
        ] {
            if mine != theirs {
                *mine = several.into();
            }
        }
    }

    pub fn add_runtime_samples(&mut self, more: RuntimeSamples) {
        let is_same =
            |known: &&mut RuntimeSamples| known.name == more.name && known.version == more.version;
        let Some(known) = self.runtimes.iter_mut().find(is_same) else {
            return self.runtimes.push(more);
        };
        known.samples = known.samples.saturating_add(more.samples);
        known.with_script_frames = known.with_script_frames.saturating_add(more.with_script_frames);
    }

    /// Returns the event's name without modifiers such as `:u`.
    pub fn event_name(&self) -> &str {
        let is_modifier = |letters: &str| letters.chars().all(|letter| "ukp".contains(letter));
        self.event
            .rsplit_once(':')
            .filter(|(name, letters)| is_modifier(letters) && !name.contains(':'))
            .map_or(&self.event, |(name, _)| name)
    }

    pub fn is_clock(&self) -> bool {
        let modifiers =
            self.event.strip_prefix("cpu-clock").or_else(|| self.event.strip_prefix("task-clock"));
        matches!(modifiers.map(str::as_bytes), Some([] | [b':', ..]))
    }

    /// Returns how many events a CPU has in a nanosecond of work, if the event is a measure of all its time.
    pub fn events_per_nanosecond(&self) -> Option<f64> {
        let is_clock = self.is_clock() && self.event == self.event_name();
        is_clock
            .then_some(1.0)
            .or(self.cycles_per_nanosecond)
            .filter(|speed| *speed > 0.0 && !self.foreign)
    }

    /// Whether the event is a tracepoint or a uprobe, which are spelled `GROUP:NAME`.
    pub fn counts_hits(&self) -> bool {
        !self.foreign && self.event_name().contains(':')
    }

    /// Whether all samples have the same period, so that a count of samples can serve as a weight.
    pub fn weighs_samples(&self) -> bool {
        !self.mixed_rates && (self.is_clock() || matches!(self.rate, Rate::Period(_)))
    }

    /// Returns the unit of [`super::Profile::weight`].
    pub fn unit(&self) -> &str {
        match (self.weighs_samples(), self.is_clock()) {
            (true, _) => "samples",
            (_, true) => "nanoseconds",
            _ if self.event == FOLDED_EVENT => "thousandths",
            _ if self.foreign && self.event.ends_with("_space") => "bytes",
            _ => self.event_name(),
        }
    }

    /// The unit of [`super::Profile::weight_as`].
    pub fn unit_of(&self, value: Value) -> &str {
        if value == Value::CPU { self.unit() } else { value.units().display_unit }
    }

    /// Whether [`Self::format_weight`] gives a weight the unit that fits it, as it does for a time or for bytes.
    pub fn has_fitting_unit(&self, value: Value) -> bool {
        value.is_time() || self.unit_of(value) == "bytes"
    }

    /// Formats a weight of [`super::Profile::weight_as`] for people. A count has no unit.
    pub fn format_weight(&self, value: Value, weight: u64) -> String {
        match self.unit_of(value) {
            _ if value.is_time() => {
                super::text::time(weight.saturating_mul(value.units().display_divisor))
            }
            "bytes" => super::text::bytes(weight),
            _ => super::text::count(weight),
        }
    }

    /// The name and the unit that `sample_type` has in a pprof file.
    pub fn pprof_value_type(&self, sample_type: SampleType) -> (&str, &str) {
        if sample_type == SampleType::Cpu && !self.is_clock() {
            return (self.event_name(), "count");
        }
        let descriptor = sample_type.descriptor();
        (descriptor.pprof_type, descriptor.pprof_unit)
    }

    pub fn has_sample_type(&self, sample_type: SampleType) -> bool {
        self.sample_types.contains(sample_type)
    }

    /// Returns a sample type that `value` needs and that was not collected.
    pub fn missing_sample_type(&self, value: Value) -> Option<SampleType> {
        value.sample_types().iter().copied().find(|needed| !self.has_sample_type(*needed))
    }

    /// Whether the profile can be shown by `value`. Wall time also needs the event to be the clock,
    /// since no other event can be added to time off the CPU.
    pub fn can_show(&self, value: Value) -> bool {
        self.missing_sample_type(value).is_none() && (value != Value::Wall || self.is_clock())
    }

    /// Returns the number of events that a sample stands for, or 1 if that varies.
    pub fn period(&self) -> u64 {
        match self.rate {
            Rate::Period(events) => events,
            Rate::Frequency(hertz) if self.is_clock() => 1_000_000_000 / hertz.max(1),
            Rate::Frequency(_) => 1,
        }
    }

    pub fn seconds(&self) -> f64 {
        self.duration_nanoseconds as f64 / 1e9
    }

    /// Describes the event, the rate and the duration in words.
    pub fn describe_sampling(&self) -> String {
        if self.foreign {
            return self.event.clone();
        }
        let rate = match self.rate {
            _ if self.mixed_rates => "at several rates".to_owned(),
            Rate::Frequency(hertz) => format!("at {hertz} Hz"),
            Rate::Period(1) if self.counts_hits() => "at every hit".to_owned(),
            Rate::Period(events) => format!("every {}", super::text::count(events)),
        };
        format!("{} {rate} for {:.1} s", self.event, self.seconds())
    }
}
